"""Which files have the same bytes. A file is read only as far as it takes to tell it from the others."""

import hashlib
from collections import Counter
from collections.abc import Hashable, Iterable
from pathlib import Path

from splitfl.core import files
from splitfl.core.errors import InputError, reason

_SAMPLE_BYTES = 4096


def identities(paths: Iterable[Path], whole: bool = False) -> dict[Path, Hashable]:
    """Those of two files are equal if their bytes are. If each is read `whole`, its own depends on no other file."""
    try:
        if whole:
            return {path: files.sha256(path) for path in paths}
        found: dict[Path, Hashable] = {path: path.stat().st_size for path in paths}
        for closer_look in (_sample, files.sha256):
            counts = Counter(found.values())
            found |= {path: (known, closer_look(path)) for path, known in found.items() if counts[known] > 1}
    except OSError as error:
        raise InputError(f"cannot read the image {error.filename}: {reason(error)}") from None
    return found


def _sample(path: Path) -> bytes:
    """From the middle, since the headers of one camera's files are alike."""
    with path.open("rb") as file:
        file.seek(path.stat().st_size // 2)
        return hashlib.sha256(file.read(_SAMPLE_BYTES)).digest()
