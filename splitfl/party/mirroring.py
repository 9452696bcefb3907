"""What a party's mirror holds."""

from pathlib import Path

from splitfl import masking
from splitfl.checkpoint.mirror import StoreMirror
from splitfl.checkpoint.store import Store
from splitfl.config import saved
from splitfl.config.schema import Config
from splitfl.party import owner_records
from splitfl.topology.graph import topology_of


def open_mirror(config: Config, folder: Path) -> StoreMirror | None:
    """Fills an empty `folder` from the mirror."""
    if not config.mirror:
        return None
    local_only = [saved.LIVE_FILE, saved.SERVING_FILE, *owner_records.FILES]
    mask, outside = config.privacy.mask, {}
    if mask and mask.table and topology_of(config).parties[folder.name].reads == "labels":
        outside[masking.TABLE] = Path(mask.table).expanduser()
    return StoreMirror(config.mirror, Store(folder), local_only, config.timeouts.wait, outside)
