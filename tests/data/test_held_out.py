"""No held-out example of a labelled text is also trained on."""

import numpy as np
import pytest

from splitfl.core.errors import InputError
from splitfl.data.sampler import is_held_out
from splitfl.job.resolved import Mode
from tests.support.labelled import SAMPLES, TEXT, contents, dataset_for, written

REPEATED = SAMPLES / "repeated.csv"
EARLIER_STATE = {"data.train": "the digest of an earlier release"}


def test_a_share_of_the_distinct_examples_is_held_out_with_all_their_copies(tmp_path):
    dataset = dataset_for(TEXT, REPEATED, tmp_path, eval_fraction=0.25)
    trained, held = contents(dataset), contents(dataset, "data.eval")
    assert not set(trained) & set(held)
    assert (len(trained + held), len(set(held)) / len(set(trained + held))) == (180, pytest.approx(0.25, abs=0.02))


def test_a_later_evaluation_holds_out_the_same_rows(tmp_path):
    first = dataset_for(TEXT, REPEATED, tmp_path, eval_fraction=0.25)
    later = dataset_for(TEXT, REPEATED, tmp_path, Mode.EVALUATE, first.data_state(), eval_fraction=0.25)
    assert contents(later, "data.eval") == contents(first, "data.eval")


def test_training_leaves_out_what_the_held_out_file_has_in_any_spelling(tmp_path):
    train = written(tmp_path, "train.csv", "text,label\nanna saw,a\nbob met,b\nAnna  saw ,b\nred,a\n")
    held = written(tmp_path, "eval.csv", "text,label\nanna saw,a\nblue,b\n")
    dataset = dataset_for(TEXT, train, tmp_path, eval=held)
    assert (contents(dataset), len(contents(dataset, "data.eval"))) == ([("bob met",), ("red",)], 2)
    assert dataset.warnings == ["data.train: 2 of 4 rows are also in data.eval, and are not trained on"]


def test_a_held_out_file_that_repeats_all_of_training_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"data\.eval repeats every row of data\.train"):
        dataset_for(TEXT, REPEATED, tmp_path, eval=written(tmp_path, "copy.csv", REPEATED.read_text()))


def test_a_job_that_names_one_file_for_both_is_told_that_nothing_is_held_out(tmp_path):
    dataset = dataset_for(TEXT, REPEATED, tmp_path, eval=REPEATED)
    assert dataset.rows("data.train") == 180
    assert "nothing is held out" in dataset.warnings[0]


def test_a_run_that_an_earlier_release_began_keeps_its_rows_and_is_told_of_the_repeats(tmp_path):
    dataset = dataset_for(TEXT, REPEATED, tmp_path, state=EARLIER_STATE, eval_fraction=0.25)
    again = dataset_for(TEXT, REPEATED, tmp_path, state=dataset.data_state(), eval_fraction=0.25)
    by_place = np.flatnonzero([is_held_out(row, 0.25) for row in range(180)]).tolist()
    assert dataset.kept["data.eval"].tolist() == again.kept["data.eval"].tolist() == by_place
    assert "its figures are too good" in dataset.warnings[0]
