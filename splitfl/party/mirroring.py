"""What a party's mirror holds."""

from pathlib import Path

from splitfl.checkpoint.mirror import StoreMirror
from splitfl.checkpoint.store import Store
from splitfl.config import saved
from splitfl.config.schema import Config
from splitfl.party import owner_records


def open_mirror(config: Config, folder: Path) -> StoreMirror | None:
    """Fills an empty `folder` from the mirror."""
    local_only = [saved.LIVE_FILE, saved.SERVING_FILE, *owner_records.FILES]
    return StoreMirror(config.mirror, Store(folder), local_only, config.timeouts.wait) if config.mirror else None
