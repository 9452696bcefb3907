"""A run that the second release began on a table goes on reading it as that release did."""

import json
import shutil

import pytest

import splitfl
from splitfl.data.tabular.dataset import Tabular
from splitfl.runs.checkpoints.store import Store
from tests.release import record
from tests.release.test_stored_runs import assert_as_recorded
from tests.support.columns import read_csv
from tests.support.commands import command
from tests.support.releases import RELEASE_2

STORED, NAME = RELEASE_2.with_name("release-2-tables"), "odd"


def test_it_evaluates_exports_and_continues_with_the_figures_of_its_release(tmp_path):
    folder = record.unpack(STORED, tmp_path / "copy", NAME)
    assert_as_recorded(record.use_run(NAME, folder), STORED, NAME)


def test_it_predicts_what_its_release_did(tmp_path):
    folder = record.unpack(STORED, tmp_path / "copy", NAME)
    command("predict", folder / "runs" / NAME, "--data", folder / "odd.jsonl", "--to", tmp_path / "out.csv")
    found, expected = read_csv(tmp_path / "out.csv"), read_csv(STORED / "predictions.csv")
    assert [row["prediction"] for row in found] == [row["prediction"] for row in expected]


@pytest.mark.parametrize("party", ["embedding", "head"])
def test_what_it_fitted_is_stored_again_letter_for_letter(party, tmp_path):
    """Owners compare a digest of that text."""
    state = Store(shutil.copytree(STORED / "runs" / NAME / party, tmp_path / party)).data_state()
    assert Tabular.kept_in(state).stored().items() <= state.items()


def test_it_refuses_to_score_serial_numbers_for_its_dates(tmp_path):
    folder = record.unpack(STORED, tmp_path / "copy", NAME)
    records = map(json.loads, (folder / "odd.jsonl").read_text().splitlines())
    (new := tmp_path / "new.json").write_text(json.dumps([one | {"seen": 43900} for one in records]))
    with pytest.raises(splitfl.InputError, match=r"the column seen holds serial numbers.* 2020-03-0"):
        command("predict", folder / "runs" / NAME, "--data", new, "--to", tmp_path / "out.csv")


def test_it_refuses_to_continue_with_other_types(tmp_path):
    folder = record.unpack(STORED, tmp_path / "copy", NAME)
    job = record.jobs_in(folder)[NAME] | {"train.steps": 8, "data.types": {"seen": "ignore"}}
    with pytest.raises(splitfl.InputError, match=r"another use of the column seen; restore data\.features"):
        splitfl.train(job, out=folder / "runs" / NAME, processes=False)
