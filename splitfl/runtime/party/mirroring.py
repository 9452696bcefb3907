"""What a party's mirror holds."""

from pathlib import Path

from splitfl.job import saved
from splitfl.job.schema import Config
from splitfl.job.topology import topology_of
from splitfl.privacy import masking
from splitfl.reporting import metrics
from splitfl.runs.checkpoints import manifest
from splitfl.runs.checkpoints.mirror import StoreMirror
from splitfl.runs.checkpoints.store import Store


def open_mirror(config: Config, folder: Path) -> StoreMirror | None:
    """Fills an empty `folder` from the mirror."""
    if not config.mirror:
        return None
    local_only = [saved.LIVE_FILE, saved.SERVING_FILE, manifest.FILE, metrics.FILE]
    mask, outside = config.privacy.mask, {}
    if mask and mask.table and topology_of(config).parties[folder.name].reads == "labels":
        outside[masking.TABLE] = Path(mask.table).expanduser()
    return StoreMirror(config.mirror, Store(folder), local_only, config.timeouts.wait, outside)
