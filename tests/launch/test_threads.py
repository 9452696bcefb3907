"""The threads of a process open their endpoints before any begins its work."""

import time
from contextlib import contextmanager

import pytest

from splitfl.core.control import Control
from splitfl.core.errors import InputError, PeerError, RunError
from splitfl.job.load import build
from splitfl.launch.threads import Threads
from splitfl.transport.memory import MemoryNetwork


def test_a_thread_that_is_slow_to_start_hears_of_a_failure(job, monkeypatch):
    monkeypatch.setattr("splitfl.launch.threads._LINGER_SECONDS", 0.0)
    memory, heard = MemoryNetwork(), []

    @contextmanager
    def network(name, topology):
        time.sleep(0.3 if name == "head" else 0)
        with memory(name, topology) as endpoint:
            yield endpoint

    def fail(*_):
        raise RunError("no room", public=True)

    def listen(mailbox, _):
        try:
            mailbox.await_links()
        except PeerError as error:
            heard.append(str(error))

    with pytest.raises(RunError, match="no room"):
        Threads(build(job, {"timeouts.wait": 3}), Control(), network).run({"scheduler": fail, "head": listen})
    assert heard == ["no room"]


def test_a_thread_that_cannot_open_its_endpoint_does_not_hold_up_the_others(job):
    memory, began = MemoryNetwork(), []

    def network(name, topology):
        if name == "head":
            raise InputError("the port is taken")
        return memory(name, topology)

    mains = dict.fromkeys(("scheduler", "head"), lambda mailbox, _: began.append(mailbox.name))
    with pytest.raises(InputError, match="the port is taken"):
        Threads(build(job), Control(), network).run(mains)
    assert began == ["scheduler"]
