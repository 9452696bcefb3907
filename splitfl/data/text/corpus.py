"""A corpus as a cache file of rows: tokenised once, then memory-mapped."""

import json
import logging
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock

from splitfl.core import files, seeds
from splitfl.core.errors import RunError, reason
from splitfl.data.files.schema import Schema
from splitfl.data.text.encoding import Encoder
from splitfl.data.text.rows import ID, UNCOUNTED
from splitfl.data.text.sources import Source
from splitfl.data.text.writer import Contents, CorpusWriter
from splitfl.job.schema import Data

_CACHE_VERSION = 4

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
    sources: list[Source], schema: Schema, encoder: Encoder, data: Data, held_out: float, cache: Path
) -> list[Corpus]:
    """One corpus or, with a share to be `held_out`, the rest and then that share."""
    versions = [source.version() for source in sources]
    name = seeds.digest(_CACHE_VERSION, versions, encoder.identity, data.seq_length, data.columns, held_out).hex()[:32]
    paths = [cache / f"{name}.ids"]
    if held_out:
        paths.append(cache / f"{name}-held-out.ids")
    index = cache / f"{name}.json"
    files.make_folder(cache)
    with FileLock(cache / f"{name}.lock"):
        if not (parts := _cached(paths, index, data.seq_length)):
            log.info("Tokenising %s", sources[0].name + (f" and {len(sources) - 1} more" if sources[1:] else ""))
            try:
                with ExitStack() as stack:
                    drafts = [stack.enter_context(files.replacing(path)) for path in paths]
                    outputs = [stack.enter_context(draft.open("wb")) for draft in drafts]
                    parts = CorpusWriter(outputs, encoder, data, held_out).write(sources, schema)
                files.replace_text(index, json.dumps(list(map(asdict, parts))))
            except OSError as error:
                raise RunError(f"cannot write the token cache in {cache}: {reason(error)}") from None
    return [Corpus(path, data.seq_length, contents) for path, contents in zip(paths, parts, strict=True)]


def _cached(paths: list[Path], index: Path, seq_length: int) -> list[Contents]:
    try:
        parts = [Contents(**fields) for fields in json.loads(index.read_bytes())]
        sizes = [contents.rows * (seq_length + 1) * ID.itemsize for contents in parts]
        return parts if [path.stat().st_size for path in paths] == sizes else []
    except (OSError, ValueError, TypeError):
        return []
