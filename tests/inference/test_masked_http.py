"""What a request that fails leaves in the table of stand-ins, and what it costs the other clients."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from http.client import HTTPConnection

import pytest

import splitfl
from splitfl.inference import http
from splitfl.inference.session import Session
from splitfl.privacy.masking import TABLE
from splitfl.privacy.masking.detectors import Detector
from splitfl.runs.stored import StoredRun
from tests.support.full_disk import FullDisk
from tests.support.hub import on
from tests.support.processes import Ports, until


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("masked")
    (folder / "notes.txt").write_text("Write to ines@example.org.\n" * 4)
    job = {"data.train": str(folder / "notes.txt"), "privacy.mask": True, "model.num_layers": 2, "train.steps": 1}
    return splitfl.train(job, on("torch"), out=folder / "run")


@pytest.fixture(scope="module")
def address(run):
    stored, stop = StoredRun(run.path), threading.Event()
    with Ports() as ports, ThreadPoolExecutor(1) as pool:
        serving = pool.submit(http.serve, lambda: Session.of(stored), taken := ports.take(), None, stop)

        def is_up():
            with suppress(ConnectionError):
                return ask(taken, "Hello")
            return serving.done()

        until(is_up)
        yield taken
        stop.set()
        serving.result()


@pytest.fixture
def table(run):
    return run.path / "head" / TABLE


def ask(address, prompt):
    with closing(HTTPConnection(address, timeout=60)) as connection:
        connection.request("POST", "/v1/completions", json.dumps({"prompt": prompt, "max_tokens": 1}))
        return connection.getresponse().status


def addresses(count):
    return " ".join(f"u{number}@a.org" for number in range(count))


@pytest.mark.parametrize("count", [1000, 20_000])
def test_a_prompt_that_is_too_long_is_refused_without_being_masked(address, table, monkeypatch, count):
    before, searched = table.read_bytes(), []
    monkeypatch.setattr(Detector, "find", lambda _, text: searched.append(text) or [])
    assert ask(address, addresses(count)) == 400
    assert not searched and table.read_bytes() == before


def test_a_prompt_that_only_its_stand_ins_make_too_long_leaves_none(address, table):
    before = table.read_bytes()
    assert len(addresses(300)) < 4000
    assert ask(address, addresses(300)) == 400
    assert table.read_bytes() == before
    assert ask(address, addresses(1)) == 200
    assert b"u0@a.org" in table.read_bytes()


def test_a_brief_full_disk_fails_one_request_and_spares_the_table(address, run, table):
    before = table.read_bytes()
    with FullDisk(run.path).mounted():
        assert ask(address, "lost@example.org") == 503
    assert table.read_bytes() == before
    assert ask(address, "later@example.org") == ask(address, "lost@example.org") == 200
    values = [json.loads(line)[2] for line in table.read_bytes().splitlines()[1:]]
    assert values[-2:] == ["later@example.org", "lost@example.org"]


HEADERS = b"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: 100\r\n"
WHOLE = b"GET /v1/models HTTP/1.1\r\nhost: localhost\r\n\r\n"


@pytest.mark.parametrize(
    "sent", [b"", HEADERS, HEADERS + b"\r\n{", WHOLE + HEADERS], ids=["nothing", "headers", "body", "second request"]
)
def test_a_half_sent_request_is_ended(address, sent, monkeypatch):
    monkeypatch.setattr("splitfl.inference.deadline.REQUEST_SECONDS", 0.2)
    host, port = address.split(":")
    with socket.create_connection((host, int(port)), timeout=30) as connection:
        connection.sendall(sent)
        assert b"HTTP/1.1 408 " in connection.makefile("rb").read()


def test_an_answer_may_take_longer_than_a_request(address, monkeypatch):
    monkeypatch.setattr("splitfl.inference.deadline.REQUEST_SECONDS", 0.5)
    host, port = address.split(":")

    def find_after_the_limit(*_):
        with socket.create_connection((host, int(port)), timeout=30) as later:
            assert b" 408 " in later.makefile("rb").read()
        return []

    monkeypatch.setattr(Detector, "find", find_after_the_limit)
    assert ask(address, "Hello") == 200
