"""No two sums of the owners differ by just one owner's share."""

import shutil
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from splitfl.core.errors import InputError
from splitfl.federation.horizontal import fixed_point
from splitfl.federation.horizontal.sums import SumLog
from splitfl.runs.checkpoints.manifest import Commit
from tests.support.jobs import train
from tests.support.owners import federation, only

QUORUMS = st.tuples(st.integers(0, 6), st.sets(st.sampled_from("abcd"), min_size=3), st.integers(0, 4))


@given(st.lists(QUORUMS, max_size=6))
def test_a_batch_is_only_ever_summed_by_one_set_of_owners(tmp_path_factory, quorums):
    """Each quorum has a new scheduler, goes back some steps, and takes some."""
    run, step, summed_by = tmp_path_factory.mktemp("sums"), 0, {}
    for back, owners, steps in quorums:
        log, step = SumLog(run, "ab"), max(0, step - back)
        log.resume(step, owners)
        for _ in range(steps):
            step += 1
            assert summed_by.setdefault(log.take_batch(step), owners) == owners


def test_a_replay_with_the_same_owners_and_a_change_at_a_checkpoint_pass_over_no_batch(tmp_path):
    taken = []
    for start, owners in ((0, "abc"), (1, "abc"), (4, "abcd")):
        (log := SumLog(tmp_path, "ab")).resume(start, owners)
        taken += [log.take_batch(start + step) for step in (1, 2, 3)]
    assert taken == [1, 2, 3, 2, 3, 4, 5, 6, 7]


def test_a_newcomer_is_not_given_two_means_of_one_checkpoint(tmp_path):
    digests = {f"{owner}-head": "0" * 64 for owner in "abcd"}
    start = Commit(step=3, updates=3, digests=digests, regular=True, evaluated=False, eval_loss=None)
    assert not SumLog(tmp_path, "ab").give_mean(start, "abcde", False)
    assert not SumLog(tmp_path, "ab").give_mean(start, "abcde", False)
    assert list(SumLog(tmp_path, "ab").give_mean(start, "abce", False)) == ["e"]
    assert not SumLog(tmp_path, "ab").give_mean(start.model_copy(update={"step": 4}), "abce", False)


@pytest.fixture(scope="module")
def averaged(tmp_path_factory):
    return federation(tmp_path_factory.mktemp("owners")) | {"federation.ends": "averaged", "train.steps": 1}


def test_a_newcomer_is_not_given_one_owners_own_weights(averaged, tmp_path):
    train(averaged, tmp_path)
    for owner in ("east", "north"):
        shutil.rmtree(tmp_path / f"{owner}-head")
    with pytest.raises(InputError, match="would show it one owner's weights"):
        train(averaged, tmp_path)


def test_two_owners_cannot_read_the_mean_that_they_give_a_newcomer(averaged, tmp_path, monkeypatch):
    train(only(averaged, "north", "south"), tmp_path)
    decoded, decode = {}, fixed_point.decode

    def decoding(words, unit):
        decoded.setdefault(threading.current_thread().name, []).append(values := decode(words, unit))
        return values

    monkeypatch.setattr(fixed_point, "decode", decoding)
    train(averaged, tmp_path)
    mean, seen = (np.concatenate(decoded[f"{owner}-head"]).ravel() for owner in ("east", "north"))
    assert np.abs(mean).max() > 0.5 and np.isclose(mean, seen, rtol=0.01, atol=0)[mean != 0].mean() < 0.05
