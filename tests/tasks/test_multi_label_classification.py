"""`multi-label-classification`, against plain transformers."""

import json

import numpy as np
import pytest

import splitfl
from tests.support.problem_types import compare_with_transformers, head_of, job_of, labels_of

NAMES = ["anna", "bob", "paris"]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return job_of(
        tmp_path_factory.mktemp("multi-label"),
        lambda words: [name for name in NAMES if name in words],
        id2label=dict(enumerate(NAMES)),
        problem_type="multi_label_classification",
    )


def f1(predicted, labels):
    right, wrong = (predicted & labels).sum(), (predicted != labels).sum()
    return right / (right + wrong / 2)


@pytest.mark.slow
def test_it_trains_evaluates_predicts_and_exports_as_transformers_does(job, tmp_path):
    def vector_of(names):
        return [float(name in names) for name in NAMES]

    job = job | {"optimizer.lr": 1e-4}  # Larger steps would teach it to predict no class at all.
    last, predictions, logits, labels = compare_with_transformers(job, vector_of, tmp_path)
    predicted, labels = logits > 0, np.array(labels, bool)
    assert 0 < last["macro_f1"] != last["f1"] == pytest.approx(f1(predicted, labels))
    assert last["macro_f1"] == pytest.approx(np.mean(list(map(f1, predicted.T, labels.T))))
    assert [vector_of(json.loads(names)) for names in predictions] == predicted.tolist()


@pytest.mark.parametrize(
    ("labels", "suffix"),
    [
        ([["Paris", "anna"], [], "bob"], ".jsonl"),
        ([[2, 0], None, 1], ".jsonl"),
        ([[1, 0, 1], [0.0, 0.0, 0.0], [False, True, False]], ".jsonl"),
        (['"anna, paris"', "", "bob"], ".csv"),
        (["anna|paris", "[]", "bob;"], ".csv"),
        (["\"['anna', 'paris']\"", "", "['bob' 'bob']"], ".csv"),
        (["[1 0 1]", '"0,0,0"', '"[0, 1, 0]"'], ".csv"),
        (["1 0 1", "0 0 0", "0 1 0"], ".csv"),
        (["0 2", "", "1"], ".csv"),
    ],
)
def test_labels_are_names_numbers_or_vectors(job, tmp_path, labels, suffix):
    assert labels_of(head_of(job, tmp_path, labels, suffix)) == [[1, 0, 1], [0, 0, 0], [0, 1, 0]]


def test_a_row_without_a_label_leaves_vectors_of_two_classes_vectors(job, tmp_path):
    assert labels_of(head_of(job, tmp_path, [[1, 0], None, [0, 1]])) == [[1, 0], [0, 0], [0, 1]]


def test_two_numbers_are_no_vector_for_a_model_with_three_classes(job, tmp_path):
    """An evaluation reads only its own file, which may be short."""
    assert labels_of(head_of(job | {"model.classes": NAMES}, tmp_path, [[0, 1]])) == [[1, 1, 0]]


def test_other_labels_get_a_new_head(job, tmp_path):
    head = head_of(job, tmp_path, [["red", "blue"], ["red"]])
    assert head.config.model.classes == ["blue", "red"] and labels_of(head) == [[1, 1], [0, 1]]
    assert head.first_weights()["classifier.weight"].shape == (2, 32)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([[1, 0, 0], [0, 1]], "line 2 has 2 zeros and ones, and the model has 3 classes"),
        ([["anna"], [0.5]], "line 2: a label should be a class's name or number"),
        ([[], []], "no row has a label"),
    ],
)
def test_wrong_labels_are_refused(job, tmp_path, labels, message):
    with pytest.raises(splitfl.InputError, match=message):
        head_of(job, tmp_path, labels)
