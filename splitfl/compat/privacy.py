"""Upstream's two mechanisms. Their noise comes from the operating system, so no seed of the script repeats it."""

import math
import os

import numpy as np
from mindspore import Tensor


def checked_epsilon(eps: object) -> float:
    """As upstream, it takes anything above 100 for 100."""
    if not isinstance(eps, int | float):
        raise TypeError(f"eps should be a number, not {eps!r}")
    if not eps >= 0:
        raise ValueError(f"eps should be 0 or more, not {eps}")
    return min(float(eps), 100.0)


class EmbeddingDP:
    """1 for each positive value and 0 for the others. With `eps`, each is flipped with 1 / (exp(eps / 2) + 1)."""

    def __init__(self, eps: float | None = None) -> None:
        self.eps = None if eps is None else checked_epsilon(eps)

    def __call__(self, embedding: Tensor) -> Tensor:
        bits = _values(embedding) > 0
        if self.eps is not None:
            bits = bits ^ (_uniform(bits.shape) < 1 / (math.exp(self.eps / 2) + 1))
        return Tensor(bits).astype(embedding.dtype)


class LabelDP:
    """Randomised response on binary or one-hot labels: the true class is exp(eps) times as likely as each other."""

    def __init__(self, eps: float) -> None:
        self.eps = checked_epsilon(eps)

    def __call__(self, label: Tensor) -> Tensor:
        values = _values(label)
        one_hot = values.ndim == 2 and values.shape[1] > 1
        if values.ndim not in (1, 2) or not np.isin(values, (0, 1)).all() or (one_hot and (values.sum(1) != 1).any()):
            raise ValueError("labels should be 0 or 1, or one-hot rows")
        count, classes = (values.shape[1], values.argmax(1)) if one_hot else (2, values.astype(int))
        changed = _uniform(classes.shape) < (count - 1) / (math.exp(self.eps) + count - 1)
        classes = (classes + changed * (1 + (_uniform(classes.shape) * (count - 1)).astype(int))) % count
        return Tensor(classes[:, None] == np.arange(count) if one_hot else classes).astype(label.dtype)


def _values(tensor: Tensor) -> np.ndarray:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"this takes a mindspore.Tensor, not a {type(tensor).__name__}")
    return tensor.asnumpy()


def _uniform(shape: tuple[int, ...]) -> np.ndarray:
    return (np.frombuffer(os.urandom(8 * math.prod(shape)), np.uint64) >> np.uint64(11)).reshape(shape) / 2.0**53
