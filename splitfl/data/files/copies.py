"""The copy of records that were given in memory: a folder that is named for the hash of all that it holds.

A run keeps such copies in the folders of the parties that read them, under a hidden name, which no mirror copies.
"""

import json
from pathlib import Path

FOLDER = ".data"
# Beside the records of a DataFrame or a Dataset, whose rows all have the same columns. By column: its classes' names.
CLASSES = "classes.json"


def located(pattern: str, run: Path) -> str:
    """A copy moves with its run's folder. Any other pattern stays as it is."""
    path = Path(pattern)
    if not _is_copy(path):
        return pattern
    moved = run.joinpath(*path.parts[-4:])
    return str(moved) if moved.exists() else pattern


def has_columns(path: Path) -> bool:
    return _is_copy(path) and path.with_name(CLASSES).exists()


def class_names(path: Path) -> dict[str, list[str]]:
    return json.loads(path.with_name(CLASSES).read_bytes()) if has_columns(path) else {}


def _is_copy(path: Path) -> bool:
    return path.parent.parent.name == FOLDER
