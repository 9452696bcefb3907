"""What a corpus holds, as the model will get it."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from splitfl.data.text.corpus import Corpus
from splitfl.data.text.rows import START, UNCOUNTED, padding
from splitfl.data.text.tokenizer import Tokenizer

# They go round what the loss counts.
OPEN, CLOSE = "⟦", "⟧"
_MAX_SHOWN_TOKENS = 512


def describe(corpus: Corpus, tokenizer: Tokenizer | None, examples: int) -> dict[str, Any]:
    contents = corpus.contents
    tokens = contents.rows * corpus.seq_length - contents.padding
    return {
        "documents": contents.documents,
        "rows": contents.rows,
        "tokens": tokens,
        "counted": contents.tokens,
        "counted_share": contents.tokens / tokens,
        "padding_share": contents.padding / (tokens + contents.padding),
        "truncated": contents.truncated,
        "dropped": contents.dropped + contents.empty + contents.unwanted + contents.repeated,
        "examples": [_marked(ids, tokenizer) for ids in itertools.islice(documents(corpus), examples)],
    }


def documents(corpus: Corpus, stride: int = 1) -> Iterator[np.ndarray]:
    """The flagged ids of each document, or of each part of it that a row holds, in every `stride`-th row."""
    for index in range(0, corpus.contents.rows, stride):
        rows = corpus.read([index], 1)
        row = rows[0, : rows.shape[1] - padding(rows).sum()]
        yield from (ids for ids in np.split(row, np.flatnonzero(row & START)) if len(ids) > 1)


def _marked(flagged: np.ndarray, tokenizer: Tokenizer | None) -> str:
    def text(ids: list[int]) -> str:
        return tokenizer.decode(ids, special=True) if tokenizer else "".join(f" {id_}" for id_ in ids)

    ids, counted = (flagged & (START - 1)).tolist(), flagged & UNCOUNTED == 0
    counted[0] = False  # Nothing comes before it to predict it from.
    whole, marked, done, stop = text(ids[:_MAX_SHOWN_TOKENS]), "", 0, 0
    for is_counted, run in itertools.groupby(counted[:_MAX_SHOWN_TOKENS]):
        # A token's text can depend on those before it, so each run's end is found by decoding from the start.
        stop += len(list(run))
        end = len(text(ids[:stop]))
        marked, done = marked + (OPEN + whole[done:end] + CLOSE if is_counted else whole[done:end]), end
    return f"{marked} ..." if len(ids) > _MAX_SHOWN_TOKENS else marked
