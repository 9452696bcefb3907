"""No command replaces a file that is not its own earlier output."""

import os
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import splitfl
from splitfl.core.control import Control
from splitfl.core.errors import InputError
from tests.support.columns import by_columns
from tests.support.commands import command
from tests.support.hub import on
from tests.support.jobs import snapshot, train, write_job

PREDICT = "predict", "run", "--data", "bank=bank.csv", "--data", "insurer=insurer.csv", "--to"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("outputs")
    settings = by_columns(folder) | {"train.steps": 1}
    write_job(folder / "config.yaml", settings)
    for name in ("run", "other"):
        train(settings, folder / name)
    return folder


@pytest.fixture(autouse=True)
def here(trained, tmp_path, monkeypatch):
    shutil.copytree(trained, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("splitfl.cli.training.stoppable", Control)  # The signals stay pytest's.


def assert_refused(*arguments, match="exists already"):
    before = snapshot(Path())
    with pytest.raises(InputError, match=match):
        command(*arguments)
    assert snapshot(Path()) == before


@pytest.mark.parametrize(
    ("arguments", "theirs"),
    [
        ((*PREDICT, "train.txt"), "train.txt"),
        (("report", "run", "--out", "notes.html"), "notes.html"),
        (("report", "run"), "run/report.html"),
        (("audit", "run"), "run/audit.json"),
        (("export", "run", "model"), "model/splitfl.json"),
        (("simulate", "-c", "config.yaml", "--out", "new"), "new/config.yaml"),
        (("simulate", "-c", "config.yaml", "--out", "new"), "new/metrics.jsonl"),
        (("simulate", "-c", "config.yaml", "--out", "new"), "new/comparison.json"),
        (("simulate", "-c", "config.yaml", "--out", "new"), "new/bank-head/base/notes.txt"),
        (("simulate", "-c", "config.yaml", "--out", "run"), "run/config.yaml"),
        (("simulate", "-c", "config.yaml", "--out", "new", "--set", "mirror=file://kept"), "kept/config.yaml"),
        (("simulate", "-c", "config.yaml", "--out", "new", "--set", "mirror=kept"), "kept/config.yaml"),
        (("launch", "-c", "config.yaml", "--out", "new"), "new/backbone/config.yaml"),
        (("request", "provider"), "kits/provider.csr"),
    ],
)
def test_a_file_of_the_users_is_never_replaced(arguments, theirs):
    Path(theirs).parent.mkdir(parents=True, exist_ok=True)
    Path(theirs).write_text('{"step": 3, "kind": "train", "mine": true}\n')
    assert_refused(*arguments)


def test_a_run_does_not_replace_its_own_job():
    assert_refused("simulate", "-c", "config.yaml", "--out", ".")


def test_a_report_does_not_replace_a_manifest():
    assert_refused("report", "run", "--out", "run/manifest.json")


def test_predictions_do_not_replace_a_file_that_a_glob_reads():
    assert_refused(
        "predict", "run", "--data", "bank=b*.csv", "--data=insurer=insurer.csv", "--to=bank.csv", match="reads"
    )


def test_a_trace_replaces_only_a_trace():
    arguments = "simulate", "-c", "run/config.yaml", "--out", "run", "--trace"
    command(*arguments, "--set", "train.steps=2")
    command(*arguments, "--set", "train.steps=3")
    Path("run/trace.json").write_text('{"traceEvents": [{"name": "from a profiler"}]}')
    with pytest.raises(InputError, match="exists already"):
        command(*arguments, "--set", "train.steps=4")
    assert "from a profiler" in Path("run/trace.json").read_text()


def test_signing_again_replaces_only_what_signing_wrote():
    command("request", "provider")
    for _ in range(2):
        command("sign", "kits/provider.csr")
    Path("kits/provider/site.yaml").write_text("parties: {backbone: {device: gpu}}")
    assert_refused("sign", "kits/provider.csr")


def test_a_comparison_leaves_the_first_runs_own_page():
    command("report", "run")
    own = Path("run/report.html").read_text()
    command("report", "run", "other")
    assert Path("run/report.html").read_text() == own
    assert "<title>splitfl: run, other</title>" in Path("run/comparison.html").read_text()


def test_an_export_does_not_replace_another_runs():
    command("export", "other", "model")
    assert_refused("export", "run", "model")
    with pytest.raises(InputError, match="already holds another model"):
        splitfl.Run("run").export("model")


def test_a_copy_that_went_its_own_way_does_not_replace_its_originals_export():
    command("export", "run", "model")
    shutil.copytree("run", "fork")
    command("simulate", "-c", "config.yaml", "--set", "train.steps=2", "--out", "fork")
    assert_refused("export", "fork", "model")


def test_a_run_that_was_restored_still_replaces_its_own_export():
    command("export", "run", "model")
    command("restore", "run")
    command("simulate", "-c", "config.yaml", "--set", "train.steps=2", "--out", "run")
    assert "step 2" in command("export", "run", "model")


def test_an_export_does_not_replace_the_model_that_its_run_began_from(job):
    splitfl.train(job, on("torch"), {"train.steps": 0}, out="first").export("base")
    data = {key: value for key, value in job.items() if not key.startswith("model.")}
    splitfl.train(data, on("torch"), {"train.steps": 1, "model.pretrained": "base"}, out="tuned")
    assert_refused("export", "tuned", "base", match="model.pretrained")


@pytest.mark.parametrize(
    ("arguments", "output"),
    [
        ((*PREDICT, "out.csv"), "out.csv"),
        (("report", "run"), "run/report.html"),
        (("audit", "run"), "run/audit.json"),
        (("export", "run", "model"), "model/model.safetensors"),
    ],
)
def test_an_earlier_output_is_replaced_through_its_link_and_keeps_its_mode(arguments, output):
    command(*arguments)
    target = Path(output).rename("target").absolute()
    target.chmod(0o600)
    os.utime(target, (0, 0))
    Path(output).symlink_to(target)
    command(*arguments)
    assert Path(output).is_symlink()
    assert target.stat().st_mtime > 0
    assert stat.S_IMODE(target.stat().st_mode) == 0o600


def test_a_pipe_gets_the_output_and_stays_a_pipe():
    os.mkfifo("pipe")
    reader = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
    os.set_blocking(reader, True)
    with os.fdopen(reader, "rb") as pipe, ThreadPoolExecutor(1) as pool:
        with Path("pipe").open("wb"):  # The reader sees no end until the command has had its turn.
            read = pool.submit(pipe.read)
            command(*PREDICT, "pipe")
        assert read.result().startswith(b"id,prediction,score\r\n")
    assert Path("pipe").is_fifo()


def test_an_open_file_is_written_from_where_it_stands():
    with Path("log").open("wb", buffering=0) as log:
        log.write(b"before\n")
        command("report", "run", "--out", f"/dev/fd/{log.fileno()}")
        log.write(b"after\n")
    text = Path("log").read_text()
    assert text.startswith("before\n<!doctype html>") and text.endswith("</html>after\n")
