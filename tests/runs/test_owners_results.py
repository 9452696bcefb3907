"""What each owner gets from a federation's run, with its own folders alone."""

import json
import shutil
import threading

import pytest

import splitfl
from splitfl.core.stopwatch import Stopwatch
from splitfl.job.load import build
from splitfl.launch.training import simulate
from splitfl.reporting.console import describe_summary
from tests.support.commands import command
from tests.support.hub import on
from tests.support.jobs import snapshot

TEXTS = {"north": "The zebra has a fever. " * 30, "south": "A quokka broke its leg. " * 50}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """By its own clock, south's head takes 5,000 s more in each step."""
    folder = tmp_path_factory.mktemp("federation")
    job = on("torch") | {"model.family": "gpt2", "model.hidden_size": 32, "train.steps": 4, "train.batch_size": 2}
    for owner, text in TEXTS.items():
        (folder / f"{owner}.txt").write_text(text)
        job |= {f"owners.{owner}.train": str(folder / f"{owner}.txt"), "data.eval_fraction": 0.2}
    add = Stopwatch.add

    def add_slowly(stopwatch, kind, name, lane, start, end):
        is_slow = threading.current_thread().name == "south-head" and name == "norm"
        add(stopwatch, kind, name, lane, start, start + 5000 if is_slow else end)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Stopwatch, "add", add_slowly)
        return simulate(build(job | {"federation.ends": "private"}), folder / "run")


@pytest.fixture(scope="module")
def at_north(trained, tmp_path_factory):
    site = tmp_path_factory.mktemp("north")
    for name in ("north-embedding", "north-head"):
        shutil.copytree(trained.run / name, site / name)
    return site


def test_the_summary_has_each_owners_result_and_the_straggler(trained):
    summary = describe_summary(trained)
    assert "by owner     north " in summary and "--owner NAME" in summary
    assert "straggler    south, with 5e+03 s of work" in summary


def test_an_owner_has_the_joint_figures_and_its_own_and_no_others(trained, at_north):
    whole, own = splitfl.Run(trained.run), splitfl.Run(at_north)
    assert [line["loss"] for line in own.steps] == [line["loss"] for line in whole.steps]
    assert own.evaluations[-1] == whole.evaluations[-1] | {
        "owners": {"north": whole.evaluations[-1]["owners"]["north"]}
    }
    assert "south" not in (at_north / "north-head" / "metrics.jsonl").read_text()
    assert json.loads(command("status", at_north, "--json"))["checkpoint"] == 4


def test_with_the_backbone_it_evaluates_generates_and_exports_its_model(trained, at_north, tmp_path):
    whole, backbone = splitfl.Run(trained.run), ["--backbone", trained.run / "backbone"]
    assert whole.evaluate() == whole.evaluations[-1]
    assert (
        json.loads(command("eval", at_north, "--json", *backbone))["loss"]
        == whole.evaluations[-1]["owners"]["north"]["loss"]
    )
    command("export", at_north, tmp_path / "there", *backbone)
    for owner in TEXTS:
        command("export", trained.run, tmp_path / owner, "--owner", owner)
    there, north, south = ((tmp_path / name / "model.safetensors").read_bytes() for name in ("there", *TEXTS))
    assert there == north != south
    assert command("generate", trained.run, "--owner", "north", "--prompt", "The", "--max-tokens", 5) == command(
        "generate", at_north, "--prompt", "The", "--max-tokens", 5, *backbone
    )


def test_an_audit_and_its_report_quote_one_owners_text_in_that_owners_folder_alone(trained):
    with pytest.raises(splitfl.InputError, match="add --owner north or south"):
        command("audit", trained.run)
    assert "zebra" in command(
        "audit",
        trained.run,
        "--quote",
        "--owner",
        "north",
        "--tokens",
        64,
        "--public-text",
        trained.run.parent / "south.txt",
    )
    command("report", trained.run, "--quote")
    command("report", trained.run, "--quote", "--owner", "north")
    quoting = {str(path.relative_to(trained.run)) for path, data in snapshot(trained.run).items() if b"zebra" in data}
    assert quoting == {"north-head/audit.json", "north-head/report.html"}
    assert "Held-out loss by owner" in (trained.run / "report.html").read_text()


def test_a_job_file_that_names_all_owners_does_not_bring_the_others_back(trained):
    line = json.loads(command("eval", trained.run, "--owner", "north", "--json", "-c", trained.run / "config.yaml"))
    assert list(line["owners"]) == ["north"]
