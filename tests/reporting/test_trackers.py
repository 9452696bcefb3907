"""`train.report_to`, with MLflow's store in a folder and Weights & Biases offline."""

import json
import logging
import socket
import struct
import sys

import pytest

import splitfl
from splitfl.job.load import build
from splitfl.reporting.trackers import tracking
from splitfl.reporting.trackers.tail import Tail
from tests.support.hub import on
from tests.support.jobs import train, write_job
from tests.support.owners import federation

BOTH = {"train.report_to": ["mlflow", "wandb"]}


@pytest.fixture(autouse=True)
def stores(tmp_path, monkeypatch):
    variables = {"MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri(), "MLFLOW_ALLOW_FILE_STORE": "true"}
    variables |= {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false", "WANDB_MODE": "offline"}
    variables |= dict.fromkeys(("WANDB_DIR", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"), str(tmp_path))
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


def mlflow_runs():
    """Each one, with its metrics' histories as (step, value)."""
    from mlflow import MlflowClient

    client = MlflowClient()
    return [
        (
            run,
            {
                key: [(one.step, one.value) for one in client.get_metric_history(run.info.run_id, key)]
                for key in run.data.metrics
            },
        )
        for run in client.search_runs([client.get_experiment_by_name("splitfl").experiment_id])
    ]


def wandb_records(folder):
    """All that `wandb sync` would send. A file is in LevelDB's log format: blocks of pieces, after a header."""
    from wandb.proto.wandb_internal_pb2 import Record

    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        data, at, whole = path.read_bytes(), 7, b""
        while at + 7 <= len(data):
            if -at % 32768 in range(1, 7):
                at += -at % 32768
                continue
            _, length, kind = struct.unpack_from("<IHB", data, at)
            whole, at = whole + data[at + 7 : at + 7 + length], at + 7 + length
            if kind in (1, 4):
                yield Record.FromString(whole)
                whole = b""


def wandb_rows(records):
    rows = (record.history.item for record in records if record.HasField("history"))
    return [{item.key or item.nested_key[0]: json.loads(item.value_json) for item in row} for row in rows]


@pytest.mark.slow
def test_a_continued_run_is_one_tracked_run_with_each_number_once_and_nothing_else(job, tmp_path, caplog):
    tiny = job | on("torch") | BOTH | {"train.eval_every": 3}
    splitfl.train(tiny, out=tmp_path / "run", on_step=lambda line: line["step"] == 3)
    run = splitfl.train(tiny, out=tmp_path / "run")
    losses = [(line["step"], line["loss"]) for line in run.steps]
    perplexities = [(line["step"], line["ppl"]) for line in run.evaluations]
    assert "Cannot report" not in caplog.text

    ((tracked, history),) = mlflow_runs()
    assert (history["train/loss"], history["eval/ppl"]) == (losses, perplexities)
    assert history["train/bytes/embedding_backbone"][0] == (1, run.steps[0]["bytes"]["embedding>backbone"])
    assert (tracked.info.status, tracked.data.params["optimizer.lr"]) == ("FINISHED", "0.003")
    assert tracked.data.tags.keys() == {"splitfl.run", "mlflow.runName"}

    records = list(wandb_records(tmp_path))
    rows = wandb_rows(records)
    assert [(row["step"], row["train/loss"]) for row in rows if "train/loss" in row] == losses
    assert [(row["step"], row["eval/ppl"]) for row in rows if "eval/ppl" in row] == perplexities
    assert len({record.run.run_id for record in records if record.HasField("run")}) == 1
    assert not {record.WhichOneof("record_type") for record in records} & {"output_raw", "stats", "files", "artifact"}
    sent = "".join(map(str, records))
    assert [
        word for word in (tmp_path.parent.name, "train.npy", sys.prefix, "sender", socket.gethostname()) if word in sent
    ] == []


@pytest.mark.extended
def test_a_tracker_that_is_down_costs_a_warning_and_the_command_sends_the_rest_later(
    job, tmp_path, ports, shell, caplog, monkeypatch
):
    tiny = job | on("torch") | {"train.report_to": "mlflow"}
    with monkeypatch.context() as patch, caplog.at_level(logging.WARNING):
        patch.setenv("MLFLOW_TRACKING_URI", f"http://me:hunter2@{ports.take()}")
        run = splitfl.train(tiny, out=tmp_path / "run")
    assert len(run.steps) == 6
    assert "run again, sends the rest" in caplog.text
    assert "hunter2" not in caplog.text
    shell.run("launch", "-c", write_job(tmp_path / "job.yaml", tiny), "--out", run.path)
    ((_, history),) = mlflow_runs()
    assert history["train/loss"] == [(line["step"], line["loss"]) for line in run.steps]


@pytest.mark.extended
def test_each_of_many_owners_tracks_the_joint_figures_and_only_its_own(tmp_path):
    splitfl.train(federation(tmp_path, ("north", "south")), {"train.report_to": "mlflow"}, out=tmp_path / "run")
    found = {run.info.run_name[:5]: history for run, history in mlflow_runs()}
    assert found.keys() == {"north", "south"}
    assert found["north"]["train/loss"] == found["south"]["train/loss"]
    assert len(found["north"]["train/owners/north/loss"]) == 6
    assert [key for key in found["north"] if "south" in key] == []


def test_a_missing_library_is_refused_at_the_owner_before_training(job, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(splitfl.InputError, match=r"pip install 'splitfl\[wandb\]'"):
        splitfl.train(job, BOTH, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_mlflows_client_alone_is_refused_without_a_server(job, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "sqlalchemy", None)
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    with pytest.raises(splitfl.InputError, match="set MLFLOW_TRACKING_URI"):
        splitfl.train(job, BOTH, out=tmp_path / "run")


def test_a_provider_and_a_coordinator_start_no_sender(job, tmp_path, monkeypatch):
    started = []
    monkeypatch.setattr(tracking.subprocess, "Popen", lambda *arguments, **_: started.append(arguments))
    for settings, name in ((job, "backbone"), (federation(tmp_path), "scheduler")):
        with tracking.tracking(build(settings, BOTH), tmp_path, [name]):
            assert started == []


def test_the_tail_gives_each_step_once_with_any_number_that_its_line_has(job, tmp_path):
    run = train(job | on("torch") | {"data.eval": None, "train.steps": 3}, tmp_path / "run")
    first, second, third = (json.dumps(line | {"rewards": {"short": 0.5}}) + "\n" for line in run.lines("train"))
    path, replaced = tmp_path / "metrics.jsonl", tmp_path / "draft"
    path.write_text(first + '{"note": "mine"}\n' + second + third[:20])
    tail = Tail(path)
    assert [(point.step, point.numbers["train/rewards/short"]) for point in tail.read()] == [(1, 0.5), (2, 0.5)]
    replaced.write_text(first + second + third)
    replaced.replace(path)
    assert [point.step for point in tail.read()] == [3]
    assert tail.read() == []
    tail.close()
