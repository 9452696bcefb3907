"""The ranks that msrun has started. Each holds all the weights, and their gradients are added once a step."""

import atexit
from collections.abc import Iterator

import numpy as np
from mindspore import Tensor, communication, ops

from splitfl.engines.group import Group

# Small gradients are reduced together, up to this many values.
_BUCKET = 1 << 20


class MindSporeGroup:
    def __init__(self) -> None:
        communication.init()
        self.rank, self.size = communication.get_rank(), communication.get_group_size()
        self._broadcast, self._all_gather = ops.Broadcast(0), ops.AllGather()

    def broadcast(self, words: np.ndarray) -> np.ndarray:
        return self._broadcast((Tensor(words),))[0].asnumpy().copy()

    def scatter(self, words: np.ndarray | None, length: int) -> np.ndarray:
        """By a broadcast, which every one of MindSpore's backends has."""
        whole = np.zeros(self.size * length, np.int32) if words is None else words.reshape(-1)
        return self.broadcast(whole).reshape(self.size, length)[self.rank]

    def all_gather(self, words: np.ndarray) -> np.ndarray:
        return self._all_gather(Tensor(words)).asnumpy().reshape(self.size, -1).copy()

    def gather(self, words: np.ndarray) -> np.ndarray:
        """By an all-gather, which every one of MindSpore's backends has. The others leave theirs on the device."""
        gathered = self._all_gather(Tensor(words))
        return np.empty((0, len(words)), words.dtype) if self.rank else gathered.asnumpy().reshape(self.size, -1).copy()

    def leave(self) -> None:
        """Only MindSpore's exit hook signs a rank off, and msrun counts one that has not signed off as failed."""
        atexit._run_exitfuncs()


def add_up(gradients: dict[str, Tensor], weights: dict[str, Tensor], group: Group) -> None:
    """In place. A weight has a gradient if it has one at any rank."""
    anywhere = group.all_gather(np.array([name in gradients for name in weights] + [0], np.int32)).any(0)
    for names in _buckets({name: weights[name] for name, found in zip(weights, anywhere, strict=False) if found}):
        parts = [gradients.pop(name) if name in gradients else ops.zeros_like(weights[name]) for name in names]
        total = ops.AllReduce()(ops.cat([part.reshape(-1) for part in parts]))
        for name, part in zip(names, ops.split(total, [part.size for part in parts]), strict=True):
            gradients[name] = part.reshape(weights[name].shape)


def _buckets(weights: dict[str, Tensor]) -> Iterator[list[str]]:
    names, size = list[str](), 0
    for name, weight in weights.items():
        if names and size + weight.size > _BUCKET:
            yield names
            names, size = [], 0
        names.append(name)
        size += weight.size
    if names:
        yield names
