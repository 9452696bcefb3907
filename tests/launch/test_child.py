"""A child and its control socket, with programs that do no more than use it."""

import os
import sys

import psutil
import pytest

from splitfl.core.errors import InputError
from splitfl.job.load import build
from splitfl.launch.child import Child, Restarts
from splitfl.launch.control_socket import ChildConfig, Event, Kind
from tests.support.jobs import ROOT
from tests.support.processes import has_ended, until

ENV = os.environ | {"PYTHONPATH": str(ROOT)}
PROLOGUE = "from splitfl.launch.control_socket import Event, inherited\nparent = inherited()\n"


@pytest.fixture
def start():
    children = []

    def start(program, kind):
        children.append(Child([sys.executable, "-c", program], ENV, kind))
        return children[-1]

    yield start
    for child in children:
        child.kill()


def test_a_child_gets_its_config_and_an_early_stop_and_reports_its_error(start):
    program = PROLOGUE + (
        "import os, sys\n"
        "from splitfl import InputError\n"
        "parent.stop.wait()\n"
        "parent.report_error(InputError(f'{parent.config.config.seed} {sys.stdin.read()!r} \\udcff'))\n"
        "os._exit(2)"
    )
    child = start(program, Kind.CONFIGURED)
    config = build({"seed": 7})
    child.configure(ChildConfig(config=config, wired_config=config, neighbours=()))
    child.stop()
    assert until(child.status) == 2 and not child.has_finished()
    assert isinstance(child.error(), InputError) and str(child.error()) == "7 '' \\udcff"


def test_a_rank_ends_with_the_socket_though_its_launcher_is_gone(start):
    rank = PROLOGUE + "parent.watch()\nparent.report(Event.JOINED)\nparent.stop.wait()"
    launcher = start(f"import subprocess, sys; subprocess.Popen([sys.executable, '-c', {rank!r}])", Kind.RANK)
    (joined,) = until(lambda: launcher.reports(Event.JOINED))
    orphan = psutil.Process(joined.pid)
    until(lambda: launcher.status() == 0)
    assert orphan not in launcher.family()
    launcher.kill()
    until(lambda: has_ended(orphan))


def test_restarts_are_counted_up_to_their_limit(caplog):
    restarts = Restarts(2)
    assert [restarts.allow("The head died") for _ in range(3)] == [True, True, False]
    assert caplog.messages[-1] == "The head died. Starting it again (restart 2 of 2)."
