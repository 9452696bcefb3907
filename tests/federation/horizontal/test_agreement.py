"""Owners with the same columns agree on one preprocessing, and train one model."""

import json

import numpy as np
import pytest

import splitfl
from examples import customers
from splitfl.federation.horizontal.agreement import SecurePool
from splitfl.job.load import build
from splitfl.launch import verify
from splitfl.launch.training import simulate
from splitfl.reporting.console import describe_summary
from tests.support.commands import command
from tests.support.faults import Fault
from tests.support.hub import on
from tests.support.jobs import Run, assert_same_run, train
from tests.support.sites import found_in, on_disk

SHARES = {"east": range(900), "north": range(900, 1500), "west": range(1500, 1560)}
RARE_WORD, RARE_NUMBER = "houseboat", 98_765_432.0


def table():
    bank, insurer = customers.tables(2400)
    found = {name: column for name, column in (bank | insurer).items() if name != "ID"}
    found["housing"] = np.where(np.isin(np.arange(2400), [3, 5, 8]), RARE_WORD, found["housing"])
    found["premium"][4] = RARE_NUMBER
    return found


TABLE = table()


def hospitals(folder, owners=SHARES):
    job = on("torch") | {"model.family": "tabular", "model.backbones": 0, "model.hidden_size": 16}
    job |= {"data.id": "customer", "data.labels": "default", "data.eval": str(folder / "eval.csv"), "timeouts.wait": 60}
    customers.write(folder / "eval.csv", TABLE, np.arange(1600, 2400))
    for owner, rows in owners.items():
        customers.write(folder / f"{owner}.csv", TABLE, np.array(rows))
        job[f"owners.{owner}.train"] = str(folder / f"{owner}.csv")
    return job | {
        "train.batch_size": 64,
        "train.steps": 60,
        "optimizer.ema_decay": 0.9,
        "train.validation_fraction": 0.1,
        "train.checkpoint_every": 25,
    }


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hospitals")
    job = hospitals(folder)
    (folder / "west.csv").write_text((folder / "west.csv").read_text().replace(",", ";").replace(".", ",").upper())
    return job, simulate(build(job), folder / "run")


def test_the_bins_are_the_pooled_quantiles_and_no_rare_value_is_told(trained, tmp_path):
    _, summary = trained
    splitfl.Run(summary.run, "west").export(tmp_path)
    features = json.loads((tmp_path / "preprocessing.json").read_text())["west-embedding"]["features"]
    edges = features["premium"]["edges"]
    assert features["housing"]["categories"] == ["owner", "tenant", "with family"] and edges[-1] < 3000
    shares = [(TABLE["premium"][:1560] < edge).mean() for edge in edges]
    assert shares == pytest.approx(np.linspace(0, 1, 17), abs=0.06)
    assert features["late payments"]["edges"][:4] == [0, 1, 2, 3]
    assert found_in(on_disk(summary.run), [RARE_WORD, "with family"]) == ["with family"]


def test_all_have_one_model_and_each_is_shown_its_gain(trained):
    _, summary = trained
    together = {own["auc"] for own in summary.last_eval.owners.values()}
    review = json.loads((summary.run / "west-head" / "comparison.json").read_text())
    assert together == {review["joint"]["auc"]} and review["gain"]["low"] > 0
    assert f"AUC {review['alone']['auc']:.4f} for west alone" in describe_summary(summary)
    command("report", summary.run, "--owner", "west")
    assert "Yes. With the other owners&#39; rows" in (summary.run / "west-head" / "report.html").read_text()


def test_the_steps_are_those_of_the_unsplit_model(trained, tmp_path):
    assert verify.compare(build(trained[0]), 3, tmp_path).beyond(1e-4) == []


def test_an_owner_that_comes_later_takes_the_agreed_preprocessing(tmp_path):
    first = hospitals(tmp_path) | {"train.steps": 2}
    train(first, tmp_path / "run")
    later = hospitals(tmp_path, SHARES | {"south": [*range(1560, 1600)]}) | {"train.steps": 4}
    owners = train(later, tmp_path / "run").lines("eval")[-1]["owners"]
    assert owners["south"] == owners["east"]


def test_owners_with_other_columns_are_told_which(tmp_path):
    job = hospitals(tmp_path)
    customers.write(
        tmp_path / "west.csv", {name: TABLE[name] for name in TABLE if name != "age"}, np.arange(1500, 1560)
    )
    with pytest.raises(splitfl.InputError, match="only 2 of the 3 owners have the column age"):
        train(job, tmp_path / "run")


def test_an_owner_with_one_class_takes_part(tmp_path, caplog):
    job = hospitals(tmp_path, SHARES | {"west": [row for row in SHARES["west"] if TABLE["default"][row] == "no"]})
    train(job | {"train.steps": 2}, tmp_path / "run")
    assert list(json.loads((tmp_path / "run" / "comparison.json").read_text())["alone"]["owners"]) == ["east", "north"]
    assert "west can train no model alone" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("victim", "moment"),
    [
        ("north-embedding", ("north-embedding", "scheduler", "share", 0, 30)),
        ("east-head", ("scheduler", "north-head", "calibrate", 40, 1)),
    ],
)
def test_a_kill_leaves_no_trace(trained, tmp_path, monkeypatch, victim, moment):
    job, summary = trained
    fault = Fault(monkeypatch, victim, moment)
    assert_same_run(fault.train(job, tmp_path), Run(summary.run))
    assert fault.fired


class Twins:
    """Two owners that have the same."""

    def add_words(self, words):
        return words + words


def test_secure_totals_are_exact_and_a_union_has_every_text():
    pool, numbers = SecurePool(Twins()), np.array([[0, -1, 2**52 + 1], [1e-3, -3.5e20, 0.25]])
    assert pool.total(numbers) == pytest.approx(2 * numbers, rel=1e-15, abs=1e-12)
    texts = ["", "ü" * 100, "a\0", *map(str, range(500))]
    assert pool.union(texts) == sorted(texts)


@pytest.mark.parametrize(
    ("column", "cells", "message"),
    [
        ("default", (TABLE["default"] == "yes").astype(int), r"no other owner has any of north's classes \(0, 1\)"),
        ("age", np.char.add(TABLE["age"].astype(str), "%"), "only some owners write age with a per cent sign"),
    ],
)
def test_an_owner_that_writes_a_column_otherwise_is_refused(tmp_path, column, cells, message):
    job = hospitals(tmp_path) | {"data.eval": None}
    customers.write(tmp_path / "north.csv", TABLE | {column: cells}, np.array(SHARES["north"]))
    with pytest.raises(splitfl.InputError, match=message):
        train(job, tmp_path / "run")


def test_an_owner_is_told_that_nobody_shares_its_categories(tmp_path, caplog):
    job = hospitals(tmp_path) | {"data.eval": None, "train.steps": 1}
    customers.write(tmp_path / "north.csv", TABLE | {"policy": TABLE["policy"].astype("U1")}, np.array(SHARES["north"]))
    train(job, tmp_path / "run")
    assert caplog.text.count("No other owner has") == caplog.text.count("north's common values of policy") == 1
