"""The text of a step's micro-batches, and the secrets that are planted in it."""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from splitfl.core.tensors import EXTENTS, IDS, LABELS, STARTS, WEIGHTS, Tensors
from splitfl.job.schema import Mask
from splitfl.privacy.audit import canaries
from splitfl.privacy.masking.phrases import bare

# A row takes one secret for each so many tokens, or at least one.
_TOKENS_A_SECRET = 128


class Planted(NamedTuple):
    ids: np.ndarray
    # Whether the mask, if there is one, has let it through.
    is_read: bool


def documents(micro: Tensors) -> Iterator[np.ndarray]:
    """Without padding. A language model's document ends with its last label."""
    for row, ids in enumerate(micro[IDS]):
        if STARTS not in micro:
            yield ids[: micro[EXTENTS][row, 0]]
            continue
        for start, stop in _bounds(micro, row):
            yield np.append(ids[start:stop], micro[LABELS][row, stop - 1])


def secrets(count: int, dataset: Any, mask: Mask | None) -> list[Planted]:
    """As the model would read them. Their stand-ins go to a table of their own."""
    if not getattr(dataset, "tokenizer_name", True):
        return []
    made = canaries.make(count, mask)
    texts = [f" {one.value}" for one in made]
    if mask and made:
        from splitfl.privacy.masking.masker import Masker  # Its libraries take a moment to import.

        with tempfile.TemporaryDirectory() as folder:
            masker = Masker(mask.model_copy(update={"table": None}), Path(folder))
            texts = [masker.mask(f"{one.lead} {one.value}").removeprefix(one.lead) for one in made]
    pairs = zip(made, texts, strict=True)
    return [Planted(_encoded(dataset.tokenizer, text), bare(one.value) in bare(text)) for one, text in pairs]


def plant(micros: Sequence[Tensors], waiting: list[Planted]) -> list[Planted]:
    """Writes secrets over some of the text, so that a sum keeps its size. Takes those that fit out of `waiting`."""
    planted = []
    for micro in micros:
        micro |= {name: micro[name].copy() for name in (IDS, LABELS)}
        for row, start, stop in _slots(micro):
            at = next((at for at, one in enumerate(waiting) if len(one.ids) <= stop - start), None)
            if at is None:
                continue
            planted.append(waiting.pop(at))
            ids = planted[-1].ids
            micro[IDS][row, stop - len(ids) : stop] = ids
            if STARTS in micro:
                micro[LABELS][row, stop - len(ids) - 1 : stop - 1] = ids
    return planted


def _slots(micro: Tensors) -> Iterator[tuple[int, int, int]]:
    """Each lies within one text, and leaves that its first and its last token."""
    for row in range(len(micro[IDS])):
        bounds = list(_bounds(micro, row)) if STARTS in micro else [(0, int(micro[EXTENTS][row, 0]))]
        free = 0
        for first, last in bounds:
            for start in range(max(first, free), last, _TOKENS_A_SECRET):
                yield row, start + 1, min(last, start + _TOKENS_A_SECRET) - 1
                free = start + _TOKENS_A_SECRET


def _bounds(micro: Tensors, row: int) -> Iterator[tuple[int, int]]:
    """Of the inputs of a language model's documents, each up to the last whose loss counts."""
    starts = np.flatnonzero(micro[STARTS][row]).tolist()
    for start, stop in zip(starts, [*starts[1:], micro[IDS].shape[1]], strict=True):
        counted = np.flatnonzero(micro[WEIGHTS][row, start:stop])
        if len(counted):
            yield start, start + int(counted[-1]) + 1


def _encoded(tokenizer: Any, text: str) -> np.ndarray:
    if hasattr(tokenizer, "encode_with_offsets"):
        return np.asarray(tokenizer.encode_with_offsets([text])[0][0])
    return np.asarray(tokenizer.encode(text, add_special_tokens=False))
