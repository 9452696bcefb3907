"""The ranks' outputs reach rank 0, and no other rank."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from splitfl.engines.messages import Message
from splitfl.engines.ranks.world import World

SIZE = 3


class Threaded:
    """A group of threads, each of which counts the bytes that it is sent."""

    def __init__(self, rank, slots, barrier):
        self.rank, self.size, self.received = rank, SIZE, 0
        self._slots, self._barrier = slots, barrier

    def broadcast(self, words):
        return self._receive(self._exchange(words)[0])

    def all_gather(self, words):
        return self._receive(self._exchange(words))

    def gather(self, words):
        rows = self._exchange(words)
        return self._receive(rows[:0] if self.rank else rows)

    def leave(self):
        pass

    def _exchange(self, words):
        assert words.dtype == np.int32 and len(words)
        self._slots[self.rank] = words
        self._barrier.wait(30)
        rows = np.stack(self._slots)
        self._barrier.wait(30)
        return rows

    def _receive(self, array):
        self.received += array.nbytes
        return array


def outputs_of(rank):
    """The ranks have different numbers of rows, and one has a tensor that the others lack."""
    hidden = np.random.default_rng(rank).standard_normal((5 - rank, 10_000), np.float32)
    others = {"flags": np.arange(3 + rank) > 1, "mean": np.asarray(rank / 2), "none": np.zeros((0, 4), np.int64)}
    return {"hidden": hidden} | others | ({"odd": np.arange(6).reshape(2, 3).T} if rank == 1 else {})


def test_outputs_reach_rank_0_alone():
    slots, barrier = [None] * SIZE, threading.Barrier(SIZE)
    groups = [Threaded(rank, slots, barrier) for rank in range(SIZE)]

    def executor(rank):
        return lambda *_: Message({"rank": rank}, outputs_of(rank))

    with ThreadPoolExecutor() as pool:
        others = [pool.submit(World(group, threading.Event()).follow, executor(group.rank)) for group in groups[1:]]
        world = World(groups[0], threading.Event())
        answers = world.order(executor(0), "forward")
        world.end(0)
        assert [one.result() for one in others] == [0, 0]
    for rank, answer in enumerate(answers):
        assert answer.fields == {"rank": rank} and list(answer.tensors) == list(outputs_of(rank))
        for name, array in outputs_of(rank).items():
            np.testing.assert_array_equal(answer.tensors[name], array, strict=True)
    assert max(group.received for group in groups[1:]) < outputs_of(2)["hidden"].nbytes / 4
