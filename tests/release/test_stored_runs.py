"""Runs that a release stored open, evaluate, export and continue, with the figures that it gets."""

import json

import pytest

from tests.release import record
from tests.support.releases import RELEASE_1, RELEASE_2

RUNS = [
    pytest.param(fixtures, name, id=f"{fixtures.name}-{name}")
    for fixtures in (RELEASE_1, RELEASE_2)
    for name in record.jobs_in(fixtures)
    if name not in ("provider", "chats")  # Today's reader corrects the latter's rows: see test_corrected_rows.py.
]


def assert_as_recorded(found, fixtures, name):
    expected = json.loads((fixtures / "expected.json").read_text())[name]
    assert found["stored"] == expected["stored"]
    assert found["export"] == pytest.approx(expected["export"], rel=1e-6)
    # Noise is keyed on the activations' bits, so other rounding draws other noise.
    allowed = 0.3 if name == "noise" else 1e-5
    assert found["evaluation"] == pytest.approx(expected["evaluation"], abs=allowed)
    assert found["continued"] == pytest.approx(expected["continued"], abs=allowed)


@pytest.mark.parametrize(("fixtures", "name"), RUNS)
def test_a_stored_run_gives_the_figures_of_its_release(fixtures, name, tmp_path, monkeypatch):
    folder = record.unpack(fixtures, tmp_path / "copy", name)
    monkeypatch.syspath_prepend(folder)
    assert_as_recorded(record.use_run(name, folder), fixtures, name)


def test_a_stored_classifier_keeps_its_task_whatever_its_models_problem_type(tmp_path):
    """That release did not read the problem type."""
    name = "text-classification"
    folder = record.unpack(RELEASE_2, tmp_path / "copy", name)
    path = folder / name / "model" / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"problem_type": "multi_label_classification"}))
    record.train(name, folder, record.LAST_STEP)
    run = record.train(name, folder, record.LAST_STEP)
    expected = json.loads((RELEASE_2 / "expected.json").read_text())[name]["continued"]
    assert [line["loss"] for line in run.steps[record.STORED_STEPS :]] == pytest.approx(expected[:-1], abs=1e-5)


@pytest.mark.slow
def test_a_job_goes_on_at_a_service_on_the_providers_stored_folder(tmp_path, ports):
    folder = record.unpack(RELEASE_2, tmp_path / "copy", "provider")
    with record.providing(folder, ports.take()):
        assert_as_recorded(record.use_run("provider", folder), RELEASE_2, "provider")
