"""From the parts of a job in Python, which may hold records and functions, to settings that any process can read."""

import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from splitfl.api import copying, records
from splitfl.api.functions import Functions
from splitfl.api.records import listed
from splitfl.core.errors import InputError
from splitfl.job import saved
from splitfl.job.keys import ANY_OWNER, listed_as
from splitfl.job.load import Settings, flatten, read_file, read_mapping
from splitfl.job.schema import Config
from splitfl.job.topology import topology_of
from splitfl.planning.settling import draft

Part = str | os.PathLike[str] | Mapping[str, Any]

_DATA_KEYS = ("data.train", "data.eval", f"{ANY_OWNER}.train", f"{ANY_OWNER}.eval")
_SETTINGS = (str, os.PathLike, int, float, type(None))
_FUNCTION_KEYS = ("model.family", "train.objective", "train.rewards")


class Job:
    def __init__(self, parts: Sequence[Part]) -> None:
        self.functions = Functions()
        self._layers: list[Settings] = []
        # Only the last layer that sets a key counts.
        given: dict[str, Any] = {}
        for part in parts:
            objects = self._add(part)
            given = {key: value for key, value in given.items() if key not in self._layers[-1]} | objects
        self._data = {key: listed(value) for key, value in given.items() if key not in _FUNCTION_KEYS}
        names = {key: self.functions.named(value, key) for key, value in given.items() if key in _FUNCTION_KEYS}
        self._layers.append(read_mapping(names))

    @contextmanager
    def layers(self, run: Path) -> Iterator[list[Settings]]:
        """With the records copied into the run. A new copy that no party has come to use is deleted afterwards."""
        # Which keys may go together can depend on whether they name files.
        config = draft([*self._layers, dict.fromkeys(self._data, "records")])
        paths: dict[str, list[str]] = {}
        folders = {key: run / _reader(config, key) for key in self._data}
        earlier = {copy for folder in folders.values() for copy in copying.held_in(folder)}
        try:
            for key, values in self._data.items():
                paths[key] = [copying.as_path(one, key, folders[key], config.model.is_custom) for one in values]
            yield [*self._layers, read_mapping(paths)]
        finally:
            for key in paths:
                written = (Path(path).parent for path in paths[key])
                for copy in set(copying.held_in(folders[key])).intersection(written) - earlier:
                    _delete_if_unused(copy, run)

    def _add(self, part: Part) -> dict[str, Any]:
        """Returns the values that are no settings yet. The layer lacks them."""
        if isinstance(part, str | os.PathLike):
            self._layers.append(read_file(Path(part)))
            return {}
        if not isinstance(part, Mapping) or records.are_records(part):
            raise InputError(
                f"a part of a job is a file or a dict, not a {type(part).__name__}; give data as {{'data.train': ...}}"
            )
        settings = flatten(_with_data_wrapped(part))
        for key, value in settings.items():
            _check_data(key, value)
        objects = {key: value for key, value in settings.items() if _holds_objects(key, value)}
        self._layers.append(read_mapping({key: value for key, value in settings.items() if key not in objects}))
        return objects


def _check_data(key: str, value: Any) -> None:
    """A dict of columns has been flattened like a section."""
    section = key.rpartition(".")[0]
    if listed_as(section) in _DATA_KEYS:
        raise InputError(f"{section} is a dict; give a list of dicts, or pass the columns to pandas.DataFrame")
    if key == "data.train" and isinstance(value, list) and not value:
        raise InputError(f"{key} is empty; give it at least one record")


def _holds_objects(key: str, value: Any) -> bool:
    if key in _FUNCTION_KEYS:
        return any(map(callable, listed(value)))
    return listed_as(key) in _DATA_KEYS and not all(isinstance(one, _SETTINGS) for one in listed(value))


def _with_data_wrapped(tree: Mapping[str, Any]) -> dict[str, Any]:
    """A `DatasetDict` is a dict, and would pass for a section."""
    found = dict(tree)
    for name, value in tree.items():
        if isinstance(value, Mapping):
            found[name] = [value] if records.are_records(value) else _with_data_wrapped(value)
    return found


def _reader(config: Config, key: str) -> str:
    """The party whose folder gets that key's records: the owner's head, or by columns a partner's embedding."""
    section, owner, *_ = key.split(".")
    readers = [party for party in topology_of(config).parties.values() if party.reads]
    own = [party for party in readers if section == "data" or party.owner == owner]
    return max(own, key=lambda party: party.reads == "labels").name


def _delete_if_unused(copy: Path, run: Path) -> None:
    with suppress(OSError):
        if not any(copy.name.encode() in path.read_bytes() for path in run.glob(f"*/{saved.FILE}")):
            shutil.rmtree(copy)
