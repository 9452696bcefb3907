"""`--ranks N`: starts a backbone's ranks through its engine's launcher, and keeps their signals and exit status.

torchrun kills its ranks 30 s after a signal, msrun kills them at once, and both lose their exit status. So the launcher
never gets a signal. This process and the ranks speak past it, over the control socket.
"""

import os
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import psutil

from splitfl.core.control import Control
from splitfl.core.errors import InputError
from splitfl.launch import control_socket
from splitfl.launch.child import MAX_RESTARTS, Child, Restarts
from splitfl.launch.control_socket import Event, Kind
from splitfl.launch.rank_agent import spans_nodes

_POLL_SECONDS = 0.1
# How long the other ranks get to end, after one has failed.
_PARTING_SECONDS = 10.0


def run(engine: str, count: int, arguments: Sequence[str], control: Control) -> int:
    """Runs `splitfl ARGUMENTS` on each rank, and returns the status that one process would have had."""
    if engine not in ("torch", "mindspore"):
        raise InputError(f"--ranks is for the engines torch and mindspore, not for {engine}")
    # Nodes would not restart in step with each other.
    restarts = Restarts(0 if spans_nodes() else MAX_RESTARTS)
    while True:
        launcher = _start([sys.executable, "-m", "splitfl.launch.rank_agent", engine, str(count), *arguments])
        try:
            status = _await_end(launcher, control, must_finish="--must-finish" in arguments)
        finally:
            launcher.kill()
        if status is not None:
            return status
        if control.stop.is_set() or not restarts.allow("The backbone has lost a rank"):
            return 1


def report_joined() -> None:
    """At a rank that has joined the others. From here on it stops when `run` is told to."""
    parent = control_socket.inherited()
    if parent and parent.kind is Kind.RANK:
        parent.watch()
        parent.report(Event.JOINED)


def exit_status(status: int) -> int:
    """What a process that ends in order should exit with. A rank hands its status on, and tells the launcher 0."""
    parent = control_socket.inherited()
    if parent and parent.kind is Kind.RANK:
        parent.report(Event.EXITING, status=status)
        return 0
    return status


def _start(command: list[str]) -> Child:
    # msrun starts whatever is called `python`.
    path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    # The launcher and the ranks inherit this mask, so a supervisor that signals every process reaches only this one.
    usual = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM, signal.SIGHUP))
    try:
        return Child(command, os.environ | {"PATH": path}, Kind.RANK)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, usual)


def _await_end(launcher: Child, control: Control, must_finish: bool) -> int | None:
    """Returns the ranks' status, or None if one has crashed."""

    def worst_status() -> int:
        return max((report.status for report in launcher.reports(Event.EXITING)), default=0)

    sound_at = time.monotonic()
    while launcher.status() is None and time.monotonic() - sound_at < _PARTING_SECONDS:
        launcher.family()  # The ranks can be found only while their launcher lives.
        if _has_lost_a_rank(launcher):  # msrun would take minutes to end.
            break
        if control.stop.is_set():
            if not launcher.reports(Event.JOINED):
                return 1 if must_finish else 0
            launcher.stop()
        time.sleep(_POLL_SECONDS)
        if not worst_status():
            sound_at = time.monotonic()
    if status := worst_status():
        return status
    return 0 if launcher.status() == 0 else None


def _has_lost_a_rank(launcher: Child) -> bool:
    """A rank that ends in order reports that first."""
    gone = {report.pid for report in launcher.reports(Event.JOINED) if not psutil.pid_exists(report.pid)}
    return bool(gone - {report.pid for report in launcher.reports(Event.EXITING)})
