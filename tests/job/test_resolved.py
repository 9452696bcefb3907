import pytest

from splitfl.job.load import build
from splitfl.job.resolved import Mode, resolve

OWNERS = {"owners.north.train": "north.txt", "owners.south.train": "south.txt"}
COLUMNS = {"model.family": "tabular", "federation.by": "columns", "owners.south.labels": "paid"}


@pytest.mark.parametrize(
    ("settings", "key", "expected"),
    [
        ({}, "data.train", "owners.north.train"),
        ({}, "data.eval", "owners.north.eval"),
        ({"data.eval": "all.txt"}, "data.eval", "data.eval"),
        ({"data.eval": "all.txt", "owners.north.eval": "own.txt"}, "data.eval", "data.eval"),
        ({"data.id": "customer"}, "data.id", "data.id"),
        ({"data.id": "customer", "owners.north.id": "client"}, "data.id", "owners.north.id"),
        ({}, "data.tokenizer", "data.tokenizer"),
        (COLUMNS, "data.labels", "owners.south.labels"),
    ],
)
def test_a_message_names_the_key_that_the_user_set(settings, key, expected):
    assert resolve(build(OWNERS | settings), "north-embedding").key(key) == expected


def test_a_party_reads_its_own_owners_files():
    assert resolve(build(OWNERS), "south-head").data.train == ["south.txt"]


def test_a_job_of_no_steps_only_evaluates():
    assert resolve(build({"train.steps": 0}), "head").mode is Mode.EVALUATE
    assert resolve(build({"train.steps": 0}), "head", Mode.PREDICT).predicts


def test_a_mode_that_is_given_holds_whatever_the_number_of_steps():
    assert resolve(build({"train.steps": 0}), "head", Mode.TRAIN).with_settings({"seed": 1}).trains
