"""Makes what a user's layers draw from `tf.random`, or from `keras.random` without a seed, a function of a key."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import tensorflow as tf
from keras.src.random.seed_generator import global_seed_generator
from tensorflow.python.eager import context

from splitfl.core import seeds
from splitfl.engines.tensorflow import LOCK


@contextmanager
def seeded(seed: int, *key: object) -> Iterator[None]:
    """`tf.random.set_seed` drops every cached kernel, which makes a small step four times as slow.

    So it is called only after a draw, whose kernel has a state that a replay must not meet.
    """
    lasting, passing = _small(seed), _small(seed, *key)
    with LOCK, seeds.in_global_generators(seed, *key):
        global_seed_generator().state.assign([passing, 0])
        # Each draw takes its own seed from here.
        operator_seeds = random.Random(passing)
        unused, eager = operator_seeds.getstate(), context.context()
        eager._seed, eager._rng = lasting, operator_seeds
        try:
            yield
        finally:
            if operator_seeds.getstate() != unused:
                tf.random.set_seed(lasting)


def _small(*key: object) -> int:
    return int.from_bytes(seeds.digest(*key)[:4], "little") >> 1
