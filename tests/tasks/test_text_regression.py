"""`text-regression`, against plain transformers."""

import numpy as np
import pytest

import splitfl
from splitfl.planning.settling import settle
from tests.support.problem_types import compare_with_transformers, head_of, job_of, labels_of


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """The model's config states no problem type: as in transformers, its one output makes it a regression."""
    return job_of(tmp_path_factory.mktemp("regression"), lambda words: len(words) - 4.5, id2label={0: "stars"})


@pytest.mark.slow
def test_it_trains_evaluates_predicts_and_exports_as_transformers_does(job, tmp_path):
    last, predictions, logits, labels = compare_with_transformers(job, lambda label: [label], tmp_path)
    assert last["rmse"] == pytest.approx(np.square(logits - labels).mean() ** 0.5, rel=1e-4)
    assert list(map(float, predictions)) == pytest.approx(logits.ravel(), abs=1e-4)


def test_a_list_of_numbers_gets_a_new_head_with_as_many_outputs(job, tmp_path):
    head = head_of(job, tmp_path, ['"[1.5, -2]"', "[3 4e1]"], ".csv")
    assert labels_of(head) == [[1.5, -2], [3, 40]]
    assert head.first_weights()["classifier.weight"].shape == (2, 32)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        *(([1, label], "line 2: a label should be a number") for label in ("good", 1e39, [], [[1]])),
        ([[1, 2], 3], "line 2 has 1 numbers, and the model predicts 2"),
    ],
)
def test_a_wrong_label_is_refused_with_its_place(job, tmp_path, labels, message):
    with pytest.raises(splitfl.InputError, match=message):
        head_of(job, tmp_path, labels)


def test_an_unknown_task_is_refused_with_those_that_there_are(job, tmp_path):
    with pytest.raises(splitfl.InputError, match=r"model.task should be one of .*text-regression"):
        splitfl.train(job, {"model.task": "regression"}, out=tmp_path)


@pytest.mark.parametrize("model", [{"model.pretrained": "any/model"}, {"model.family": "tests.support.own:on_torch"}])
def test_an_unknown_task_is_refused_before_it_could_be_sent(model, tmp_path):
    """It is a shared key, and a scheduler loads no task before it opens its links."""
    with pytest.raises(splitfl.InputError, match=r"model.task should be one of"):
        settle([model | {"model.task": "churn-at-acme"}], tmp_path, ["scheduler"])
