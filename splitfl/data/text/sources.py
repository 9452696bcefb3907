"""The file formats of a corpus, each read a block at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from splitfl.core.errors import InputError
from splitfl.data.files import tables, unpacking
from splitfl.data.files.discovery import FileKind, find_files
from splitfl.data.files.tables import NoSuchColumns
from splitfl.data.files.unpacking import OnProgress, TextEncoding
from splitfl.data.text.columns import Columns
from splitfl.data.text.demo import DemoText
from splitfl.data.text.reader import Document, TableReader
from splitfl.data.text.tokenizer import PART_CHARACTERS
from splitfl.job.resolved import ResolvedJob

_BLOCK_IDS = 1 << 20
_TEXT_SUFFIXES = (".txt", *tables.TEXT_SUFFIXES)
_ID_SUFFIXES = (".npy", ".mindrecord")
# In a folder, a file of these formats may hold settings or statistics.
_MAYBE_NO_DATA = {*tables.TEXT_SUFFIXES, *tables.BINARY_SUFFIXES} - {".jsonl"}

OnNote = Callable[[str], None]


@dataclass(frozen=True)
class CorpusFile:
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
        """If not, it is one long run of text or of ids."""
        return self.is_text and self.format != ".txt"

    def version(self) -> object:
        """Changes whenever the content does."""
        status = self.path.stat()
        return str(self.path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def id_blocks(self) -> Iterator[np.ndarray]:
        """Of a file that is no text: blocks of one flat sequence, or blocks of rows."""
        return _npy(self.path) if self.format == ".npy" else _mindrecord(self.path)

    def documents(
        self, columns: Columns, on_note: OnNote, on_columns: OnNote, on_progress: OnProgress | None = None
    ) -> Iterator[Document]:
        """`on_columns` is told of the columns that are missing or unused, and `on_note` of all else."""
        if not self.has_records:
            yield Document(text_parts(self.path, columns.schema.encoding, on_progress), self.name)
            return
        reader, found = TableReader(self.path, columns), False
        try:
            for document in reader.documents(on_note, on_progress):
                found = True
                yield document
        except NoSuchColumns as error:
            if found or not self.optional:
                raise
            on_note(f"not read: {error}")
        for note in reader.notes():
            on_columns(note)


Source = CorpusFile | DemoText


def find(job: ResolvedJob, run: Path, key: str, on_note: Callable[[str], None]) -> tuple[list[CorpusFile], list[Path]]:
    """The files to read, and those in their folders that are not read."""
    known = ", ".join([*_TEXT_SUFFIXES, *tables.BINARY_SUFFIXES, *_ID_SUFFIXES])
    kind = FileKind(
        f"files of text or ids ({known}); text may also be in .gz or .zst",
        lambda path: bool(_format(path)),
        reads_twice_if_named_twice=False,
        globs_match_only_files=True,
    )
    files, unread = find_files(job, run, key, kind, on_note)
    found = [
        CorpusFile(path, _format(path), bool(folder) and _format(path) in _MAYBE_NO_DATA) for path, folder in files
    ]
    return found, unread


def _format(path: Path) -> str:
    """Empty for a file that is no part of a corpus."""
    if (suffix := unpacking.format_suffix(path)) in _TEXT_SUFFIXES:
        return suffix
    if (suffix := path.suffix.lower()) in (*tables.BINARY_SUFFIXES, *_ID_SUFFIXES):
        return suffix
    # MindRecord shards go by any name, but each has an index beside it.
    return ".mindrecord" if Path(f"{path}.db").exists() else ""


def text_parts(path: Path, encoding: TextEncoding, on_progress: OnProgress | None = None) -> Iterator[str]:
    with unpacking.open_text(path, encoding, on_progress) as file:
        while part := file.read(PART_CHARACTERS):
            if "\0" in part:
                raise InputError(
                    f"{path} holds NUL characters, as UTF-16 and binary files do;"
                    f" if it is text, set {encoding.key} to its encoding, such as utf-16-le"
                )
            yield part


def _mapped(path: Path) -> np.ndarray:
    with unpacking.NUMPY_HEADER:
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
