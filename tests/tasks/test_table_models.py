"""A table's network stops and calibrates itself, and gives the figures that a model review asks for."""

import json
from datetime import date, timedelta

import numpy as np
import pytest
from sklearn import metrics as reference
from sklearn.linear_model import LogisticRegression

import splitfl
from examples import customers
from splitfl.data.tabular import date_parts, whole_codes
from splitfl.job.load import build
from splitfl.launch import verify
from splitfl.tasks.calibration import Calibration, Scored, Threshold, alone
from splitfl.tasks.ranking import Ranking
from tests.support.columns import BANK, COUNT, by_columns, known_to, read_csv, shared_rows
from tests.support.commands import command
from tests.support.faults import Fault
from tests.support.hub import on
from tests.support.jobs import assert_same_run, train

ROWS = 3000


def rare_table():
    """One row in twenty is positive, mostly in some of 300 branches and at weekends."""
    rng = np.random.default_rng(0)
    branches = rng.choice(90_000, 300, replace=False) + 10_000
    branch, days = rng.integers(0, 300, ROWS), rng.integers(0, 700, ROWS)
    dates = [date(2024, 1, 1) + timedelta(int(day)) for day in days]
    log_odds = -5.5 + 4 * (branch % 10 == 0) + 2.5 * np.array([day.weekday() > 4 for day in dates])
    return {
        "id": np.arange(ROWS),
        "branch": branches[branch],
        "opened": np.array(list(map(str, dates))),
        "noise": rng.normal(size=ROWS).round(3),
        "weight": rng.integers(1, 4, ROWS),
        "fraud": (rng.logistic(size=ROWS) < log_odds).astype(int),
    }


TABLE = rare_table()


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rare")
    customers.write(folder / "train.csv", TABLE, np.arange(2000))
    customers.write(folder / "eval.csv", TABLE, np.arange(2000, ROWS))
    files = {f"data.{key}": str(folder / f"{key}.csv") for key in ("train", "eval")}
    own = {"model.family": "tabular", "data.id": "id", "data.labels": "fraud", "data.weight": "weight"}
    return on("torch") | files | own | {"model.hidden_size": 16, "train.batch_size": 128, "train.checkpoint_every": 50}


@pytest.fixture(scope="module")
def run(job, tmp_path_factory):
    return train(job, tmp_path_factory.mktemp("run"))


def predicted(run, job, path, *options):
    command("predict", run.path, "--data", job["data.eval"], "--to", path, *options)
    return read_csv(path)


def test_it_stops_by_itself_and_keeps_its_best_weights(run, job, tmp_path):
    losses = {line["step"]: line["validation_loss"] for line in run.lines("train") if "validation_loss" in line}
    best = min(losses, key=losses.get)
    assert best < max(losses) == len(run.losses) < 1000
    shorter = train(job | {"train.steps": best, "train.validation_fraction": 0.1}, tmp_path)
    assert (
        run.lines("eval")[-1] | {"step": best}
        == shorter.lines("eval")[-1]
        == splitfl.Run(run.path).evaluate() | {"step": best}
    )
    assert len(train(job, run.path).losses) == max(losses)


def test_a_table_too_small_to_validate_is_still_learnt(tmp_path):
    x = np.random.default_rng(0).normal(size=(2, 400))
    customers.write(tmp_path / "small.csv", {"a": x[0], "b": x[1], "y": x[0] - x[1]}, np.arange(400))
    job = {"model.family": "tabular", "data.train": str(tmp_path / "small.csv"), "data.labels": "y"}
    first, last = train(job | on("torch") | {"data.eval_fraction": 0.2}, tmp_path / "run").lines("eval")
    assert last["rmse"] < first["rmse"] / 2


def test_its_figures_are_scikit_learns_with_the_rows_weights(run, job, tmp_path):
    found, last = predicted(run, job, tmp_path / "scores.csv"), run.lines("eval")[-1]
    scores, flagged = (np.array([float(row[key]) for row in found]) for key in ("score", "prediction"))
    labels, weights = TABLE["fraud"][2000:], {"sample_weight": TABLE["weight"][2000:]}
    false, true, _ = reference.roc_curve(labels, scores, **weights)
    expected = {
        "loss": reference.log_loss(labels, scores, **weights),
        "auc": reference.roc_auc_score(labels, scores, **weights),
        "ks": (true - false).max(),
        "pr_auc": reference.average_precision_score(labels, scores, **weights),
        "brier": reference.brier_score_loss(labels, scores, **weights),
        "precision": reference.precision_score(labels, flagged, **weights),
        "recall": reference.recall_score(labels, flagged, **weights),
        "accuracy": reference.accuracy_score(labels, flagged, **weights),
    }
    assert {key: last[key] for key in expected} == pytest.approx(expected, abs=1e-4)
    assert last["auc"] > 0.8 and last["loss"] < reference.log_loss(labels, np.full(1000, labels.mean()), **weights)
    assert 0.3 * labels.sum() < flagged.sum() < 3 * labels.sum()


def test_a_given_threshold_takes_the_place_of_the_learnt_one(run, job, tmp_path):
    found = predicted(run, job, tmp_path / "scores.csv", "--set=data.threshold=0.03")
    assert [row["prediction"] for row in found] == [str(int(float(row["score"]) > 0.03)) for row in found]


def test_codes_and_a_dates_weekday_explain_it(run, job, tmp_path):
    importance = json.loads(command("explain", run.path, "--json"))["importance"]
    assert set(importance) == {"branch", "opened", "noise"} and list(importance)[-1] == "noise"
    found = predicted(run, job, tmp_path / "scores.csv", "--reasons=1")
    assert max(found, key=lambda row: float(row["score"]))["reason_1"] in ("branch", "opened")
    assert [row["score"] for row in found] == [row["score"] for row in predicted(run, job, tmp_path / "scores.csv")]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("victim", "moment"),
    [
        ("head", ("scheduler", "head", "calibrate", 60, 1)),
        ("backbone", ("scheduler", "head", "keep_best", 20, 1)),
        ("scheduler", ("scheduler", "backbone", "decision", 111, 1)),
    ],
)
def test_a_kill_around_a_validation_leaves_no_trace(run, job, tmp_path, monkeypatch, victim, moment):
    fault = Fault(monkeypatch, victim, moment)
    assert_same_run(fault.train(job, tmp_path), run)
    assert fault.fired


@pytest.mark.parametrize("other", ["mindspore", pytest.param("tensorflow", marks=pytest.mark.slow)])
def test_embedded_categories_and_weights_are_the_same_on_every_engine(job, tmp_path, other):
    job = job | {"train.steps": 3, "train.validation_fraction": 0.1, "optimizer.warmup_steps": 0}
    ours, theirs = (train(job | on(engine), tmp_path / engine) for engine in (other, "torch"))
    assert ours.losses == pytest.approx(theirs.losses, abs=1e-5) and "embedding.table" in ours.weights()
    assert ours.lines("eval")[-1]["loss"] == pytest.approx(theirs.lines("eval")[-1]["loss"], abs=1e-4)


def test_a_row_of_weight_two_counts_as_two_rows(tmp_path):
    job = on("torch") | {"model.family": "tabular", "data.labels": "y", "train.steps": 5, "data.shuffle": False}
    rows = ["a,0", "a,1", "b,1", "b,1", "a,0", "b,0"]
    (tmp_path / "weighted.csv").write_text(
        "x,y,w\n" + "".join(f"{row},{1 + (n in (1, 3))}\n" for n, row in enumerate(rows))
    )
    (tmp_path / "repeated.csv").write_text("x,y\n" + "\n".join([*rows, rows[1], rows[3]]))
    weighted = train(
        job | {"data.train": str(tmp_path / "weighted.csv"), "data.weight": "w", "train.batch_size": 6}, tmp_path / "w"
    )
    repeated = train(job | {"data.train": str(tmp_path / "repeated.csv"), "train.batch_size": 8}, tmp_path / "r")
    assert weighted.losses == pytest.approx(repeated.losses, abs=1e-6) and weighted.losses[-1] < weighted.losses[0]


def test_a_weight_that_is_none_is_refused_with_its_line(job, tmp_path):
    customers.write(tmp_path / "odd.csv", TABLE | {"weight": np.where(TABLE["id"] == 7, -1, 1)}, np.arange(400))
    with pytest.raises(splitfl.InputError, match=r"data.weight: '-1' in .*odd.csv, line 9 is no weight"):
        train(job | {"data.train": str(tmp_path / "odd.csv")}, tmp_path / "run")


def test_every_owner_holds_out_the_rows_that_are_latest_at_the_labels_owner(tmp_path):
    job, months = by_columns(tmp_path) | {"owners.bank.split_by": "applied"}, 1 + np.arange(COUNT) % 12
    customers.write(
        tmp_path / "bank.csv", BANK | {"applied": np.array([f"15.{m:02}.2026" for m in months])}, known_to("bank")
    )
    run = train(job, tmp_path / "run")
    assert run.lines("eval")[-1]["rows"] == (months[shared_rows(["bank", "insurer"])] >= 10).sum()
    assert splitfl.Run(run.path).evaluate() == run.lines("eval")[-1]
    assert "applied" not in json.loads((run.path / "comparison.json").read_text())["importance"]
    (tmp_path / "scratch").mkdir()
    assert verify.compare(build(job), 2, tmp_path / "scratch").beyond(1e-5) == []


def test_calibration_is_a_logistic_regression_on_the_scores():
    rng = np.random.default_rng(0)
    truth = rng.normal(-2, 1.5, 20_000)
    labels, scores = (rng.logistic(size=len(truth)) < truth).astype(int), 6 * truth + 5
    rows = Scored(np.column_stack([0 * scores, scores]), labels, np.ones(len(labels)))
    line = LogisticRegression(C=1e6).fit(scores[:, None], labels)
    assert Calibration.fit(rows, alone) == pytest.approx((line.coef_[0, 0], line.intercept_[0]), abs=0.01)
    assert Threshold.fit(rows, alone).probability == 0.5


def test_the_influences_give_the_bootstraps_error_of_an_auc():
    rng = np.random.default_rng(0)
    labels, weights = rng.random(1000) < 0.2, rng.uniform(0.5, 2, 1000)
    scores = (labels + rng.normal(size=1000)).round(1)
    samples = rng.integers(0, 1000, (300, 1000))
    spread = np.std([reference.roc_auc_score(labels[own], scores[own], sample_weight=weights[own]) for own in samples])
    assert np.linalg.norm(Ranking(scores, labels, weights).influences()) == pytest.approx(spread, rel=0.15)


DRAWS = np.random.default_rng(0)
WHOLE_NUMBERS = {
    "departments": (DRAWS.permutation(900)[DRAWS.zipf(1.3, 20_000) % 900] + 117_000, True),
    "branches": (DRAWS.choice(DRAWS.choice(90_000, 200), 5000), True),
    "store id": (DRAWS.integers(1, 300, 5000), True),
    "age": (DRAWS.normal(45, 15, 50_000).round().clip(18, 99), False),
    "paid": (DRAWS.lognormal(7, 1, 50_000).round(), False),
    "limit": (DRAWS.lognormal(11, 1, 5000).round(-3), False),
    "price": (DRAWS.zipf(1.5, 5000) % 200 * 100 + 99, False),
    "term in days": (DRAWS.integers(1, 60, 5000) * 7, False),
    "minutes": (
        np.where(DRAWS.random(20_000) < 0.5, DRAWS.integers(1, 20, 20_000) * 15, DRAWS.integers(1, 300, 20_000)),
        False,
    ),
}


@pytest.mark.parametrize("name", WHOLE_NUMBERS)
def test_whole_numbers_are_told_to_be_codes_or_amounts(name):
    values, are_codes = WHOLE_NUMBERS[name]
    assert whole_codes.are_codes(name, *np.unique(values.astype(float), return_counts=True)) == are_codes


def test_a_dates_parts_are_the_calendars():
    days = np.array([(date(1969, 12, 28) - date(1970, 1, 1)).days + 0.75, np.nan])
    found = {part: date_parts.numbers(part, days) for part in date_parts.NAMES}
    assert [date_parts.NAMES[part][int(own[0])] for part, own in found.items()] == ["dec", "sun", "28", "18"]
    assert all(np.isnan(own[1]) for own in found.values())
