"""A run that the second release masked goes on, with its stand-ins and the kinds that it had."""

import json

import numpy as np
import pytest

import splitfl
from splitfl.core.errors import InputError
from splitfl.privacy.masking import TABLE
from splitfl.runs.checkpoints import migrations
from tests.release import record
from tests.support.releases import RELEASE_2


@pytest.fixture
def folder(tmp_path):
    return record.unpack(RELEASE_2, tmp_path / "copy", "masked")


def go_on(folder, steps):
    return splitfl.train(record.jobs_in(folder)["masked"], {"train.steps": steps}, out=folder / "runs" / "masked")


def append(folder, text):
    with (folder / "notes.jsonl").open("a") as file:
        file.write(json.dumps({"text": text}) + "\n")


def notices(caplog):
    return [text for text in caplog.messages if "corrected rows" in text]


def test_unchanged_rows_need_no_notice_and_no_new_stand_in(folder, caplog):
    table = (path := folder / "runs" / "masked" / "head" / TABLE).read_bytes()
    assert len(go_on(folder, 5).steps) == 5 and notices(caplog) == [] and path.read_bytes() == table


def test_rows_that_are_masked_differently_today_are_taken_once(folder, caplog):
    """The stored hash is of other rows, as it would be if that release had missed this address."""
    append(folder, "Write to ines at example dot com.")
    run = splitfl.Run(folder / "runs" / "masked")
    weights, table = run.weights(), (run.path / "head" / TABLE).read_bytes()
    assert run.evaluate()["tokens"] and notices(caplog) == []
    go_on(folder, record.STORED_STEPS)
    assert all(np.array_equal(value, weights[name]) for name, value in run.weights().items())
    assert len(go_on(folder, 5).steps) == 5 and len(notices(caplog)) == 1
    grown = (run.path / "head" / TABLE).read_bytes()
    assert grown.startswith(table) and b"ines at example dot com" in grown
    append(folder, "Or to okoro at example dot com.")
    with pytest.raises(InputError, match="started with another data"):
        go_on(folder, 6)


def test_an_edit_that_masking_does_not_explain_is_refused(folder):
    append(folder, "One more.")
    with pytest.raises(InputError, match="started with another data"):
        go_on(folder, 5)


def test_its_audit_keeps_the_shares_that_it_had():
    kinds = {"email": (1, True), "card": (8, False), "name": (8, False)}
    secrets = {kind: {"planted": 8, "read": n, "recovered": n, "masked": is_on} for kind, (n, is_on) in kinds.items()}
    found = migrations.findings({"secrets": secrets})
    assert found["secrets_read"] == found["secrets_recovered"] == 1 / 8
