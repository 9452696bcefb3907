"""A corpus as a cache file of rows: tokenised once, then memory-mapped."""

import hashlib
import json
import logging
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from itertools import groupby
from pathlib import Path

import numpy as np
from filelock import FileLock

from splitfl import files, seeds
from splitfl.data.sources import Source
from splitfl.data.tokenizer import Tokenizer
from splitfl.errors import InputError, RunError

PAD = -1
_CACHE_VERSION = 1
_ID = np.dtype("<i4")

log = logging.getLogger(__name__)


@dataclass
class Contents:
    rows: int = 0
    # Positions that have a label, and whose input does not end a document.
    tokens: int = 0
    digest: str = ""
    max_id: int = -1
    max_id_source: str = ""


@dataclass(frozen=True)
class Corpus:
    """Rows of `seq_length + 1` ids: the inputs, and shifted by one, the labels. Short rows end in `PAD`."""

    path: Path
    seq_length: int
    contents: Contents

    def read(self, indices: list[int], count: int) -> np.ndarray:
        """The rows at `indices`, then rows of padding up to `count`."""
        rows = np.full((count, self.seq_length + 1), PAD, np.int32)
        # Mapped anew for each batch: the pages of one long-lived map would pile up in the process.
        rows[: len(indices)] = np.memmap(self.path, _ID, "r").reshape(-1, self.seq_length + 1)[indices]
        return rows


def counted(rows: np.ndarray, eod_id: int | None) -> np.ndarray:
    """The positions that the loss counts."""
    return (rows[:, 1:] != PAD) & (rows[:, :-1] != (PAD if eod_id is None else eod_id))


def open_corpus(
    sources: list[Source], tokenizer: Tokenizer, seq_length: int, eod_id: int | None, cache: Path
) -> Corpus:
    versions = [source.version() for source in sources]
    path = cache / f"{seeds.digest(_CACHE_VERSION, versions, tokenizer.identity, seq_length, eod_id).hex()[:32]}.ids"
    index = path.with_suffix(".json")
    files.make_folder(cache)
    with FileLock(path.with_suffix(".lock")):
        contents = _cached(path, index, seq_length)
        if contents is None:
            log.info("Tokenising %s", sources[0].name + (f" and {len(sources) - 1} more" if sources[1:] else ""))
            try:
                contents = _write(path, sources, tokenizer, seq_length, eod_id)
                files.replace_text(index, json.dumps(asdict(contents)))
            except OSError as error:
                raise RunError(f"cannot write the token cache in {cache}: {error.strerror}") from None
    return Corpus(path, seq_length, contents)


def _cached(path: Path, index: Path, seq_length: int) -> Contents | None:
    try:
        contents = Contents(**json.loads(index.read_bytes()))
        return contents if path.stat().st_size == contents.rows * (seq_length + 1) * _ID.itemsize else None
    except (OSError, ValueError, TypeError):
        return None


def _write(path: Path, sources: list[Source], tokenizer: Tokenizer, seq_length: int, eod_id: int | None) -> Contents:
    contents = Contents()
    digest = hashlib.sha256()

    def checked(source: Source) -> Iterator[np.ndarray]:
        for ids in _text_ids(source, tokenizer, eod_id) if source.is_text else source.id_blocks():
            _check(ids, source.name, seq_length)
            if ids.size and ids.max() > contents.max_id:
                contents.max_id, contents.max_id_source = int(ids.max()), source.name
            yield ids.astype(_ID)

    with files.replacing(path) as draft, draft.open("wb") as file:
        # Text files run on from one another. Each file of ids starts a row of its own.
        for _, run in groupby(sources, lambda source: source.is_text or source.name):
            for rows in _rows((ids for source in run for ids in checked(source)), seq_length):
                data = rows.tobytes()
                file.write(data)
                digest.update(data)
                contents.rows += len(rows)
                contents.tokens += int(counted(rows, eod_id).sum())
    contents.digest = digest.hexdigest()
    return contents


def _text_ids(source: Source, tokenizer: Tokenizer, eod_id: int | None) -> Iterator[np.ndarray]:
    for document in source.documents():
        # A document of white space alone is no document. Leading pieces wait until that is known.
        waiting: list[str] = []
        pieces = iter(document)
        for piece in pieces:
            waiting.append(piece)
            if not piece.isspace() and piece:
                yield from tokenizer.encode(part for parts in (waiting, pieces) for part in parts)
                yield np.array([] if eod_id is None else [eod_id], np.int64)


def _check(ids: np.ndarray, name: str, seq_length: int) -> None:
    if ids.dtype.kind not in "iu":
        raise InputError(f"{name} holds {ids.dtype} values; ids should be integers")
    if ids.ndim == 2 and ids.shape[1] != seq_length + 1:
        raise InputError(
            f"{name} has rows of {ids.shape[1]} ids, but data.seq_length {seq_length} needs {seq_length + 1};"
            f" set data.seq_length to {ids.shape[1] - 1}"
        )
    for extreme in (int(ids.min()), int(ids.max())) if ids.size else ():
        if not 0 <= extreme < 2**30:
            raise InputError(f"{name} holds the id {extreme}, which is outside the vocabulary")


def _rows(blocks: Iterable[np.ndarray], seq_length: int) -> Iterator[np.ndarray]:
    """Cuts flat ids into rows that overlap by one, so that every id but the first is a label once."""
    rest = np.empty(0, _ID)
    for block in blocks:
        if block.ndim == 2:
            yield block
            continue
        rest = np.concatenate([rest, block])
        if len(rest) > seq_length:
            rows = np.lib.stride_tricks.sliding_window_view(rest, seq_length + 1)[::seq_length]
            yield rows
            rest = rest[len(rows) * seq_length :]
    if len(rest) > 1:
        yield np.pad(rest, (0, seq_length + 1 - len(rest)), constant_values=PAD)[None]
