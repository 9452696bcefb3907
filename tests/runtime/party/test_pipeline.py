"""Pipelining, the slow link, and the account of where time goes."""

import json
import random
import re
import socket
import time

import pytest

from splitfl.core.errors import InputError
from splitfl.job.load import build
from splitfl.launch.cores import share_of
from splitfl.reporting.bottleneck import diagnose
from splitfl.reporting.records import StepRecord
from splitfl.runtime.party.flow import covering
from splitfl.transport.slow_link import LinkSpec, slow_link
from tests.support.hub import on
from tests.support.jobs import PARTIES, Run, assert_same_run, train, write_job
from tests.support.peers import address_of
from tests.support.stages import Probe
from tests.support.taps import Tap

EIGHT = on("torch") | {"train.batch_size": 8, "train.micro_batches": 8, "train.steps": 3}


class Jittery(Tap):
    def convey(self, sender, receiver, frames):
        pauses = random.Random(sender + receiver)
        for data in super().convey(sender, receiver, frames):
            time.sleep(pauses.choice([0, 0, 0.01]))
            yield data


def test_what_is_in_flight_is_bounded_and_timing_changes_nothing(job, tmp_path, monkeypatch):
    runs = []
    for window in (1, 3):
        probe = Probe(monkeypatch)
        runs.append(train(job | EIGHT | {"wire.in_flight": window}, tmp_path / str(window), network=Jittery()))
        assert probe.most_in_flight["embedding"] == window >= probe.most_in_flight["backbone"]
    assert_same_run(*runs)


def test_the_window_grows_to_cover_the_delay_of_the_link(job, tmp_path, monkeypatch):
    assert [covering(delay, 0.02, 3) for delay in (0, 0.0005, 0.04)] == [4, 4, 8]
    monkeypatch.setattr("splitfl.transport.mailbox.Mailbox.round_trip", lambda *_: 100)
    probe = Probe(monkeypatch)
    train(job | EIGHT, tmp_path)
    assert probe.most_in_flight["embedding"] == 8


def test_the_provider_needs_no_answer_between_its_last_gradient_and_its_vote(job, tmp_path):
    """So both cross the link together, and the decision crosses it with the next step's first activations."""
    tap = Tap()
    train(job | EIGHT | {"data.eval": None}, tmp_path, network=tap)
    told, said = (
        [f.WhichOneof("body") for f in tap.frames(*pair)]
        for pair in (("backbone", "scheduler"), ("scheduler", "backbone"))
    )
    assert told[told.index("train") : told.index("save")] == ["train", "decision"] * 3
    assert said[said.index("vote") : said.index("saved")] == ["vote"] * 3


def test_the_owners_link_carries_the_distinct_tokens_not_the_vocabulary(job, tmp_path):
    small, large = (
        train(job | EIGHT | {"model.vocab_size": size}, tmp_path / str(size)).column("bytes") for size in (96, 9600)
    )
    assert small == large and 0 < large[0]["head>embedding"] == large[0]["embedding>head"] <= 41 * 32 * 4


def test_cores_are_shared_by_work():
    costs = {"embedding": 1, "backbone": 7e6, "head": 3e6}
    assert [share_of(role, costs, list(range(10))) for role in PARTIES] == [[0], list(range(7)), [7, 8, 9]]
    assert [share_of(role, costs, [5]) for role in PARTIES] == [[5]] * 3


def test_a_link_is_read_as_people_write_it():
    assert LinkSpec.parse("20mbit,40ms") == LinkSpec.parse("0.04s, 20 Mbit/s") == (2e7, 0.04)
    for text in ("20", "20mb", "1mbit,2mbit", "0mbit", ""):
        with pytest.raises(InputError, match="20mbit,40ms"):
            LinkSpec.parse(text)


def test_the_relay_delivers_everything_and_no_sooner_than_the_link_could():
    data = random.Random(0).randbytes(50_000)
    with socket.create_server(("127.0.0.1", 0)) as server:
        target = f"127.0.0.1:{server.getsockname()[1]}"
        with slow_link(LinkSpec(2e6, 0.2), target) as (address,), socket.create_connection(address_of(address)) as near:
            far, began = server.accept()[0], time.monotonic()
            with far:
                near.sendall(data)
                far.sendall(far.recv(len(data), socket.MSG_WAITALL))
            assert near.makefile("rb").read() == data
            assert time.monotonic() - began >= 0.2 + 2 * 0.2


@pytest.mark.slow
@pytest.mark.extended
def test_launch_behind_a_link_gives_the_same_run_with_a_trace_and_names_the_link(job, tmp_path, shell):
    settings, run = job | EIGHT | {"data.eval": None}, Run(tmp_path / "run")
    output = shell.run(
        "launch",
        "-c",
        write_job(tmp_path / "job.yaml", settings),
        "--out",
        run.path,
        "--link",
        "100kbit,40ms",
        "--trace",
    )
    assert_same_run(run, train(settings, tmp_path / "simulated"))
    assert min(run.column("seconds")) > 8 * run.column("bytes")[0]["embedding>backbone"] / 1e5
    assert "bottleneck   the link to the backbone, busy" in output
    events = json.loads((run.path / "trace.json").read_text())["traceEvents"]
    assert [event["args"]["name"] for event in events if event["name"] == "process_name"] == list(PARTIES)
    for process in (1, 2, 3):
        spans = [event for event in events if event["ph"] == "X" and event["pid"] == process]
        assert {span["cat"] for span in spans} == {"compute", "codec", "transfer", "waiting"}
        assert sum(span["name"].startswith("forward") for span in spans) == 3 * 8


@pytest.mark.parametrize(
    ("computing", "carrying", "advice"),
    [
        (0.9, 0.1, "the head, which computes 90%"),
        (0.3, 0.8, "link .* 80% .*wire.activations=q4"),
        (0.4, 0, "raise train.micro_batches"),
    ],
)
def test_the_bottleneck_is_named_with_its_remedy(computing, carrying, advice):
    spent = {
        role: {"compute": computing * (role == "head"), "transfer": carrying * (role == "backbone")} for role in PARTIES
    }
    figures = dict.fromkeys(("step", "loss", "lr", "grad_norm", "skipped", "overflow", "tokens", "loss_scale", "bytes"))
    assert re.search(advice, diagnose([StepRecord(**figures, seconds=1.0, time=spent)], build()))


@pytest.mark.parametrize(("count", "advice"), [(1, "only more cores"), (8, "lower train.micro_batches")])
def test_a_run_on_one_machine_is_not_told_to_compress_or_to_pipeline(count, advice):
    spent = {role: {"compute": 0.3, "transfer": 0.9} for role in PARTIES}
    figures = dict.fromkeys(("step", "loss", "lr", "grad_norm", "skipped", "overflow", "tokens", "loss_scale", "bytes"))
    config = build({"model.pretrained": "some/model", "train.micro_batches": count})
    assert advice in diagnose([StepRecord(**figures, seconds=1.0, time=spent)], config, is_local=True)
