"""`POST /v1/predict` gives what `splitfl predict` writes."""

import base64
import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import pytest

from examples import customers
from splitfl.data.held_out import share_of
from splitfl.federation.vertical import lookup
from splitfl.inference import http
from splitfl.inference.session import Session
from splitfl.runs.stored import StoredRun
from tests.support import tasks
from tests.support.columns import (
    BANK,
    IDS,
    WIDE_INSURER,
    by_columns,
    known_to,
    read_csv,
    scorecard,
    shared_rows,
    split_into_sites,
)
from tests.support.commands import command
from tests.support.jobs import train, write_job
from tests.support.processes import Ports, until
from tests.support.sites import found_in
from tests.support.taps import Tap

SHARED = shared_rows(["bank", "insurer"])
UNKNOWN = min(set(known_to("bank")) - set(SHARED))


def post(address, body, **headers):
    with closing(HTTPConnection(address)) as connection:
        connection.request("POST", "/v1/predict", body if isinstance(body, str) else json.dumps(body), headers)
        response = connection.getresponse()
        return response.status, json.load(response)


def scored(address, rows, **more):
    status, body = post(address, {"rows": rows, **more})
    assert status == 200, body
    return body["predictions"]


def is_up(address):
    try:
        return post(address, {})
    except ConnectionError:
        return None


@contextmanager
def serving(run, *arguments):
    stop = threading.Event()
    with Ports() as ports, ThreadPoolExecutor(1) as pool:
        server = pool.submit(
            http.serve, lambda: Session.of(StoredRun(run)), address := ports.take(), None, stop, *arguments
        )
        try:
            until(lambda: server.done() or is_up(address))
            assert not server.done(), server.exception()
            yield address
        finally:
            stop.set()


def customer(row):
    return {name: column[row].item() for name, column in BANK.items() if name != "default"}


def as_written(prediction):
    return {key: value if isinstance(value, str) else f"{value:.7g}" for key, value in prediction.items()}


@pytest.fixture(scope="module", params=[scorecard, by_columns], ids=["scorecard", "network"])
def trained(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    run = train(request.param(folder), folder / "run").path
    data = [f"--data={owner}={folder / owner}.csv" for owner in ("bank", "insurer")]
    command("predict", run, *data, "--to", folder / "scores.csv", "--reasons=2")
    return run, {row["id"]: row for row in read_csv(folder / "scores.csv")}


def assert_as_predicted(found, expected):
    numbers = [key for key in expected if key.startswith(("score", "effect")) and key in found]
    assert [found[key] for key in numbers] == pytest.approx([float(expected[key]) for key in numbers], abs=2e-4)
    assert found["score"] == pytest.approx(float(expected["score"]), abs=1e-6)
    assert all(found[key] == expected[key] for key in found.keys() - {"model", *numbers})


def test_concurrent_requests_get_the_scores_of_predict_and_the_partner_no_id(trained, monkeypatch):
    (run, expected), tap = trained, Tap()
    monkeypatch.setattr("splitfl.inference.session.MemoryNetwork", lambda: tap)
    with serving(run, [f"insurer={run.parent}/insurer.csv"]) as address, ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda row: scored(address, [customer(row)], reasons=int(row) % 3), SHARED[:24]))
        joint, own = scored(address, [customer(SHARED[0]), customer(UNKNOWN)], reasons=9)
    for row, (found,) in zip(SHARED, answers, strict=False):
        assert_as_predicted(found, expected[IDS[row]])
        assert found["model"] == "joint" and len(found) == 4 + 2 * (row % 3)
    assert (own["id"], own["model"], own["why"]) == (IDS[UNKNOWN], "own", "unknown_id")
    assert "reason_4" in joint and "reason_4" not in own and "reason_3" in own
    assert (
        tap.sent("insurer-embedding")
        and found_in(b"".join(tap.sent("insurer-embedding")), [IDS[UNKNOWN], IDS[SHARED[0]]]) == []
    )


def test_the_own_model_is_that_of_the_comparison_and_a_partner_limits_its_rate(trained):
    run, _ = trained
    held_out = Session.of(StoredRun(run)).evaluate().rows
    with serving(run, [f"insurer={run.parent}/insurer.csv"], 5.0) as address:
        found = scored(address, list(map(customer, [*SHARED[:5], *SHARED])))
        until(lambda: scored(address, [customer(SHARED[0])])[0]["model"] == "joint")
    assert [found.pop(0)["model"] for _ in range(5)] == ["joint"] * 5
    assert {(one["model"], one["why"]) for one in found} == {("own", "rate_limit")}
    is_held = share_of(range(len(SHARED)), 0.25)
    errors = np.square([one["score"] for one in found] - (BANK["default"][SHARED] == "yes").astype(float))[is_held]
    alone = json.loads((run / "comparison.json").read_text())["alone"]
    assert len(errors) == held_out and errors.mean() == pytest.approx(alone["brier"], abs=1e-6)


@pytest.mark.parametrize("trained", [scorecard], indirect=True)
def test_a_partner_takes_up_a_changed_table_and_passes_over_a_broken_one(trained, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(lookup, "_WATCH_SECONDS", 0.02)
    customers.write(table := tmp_path / "insurer.csv", WIDE_INSURER, np.array(SHARED))
    with serving(trained[0], [f"insurer={table}"]) as address:

        def models():
            return [one["model"] for one in scored(address, [customer(SHARED[0]), customer(UNKNOWN)])]

        table.write_text("ID,premium\n1,2\n")
        until(lambda: "the earlier one stays in use" in caplog.text)
        assert models() == ["joint", "own"]
        customers.write(table, WIDE_INSURER, np.array([*SHARED[1:], UNKNOWN]))
        until(lambda: models() == ["own", "joint"])


@pytest.mark.parametrize("trained", [scorecard], indirect=True)
def test_a_bad_request_is_refused_by_name_and_harms_no_other(trained):
    run, row = trained[0], customer(SHARED[0])
    refusals = {
        "has no column age": {"rows": [{key: row[key] for key in row if key != "age"}]},
        "the column age lies far": {"rows": [row | {"age": 45_000}] * 3},
        "age holds no number: 'abc' in the request, row 2": {"rows": [row, row | {"age": "abc"}]},
        "housing should be a text or a number": {"rows": [row | {"housing": ["owner"]}]},
        "customer should be a text or a number, not null": {"rows": [row | {"customer": None}]},
        "rows: should have at most 1000": {"rows": [row] * 1001},
        "rows.0: should be an object": {"rows": [[1]]},
        "a JSON object in UTF-8": '{"rows": [{"customer": "\\ud800"}]}',
    }
    with serving(run, [f"insurer={run.parent}/insurer.csv"]) as address:
        for message, body in refusals.items():
            status, answer = post(address, body)
            assert status == 400 and message in answer["error"]["message"]
        assert post(address, {"rows": [row]}, origin="https://example.org")[0] == 403
        assert scored(address, [row | {"income": None}])[0]["model"] == "joint"


@pytest.mark.slow
@pytest.mark.parametrize("trained", [scorecard], indirect=True)
def test_two_sites_go_on_when_either_hangs_dies_or_comes_back(trained, tmp_path, shell, ports):
    (run, expected), address = trained, ports.take()
    bank, insurer = split_into_sites(run, tmp_path)
    site = write_job(
        tmp_path / "site.yaml",
        {f"parties.{name}.address": ports.take() for name in ("scheduler", "backbone", "bank-embedding")},
    )
    stand_by = "serve", insurer, f"--data=insurer={run.parent}/insurer.csv", "-c", site
    partner, server = shell.start(*stand_by), shell.start("serve", bank, "--http", address, "-c", site)

    def answer():
        return scored(address, [customer(SHARED[0])])[0] if is_up(address) else {}

    assert_as_predicted(until(answer), expected[IDS[SHARED[0]]])
    assert json.loads(command("status", insurer, "--json"))["activity"] == "serving"
    partner.popen.send_signal(signal.SIGSTOP)
    assert answer()["why"] == "partner_unavailable"
    partner.end()
    assert answer()["model"] == "own"
    shell.start(*stand_by)
    until(lambda: answer()["model"] == "joint")
    server.end()
    told = shell.run(
        "predict",
        bank,
        "--live",
        f"--data=bank={run.parent}/bank.csv",
        "-c",
        site,
        "--to",
        tmp_path / "out.csv",
        status=2,
    )
    assert "insurer runs another command" in told
    shell.start("serve", bank, "--http", address, "-c", site)
    until(lambda: answer().get("model") == "joint")


@pytest.mark.parametrize(
    "task",
    [pytest.param(task, marks=() if task == "text-classification" else pytest.mark.slow) for task in tasks.MODELS],
)
def test_a_labelled_task_answers_as_predict_does(task, tmp_path):
    job = tasks.make_job(tmp_path, task) | {"train.steps": 1}
    run, held_out = train(job, tmp_path / "run").path, Path(job["data.eval"])
    if task in ("image-classification", "detection"):
        data = min((held_out if held_out.is_dir() else held_out.parent).rglob("*.png"))
        rows = [{"image": "data:image/png;base64," + base64.b64encode(data.read_bytes()).decode()}]
    else:
        data = held_out
        rows = list(map(json.loads, data.read_text().splitlines()))
    expected = [
        {key: row[key] for key in row if key != "id" or "id" in rows[0]}
        for row in tasks.predicted(run, data, tmp_path / "out.csv")
    ]
    with serving(run) as address:
        assert list(map(as_written, scored(address, rows))) == expected
        assert (
            post(address, {"rows": [{"image": str(data)}]})[0] == post(address, {"rows": rows, "reasons": 1})[0] == 400
        )
