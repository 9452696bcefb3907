"""A party's result of an intersection, kept for as long as its ids stay the same."""

import base64
import hashlib
import json
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from splitfl.core import files

log = logging.getLogger(__name__)


class Cached:
    """All who took part in one intersection hold the same `token`. It is empty where nothing is kept."""

    def __init__(self, folder: Path, name: str, key: str, ids: Sequence[str]) -> None:
        digest = hashlib.sha256("\n".join([key, *ids]).encode()).hexdigest()
        self._path = folder / "alignment" / f"{name}-{digest[:32]}.json"
        try:
            token, flags, check = json.loads(self._path.read_bytes())
            packed = np.frombuffer(base64.b64decode(flags), np.uint8)
            self.token = token if check == _check(token, flags) else ""
            self.shared = np.unpackbits(packed, count=len(ids)).astype(bool)
        except (OSError, ValueError, TypeError):
            self.token = ""

    def replace(self, token: str, shared: np.ndarray) -> None:
        self.token, self.shared, flags = token, shared, base64.b64encode(np.packbits(shared).tobytes()).decode()
        try:
            files.make_folder(self._path.parent)
            files.replace_text(self._path, json.dumps([token, flags, _check(token, flags)]))
        except OSError as error:
            log.warning("Cannot write %s: %s. The ids will be intersected again.", self._path, error.strerror)


def _check(token: str, flags: str) -> str:
    return hashlib.sha256(f"{token} {flags}".encode()).hexdigest()
