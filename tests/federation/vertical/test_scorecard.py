"""A scorecard hides the labels from a partner, and the partner's columns from the labels' owner."""

import json
import math

import numpy as np
import pytest
from safetensors.numpy import load_file
from scipy.special import logit

import splitfl
from examples import customers
from splitfl.engines.scorecard import Layout, additive, encrypted
from splitfl.job.load import build
from splitfl.launch import consent
from splitfl.transport.wire import splitfl_pb2 as pb
from tests.support.columns import (
    BANK,
    COUNT,
    IDS,
    INSURER,
    WIDE_INSURER,
    known_to,
    read_csv,
    scorecard,
    shared_rows,
    split_into_sites,
)
from tests.support.commands import command
from tests.support.jobs import train
from tests.support.sites import Sites, found_in

PARTNER = "insurer-embedding"
HIDDEN_NAMES = ["late payments", "sum insured", "years insured", "quarterly"]


def at_sites(job, folder):
    sites = Sites(dict.fromkeys(("bank", "insurer"), job), folder)
    assert sites.errors == {}
    return sites


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return scorecard(tmp_path_factory.mktemp("tables")) | {"owners.insurer.explain": ["Premium"]}


@pytest.fixture(scope="module")
def sites(job, tmp_path_factory):
    return at_sites(job, tmp_path_factory.mktemp("sites"))


@pytest.fixture(scope="module")
def run(job, tmp_path_factory):
    return train(job, tmp_path_factory.mktemp("run")).path


def predictions(run, job, path, *options):
    data = [f"--data={owner}={job[f'owners.{owner}.train']}" for owner in ("bank", "insurer")]
    command("predict", run, *data, "--to", path, *options)
    return read_csv(path)


def bin_of(feature, cell):
    """From an export's preprocessing, as docs/scorecard.md describes it."""
    if not feature["is_number"]:
        return [*feature["categories"], cell].index(cell)
    count = min(len(feature["edges"]), 16)
    return count if cell == "" else int(np.searchsorted(feature["edges"][1:count], float(cell), "right"))


def exported_log_odds(folder, row):
    points, fitted = load_file(folder / "model.safetensors"), json.loads((folder / "preprocessing.json").read_text())
    total = points["intercept"][0]
    for name, table in ("bank-embedding", BANK), (PARTNER, WIDE_INSURER):
        first = 0
        for feature in fitted[name]["features"].values():
            total += points[f"{name}.points"][first + bin_of(feature, str(table[feature["name"]][row]))]
            first += 1 + (min(len(feature["edges"]), 16) or len(feature["categories"]))
    return total


def test_a_score_is_the_sum_of_the_exported_points_but_for_the_partners_noise(run, job, tmp_path):
    splitfl.Run(run).export(tmp_path / "model")
    found = predictions(run, job, tmp_path / "scores.csv")
    rows = {id_: row for row, id_ in enumerate(IDS)}
    gaps = [logit(float(one["score"])) - exported_log_odds(tmp_path / "model", rows[one["id"]]) for one in found]
    assert 0.02 < np.abs(gaps).max() < 0.1 and abs(np.mean(gaps)) < 0.01
    assert predictions(run, job, tmp_path / "again.csv") == found


def test_three_rounds_come_close_to_the_additive_model_of_the_joined_table():
    rng, layout = np.random.default_rng(0), Layout((9, 6, 9, 6), (True, False) * 2)
    bins = rng.integers(0, [8, 5, 8, 5], (3000, 4))
    labels = rng.logistic(size=3000) < 0.3 * (bins[:, 0] - bins[:, 2]) + (bins[:, 3] == 1) - (bins[:, 1] == 2)
    outcomes, half = additive.Outcomes(labels.astype(int), np.ones(3000)), Layout(*(part[:2] for part in layout))
    joined, own = additive.Design(layout, bins), additive.Design(half, bins[:, :2])
    smoother, rounds = additive.Smoother(additive.Design(half, bins[:, 2:])), additive.Rounds.none(3000)
    for _ in range(4):
        fit = additive.fit(own, outcomes, [rounds])
        part = fit.amounts[0] @ rounds.numbers
        targets = outcomes.targets(scores := fit.intercept + own.matrix @ fit.points + part, part)
        rounds = rounds.with_another(targets, smoother.smoothed(targets))
    pooled = additive.fit(joined, outcomes, [])
    assert scores == pytest.approx(pooled.intercept + joined.matrix @ pooled.points, abs=0.02)
    assert pooled.points[16] - pooled.points[21] == pytest.approx(1.5, abs=0.4)


def partners_view(sites):
    """All that it was sent after the intersection, and all that it stores, with None for each ciphertext or key."""
    frames = [frame for frame in sites.tap.frames(PARTNER, "scheduler") if not frame.HasField("relayed_chunk")]
    for frame in frames:
        frame.ClearField("quorum_id")
        for body, field in ("begin", "run_id"), ("release", "branch"):
            if frame.HasField(body):
                getattr(frame, body).ClearField(field)
    key, *vectors = sites.tap.payloads(PARTNER, "backbone", "scorecard")
    encrypted.PublicKey(key, "bank")
    shapes = []
    for vector in map(pb.Ciphertexts.FromString, vectors):
        shapes.append(
            (
                vector.length,
                vector.tile_width,
                [encrypted._loaded(encrypted.sealapi.Ciphertext(), part, "").size() for part in vector.parts],
            )
        )
    bodies = {frame.WhichOneof("body") for frame in sites.tap.frames(PARTNER, "backbone")}
    folder = sites.folder / "insurer"
    tensors = {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.safetensors")}
    states = [json.loads(path.read_text())["progress"]["data_terms"] for path in sorted(folder.rglob("state.json"))]
    return frames, shapes, bodies - {"bye"}, tensors, states


def test_of_all_that_the_partner_gets_and_stores_only_ciphertext_depends_on_the_labels(sites, job, tmp_path):
    customers.write(
        tmp_path / "bank.csv", BANK | {"default": np.where(BANK["age"] > 70, "yes", "no")}, known_to("bank")
    )
    other = at_sites(job | {"owners.bank.train": str(tmp_path / "bank.csv")}, tmp_path)
    ours = partners_view(sites)
    assert ours == partners_view(other) and all(ours) and ours[2] == {"scorecard", "chunk"}
    assert (
        found_in(sites.known_at("insurer"), [IDS[row] for row in set(known_to("bank")) - set(known_to("insurer"))])
        == []
    )


def test_the_bank_learns_only_the_columns_that_the_partner_shows(sites):
    assert found_in(sites.known_at("bank"), [*HIDDEN_NAMES, "insurer: premium"]) == ["insurer: premium"]
    found = json.loads(command("explain", sites.folder / "bank", "--json"))
    assert set(found["importance"]) == {"age", "housing", "income", "insurer: premium", "insurer: other columns"}
    assert list(found["points"]["columns"]) == ["age", "housing", "income", "insurer: premium"]
    assert "insurer adds points for columns that it does not show" in command("explain", sites.folder / "bank")


def test_a_rows_reasons_are_its_points(run, job, tmp_path):
    card, rows = json.loads(command("explain", run, "--json"))["points"], dict(zip(IDS, range(COUNT), strict=True))
    for one in predictions(run, job, tmp_path / "scores.csv", "--reasons", 9)[:20]:
        points = {one[f"reason_{n}"]: float(one[f"effect_{n}"]) * 20 / math.log(2) for n in range(1, 6)}
        assert points["housing"] == pytest.approx(
            card["columns"]["housing"][BANK["housing"][rows[one["id"]]]], abs=0.01
        )
        assert card["base"] + sum(points.values()) == pytest.approx(
            logit(float(one["score"])) * 20 / math.log(2), abs=0.02
        )
        assert list(points.values()) == sorted(points.values(), reverse=sum(points.values()) > 0)


def test_each_site_has_its_own_status_audit_and_report(run, job, tmp_path):
    bank, insurer = split_into_sites(run, tmp_path)
    assert json.loads(command("status", insurer, "--json"))["checkpoint"] == 3
    assert "late payments" in command("audit", insurer) and "late payments" not in command("audit", bank)
    assert json.loads((insurer / "audit.json").read_text())["partners"]["insurer"]["columns_recovered"] < 0.4
    command("report", bank), command("report", insurer)
    assert "Knowing no customer, bank can read" in (insurer / "report.html").read_text()
    page = (bank / "report.html").read_text()
    assert page.index("Is the partner worth it?") < page.index("Privacy of") < page.index("Calibration: the share")
    with pytest.raises(splitfl.InputError, match="only the labels' owner can run this command"):
        command("explain", insurer)


def test_a_partner_with_very_few_columns_sends_nothing_until_it_trusts(job, tmp_path, monkeypatch):
    monkeypatch.setattr(consent, "protection_of", lambda *_: "tls")
    job = job | {"owners.insurer.features": ["premium"], "owners.insurer.explain": None}
    refused = Sites(dict.fromkeys(("bank", "insurer"), job), tmp_path)
    assert "could read insurer's columns from its scores" in refused.errors["insurer"]
    assert "insurer sends no score without privacy.trust" in refused.errors["bank"]
    assert refused.tap.payloads("backbone", PARTNER, "scorecard") == []
    at_sites(job | {"privacy.trust": ["bank"]}, tmp_path)
    command("report", tmp_path / "insurer")
    assert "Bank can work out this site&#39;s columns" in (tmp_path / "insurer" / "report.html").read_text()


def test_a_partner_with_few_columns_answers_fewer_rounds(job, tmp_path, monkeypatch):
    shares = lambda numbers, *_: np.array([0.3 * numbers.shape[1]])  # noqa: E731
    monkeypatch.setattr("splitfl.privacy.columns.from_known_rows", shares)
    run = train(job, tmp_path)
    assert run.tensors("optimizer", roles=["backbone"])["numbers.insurer"].shape[0] == 1
    assert run.losses == pytest.approx([run.losses[0]] * 3, abs=1e-6)


def test_a_number_is_predicted_from_two_partners_by_an_owner_without_columns(tmp_path):
    job = scorecard(tmp_path, ("bank", "insurer", "shop")) | {"owners.bank.features": []}
    amounts = 1000 + 50 * (np.arange(COUNT) % 7) + 100.5 * (INSURER["policy"] == "life")
    customers.write(tmp_path / "bank.csv", {"customer": IDS, "default": amounts}, known_to("bank"))
    last = train(job, tmp_path / "run").lines("eval")[-1]
    assert last["rmse"] < 0.5 * amounts.std() and last["rows"] == pytest.approx(
        len(shared_rows(["bank", "insurer", "shop"])) / 4, abs=1
    )
    assert set(json.loads(command("explain", tmp_path / "run", "--json"))["importance"]) == {"insurer", "shop"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"privacy.labels": False}, "privacy.labels: false is for a network"),
        ({"train.steps": 4}, "its rounds, of which it has at most 3"),
        ({"federation.by": "rows"}, "needs owners, and federation.by: columns"),
    ],
)
def test_a_job_that_is_no_scorecards_says_why(job, change, message):
    with pytest.raises(splitfl.InputError, match=message):
        build(job | change)


def test_more_than_two_classes_are_refused(job, tmp_path):
    with pytest.raises(splitfl.InputError, match=r"for more classes use model\.family: tabular"):
        train(job | {"owners.bank.labels": "housing"}, tmp_path)


def test_with_rare_positives_columns_of_noise_get_next_to_no_points():
    rng, layout = np.random.default_rng(0), Layout((17, 151, 13), (True, False, False))
    bins = rng.integers(0, [16, 150, 12], (13_000, 3))
    labels = (rng.logistic(size=13_000) < 0.2 * bins[:, 0] - 5.7).astype(int)
    design, outcomes = additive.Design(layout, bins[:3000]), additive.Outcomes(labels[:3000], np.ones(3000))
    found = additive.shrunk(additive.fit(design, outcomes, []), design, outcomes, [], [])
    new = additive.Outcomes(labels[3000:], np.ones(10_000))
    scores = found.intercept + additive.one_hot(layout, bins[3000:]) @ found.points
    assert new.loss(scores) < 0.96 * new.loss(np.full(10_000, logit(labels.mean())))
    assert 5 * found.points[17:].std() < found.points[:16].std()


def test_a_partner_that_shows_all_columns_but_one_must_trust(job, tmp_path, monkeypatch):
    monkeypatch.setattr(consent, "protection_of", lambda *_: "tls")
    shown = [name for name in WIDE_INSURER if name not in ("ID", "premium")]
    refused = Sites(dict.fromkeys(("bank", "insurer"), job | {"owners.insurer.explain": shown}), tmp_path)
    assert "could read insurer's columns from its scores" in refused.errors["insurer"]


def test_showing_more_columns_than_in_training_is_not_taken_as_measured(run, job, tmp_path, caplog):
    predictions(run, job, tmp_path / "scores.csv", "--set=owners.insurer.explain=[premium, claims]")
    assert "columns that it hides, now that owners.insurer.explain shows more" in caplog.text
