"""The file formats of a corpus, each read a block at a time."""

import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from splitfl.core.errors import InputError, NoFiles
from splitfl.data.files import discovery, tables, unpacking
from splitfl.data.files.tables import NoSuchColumns, Table
from splitfl.data.text import records
from splitfl.data.text.encoding import Example
from splitfl.data.text.tokenizer import PART_CHARACTERS
from splitfl.job.resolved import ResolvedJob

_BLOCK_IDS = 1 << 20
_TEXT_SUFFIXES = (".txt", *tables.TEXT_SUFFIXES)
_ID_SUFFIXES = (".npy", ".mindrecord")
# In a folder, a file of these formats may hold settings or statistics.
_MAYBE_NO_DATA = {*tables.TEXT_SUFFIXES, *tables.BINARY_SUFFIXES} - {".jsonl"}
# NumPy reads a header with `ast`, which fails in Python 3.11.5 to 3.11.7 if two threads use it at once. Under
# `simulate`, each owner is a thread.
_NPY_HEADER = threading.Lock()

# A text, a long text in parts, or an example.
Document = str | Iterator[str] | Example


class Reading(NamedTuple):
    """How to read records, and whom to tell about it."""

    columns: Mapping[str, str]
    on_note: Callable[[str], None]
    on_progress: unpacking.OnProgress | None = None


class Source(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def size(self) -> int:
        """In bytes, as it is stored."""

    @property
    def is_text(self) -> bool: ...

    @property
    def has_records(self) -> bool:
        """If not, it is one long run of text or of ids."""

    def version(self) -> object:
        """Changes whenever the content does."""

    def check(self) -> None:
        """Finds quickly what would otherwise show only after much tokenising."""

    def documents(self, reading: Reading) -> Iterator[Document]:
        """Of a text source."""

    def id_blocks(self) -> Iterator[np.ndarray]:
        """Of any other source: blocks of one flat sequence, or blocks of rows."""


@dataclass(frozen=True)
class File:
    path: Path
    # The suffix of its format.
    format: str
    # It lay in a folder, so it may be something other than data.
    optional: bool = False

    @property
    def name(self) -> str:
        return str(self.path)

    @property
    def size(self) -> int:
        return self.path.stat().st_size

    @property
    def is_text(self) -> bool:
        return self.format not in _ID_SUFFIXES

    @property
    def has_records(self) -> bool:
        return self.is_text and self.format != ".txt"

    def version(self) -> object:
        status = self.path.stat()
        return str(self.path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def check(self) -> None:
        tables.check(self.path)

    def documents(self, reading: Reading) -> Iterator[Document]:
        return self._records(reading) if self.has_records else iter([_txt(self.path, reading)])

    def id_blocks(self) -> Iterator[np.ndarray]:
        return _npy(self.path) if self.format == ".npy" else _mindrecord(self.path)

    def _records(self, reading: Reading) -> Iterator[Document]:
        mapped = {theirs.strip().lower() for theirs in reading.columns.values()}
        table = Table(self.path, records.COLUMNS | mapped, reading.on_note, reading.on_progress, records.USED)
        name, found, unseen = self.name, False, set(reading.columns)
        try:
            for value, unit, number, _ in table.records():
                fields = records.fields_of(value, reading.columns, place := f"{name}, {unit} {number}")
                document = records.document(fields, place)
                yield document
                if note := records.passed_over(fields, document):
                    reading.on_note(f"{name}: {note}")
                found, unseen = True, unseen and unseen - fields.keys()
            for ours in sorted(unseen) if found else ():
                reading.on_note(f"{name} has no column {reading.columns[ours]} (data.columns)")
        except NoSuchColumns as error:
            advice = "; name your own columns in data.columns"
            if found or not self.optional:
                raise InputError(f"{error}{advice}") from None
            reading.on_note(f"not read: {error}{advice}")


def find(job: ResolvedJob, patterns: list[str], key: str) -> tuple[list[Source], list[Path]]:
    """Each pattern's files in name order and each file once, and the files in their folders that are not read."""
    found: dict[Path, Source] = {}
    unread: list[Path] = []
    name = job.key(key)
    for pattern in patterns:
        count = len(unread)
        if in_folder := (folder := Path(pattern).expanduser()).is_dir():
            paths, others = discovery.in_folder(job, folder, key, lambda path: bool(_format(path)))
        else:
            matched = discovery.matches(pattern)
            paths, others = [p for p in matched if p.is_file()], [p for p in matched if not p.is_file()]
        paths = [path for path in paths if not _is_index(path)]
        unread += [path for path in others if not _is_index(path)]
        if not paths:
            raise NoFiles(
                "; ".join([f"{name}: no data file matches {pattern}", *discovery.describe_unread(name, unread[count:])])
            )
        for path in paths:
            if not (format_ := _format(path)):
                known = ", ".join([*_TEXT_SUFFIXES, *tables.BINARY_SUFFIXES, *_ID_SUFFIXES])
                raise InputError(f"{name}: {path} is in none of the formats {known}; text may also be in .gz or .zst")
            found.setdefault(path.resolve(), File(path, format_, in_folder and format_ in _MAYBE_NO_DATA))
    return list(found.values()), [path for path in unread if path.resolve() not in found]


def _is_index(path: Path) -> bool:
    return path.suffix == ".db" and path.with_suffix("").exists()


def _format(path: Path) -> str | None:
    if (suffix := unpacking.format_suffix(path)) in _TEXT_SUFFIXES:
        return suffix
    if (suffix := path.suffix.lower()) in (*tables.BINARY_SUFFIXES, *_ID_SUFFIXES):
        return suffix
    # MindRecord shards go by any name, but each has an index beside it.
    return ".mindrecord" if Path(f"{path}.db").exists() else None


def _txt(path: Path, reading: Reading) -> Iterator[str]:
    with unpacking.open_text(path, reading.on_progress) as file:
        while part := file.read(PART_CHARACTERS):
            if "\0" in part:
                raise InputError(f"{path} holds NUL characters, as UTF-16 and binary files do; save it as UTF-8")
            yield part


def _mapped(path: Path) -> np.ndarray:
    with _NPY_HEADER:
        return np.lib.format.open_memmap(path, mode="r")


def _npy(path: Path) -> Iterator[np.ndarray]:
    try:
        array = _mapped(path)
    except (ValueError, OSError) as error:
        raise InputError(f"{path} is not a .npy array of ids: {error}") from None
    if array.ndim not in (1, 2):
        raise InputError(f"{path} has the shape {array.shape}; ids should be flat, or in rows")
    stride = max(1, _BLOCK_IDS * len(array) // max(1, array.size))
    for start in range(0, len(array), stride):
        # Mapped anew for each block: the pages of one long-lived map would pile up in the process.
        yield np.array(_mapped(path)[start : start + stride])


def _mindrecord(path: Path) -> Iterator[np.ndarray]:
    if not Path(f"{path}.db").exists():
        raise InputError(f"{path} needs its index, {path.name}.db, beside it")
    from splitfl.core.imports import import_mindspore

    try:
        reader = import_mindspore(f"reading {path}").mindrecord.FileReader([str(path)], num_consumer=1)
        try:
            for record in reader.get_next():
                if "input_ids" not in record:
                    raise InputError(f"{path} has no input_ids column, only {', '.join(record)}")
                yield np.asarray(record["input_ids"]).reshape(1, -1)
        finally:
            reader.close()
    except (RuntimeError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"{path} is not a readable MindRecord file: {reason}") from None
