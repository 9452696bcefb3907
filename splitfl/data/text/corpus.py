"""A corpus as a cache file of rows: tokenised once, then memory-mapped."""

import json
import logging
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock

from splitfl.core import files, seeds
from splitfl.core.errors import RunError, reason
from splitfl.data.files import tables
from splitfl.data.text import held_out
from splitfl.data.text.columns import Columns
from splitfl.data.text.encoding import Encoder
from splitfl.data.text.held_out import Digests
from splitfl.data.text.rows import ID, UNCOUNTED
from splitfl.data.text.sources import CorpusFile, Source
from splitfl.data.text.writer import Contents, CorpusWriter
from splitfl.job.schema import Data

_CACHE_VERSION = 5
_BLOCK_ROWS = 1024

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Corpus:
    path: Path
    seq_length: int
    contents: Contents

    def read(self, indices: list[int], count: int) -> np.ndarray:
        """The rows at `indices`, then rows of padding up to `count`."""
        rows = np.full((count, self.seq_length + 1), UNCOUNTED, ID)
        # Mapped anew for each batch: the pages of one long-lived map would pile up in the process.
        rows[: len(indices)] = np.memmap(self.path, ID, "r").reshape(-1, self.seq_length + 1)[indices]
        return rows


def open_corpus(
    sources: list[Source],
    columns: Columns,
    encoder: Encoder,
    data: Data,
    cache: Path,
    fraction: float = 0.0,
    excluded: Sequence[CorpusFile] = (),
    by_record: bool = False,
) -> list[Corpus]:
    """One corpus or, with a `fraction` to be held out, the rest and then that share. It lacks what `excluded` holds."""
    versions = [[source.version() for source in group] for group in (sources, excluded)]
    reading = data.columns, columns.key, columns.schema.encoding.name, columns.began_earlier
    layout = f"{data.seq_length} by record" if by_record else data.seq_length
    name = seeds.digest(_CACHE_VERSION, versions, encoder.identity, layout, reading, fraction).hex()[:32]
    paths = [cache / f"{name}.ids"]
    if fraction:
        paths.append(cache / f"{name}-held-out.ids")
    index = cache / f"{name}.json"
    files.make_folder(cache)
    with FileLock(cache / f"{name}.lock"):
        if not (parts := _cached(paths, index, data.seq_length)):
            log.info("Tokenising %s", sources[0].name + (f" and {len(sources) - 1} more" if sources[1:] else ""))
            try:
                digests = _digests(excluded, columns, encoder, data, cache) if excluded else None
                with ExitStack() as stack:
                    drafts = [stack.enter_context(files.replacing(path)) for path in paths]
                    outputs = [stack.enter_context(draft.open("wb")) for draft in drafts]
                    parts = CorpusWriter(outputs, encoder, data, columns, fraction, digests, by_record).write(sources)
                files.replace_text(index, json.dumps(list(map(asdict, parts))))
            except OSError as error:
                raise RunError(f"cannot write the token cache in {cache}: {reason(error)}") from None
    return [Corpus(path, data.seq_length, contents) for path, contents in zip(paths, parts, strict=True)]


def _digests(held: Sequence[CorpusFile], columns: Columns, encoder: Encoder, data: Data, cache: Path) -> Digests:
    """Of their documents, and of the rows of those that have no records."""
    found = Digests()
    for file in held:
        tables.check(file.path)
        for content, _, is_unwanted, _ in file.documents(columns, _ignore, _ignore) if file.is_text else ():
            digest = held_out.digest_of_text(content) if isinstance(content, Iterator) else held_out.digest_of(content)
            if digest and not is_unwanted:
                found.add(digest)
    # Ids under a mask are refused in their own turn, after those of the training files.
    unbroken: list[Source] = [file for file in held if not file.has_records and (file.is_text or not encoder.masker)]
    with tempfile.TemporaryFile(dir=cache) as rows:
        CorpusWriter([rows], encoder, data, columns).write(unbroken)
        rows.seek(0)
        width = data.seq_length + 1
        while block := rows.read(_BLOCK_ROWS * width * ID.itemsize):
            for digest in held_out.digests_of_rows(np.frombuffer(block, ID).reshape(-1, width)):
                found.add(digest)
    return found


def _ignore(note: str) -> None:
    """The held-out files tell their notes when they become a corpus of their own."""


def _cached(paths: list[Path], index: Path, seq_length: int) -> list[Contents]:
    try:
        parts = [Contents(**fields) for fields in json.loads(index.read_bytes())]
        sizes = [contents.rows * (seq_length + 1) * ID.itemsize for contents in parts]
        return parts if [path.stat().st_size for path in paths] == sizes else []
    except (OSError, ValueError, TypeError):
        return []
