"""A child's end of the socket to the process that started it. The parent's end is in `child.py`.

A config or a job's key comes down it, so that no secret shows in a command line, and so does a request to stop. Reports
go back, so that the user reads an error once. And the child ends with the socket, so that none outlives its parent.

The socket is the child's standard input, because torchrun and msrun hand no other descriptor on to their ranks.
"""

import functools
import os
import select
import socket
import sys
import threading
from contextlib import suppress
from enum import StrEnum, auto
from pathlib import Path
from typing import Any

from pydantic import BaseModel, TypeAdapter

from splitfl.core import vault
from splitfl.core.errors import PeerError, SplitflError
from splitfl.job.schema import Config

# In a child's environment: its `Kind`.
VARIABLE = "SPLITFL_CHILD"
VAULTS = TypeAdapter(tuple[vault.Vault, ...])


class Kind(StrEnum):
    # Its command line says all, and it prints its own errors.
    PLAIN = auto()
    # It is sent a `ChildConfig`, and reports how it ends.
    CONFIGURED = auto()
    # As a plain one, but it is sent the vaults that its folders are in.
    SEALED = auto()
    # It shares the socket with the other ranks of its launcher.
    RANK = auto()


class ChildConfig(BaseModel):
    config: Config
    # The same, with the addresses that the parent chose.
    wired_config: Config
    # All the processes that the parent starts.
    neighbours: tuple[str, ...]
    # The parent's `--link` stands between the sites.
    emulates_link: bool = False
    # The parent wants the scheduler to report the run's progress.
    is_watched: bool = False
    # Where the parent imports from. A job may name a function in one of those folders.
    import_paths: tuple[str, ...] = ()


class Event(StrEnum):
    # It has seen the run end, at its last step or earlier.
    COMPLETED = auto()
    STOPPED = auto()
    FAILED = auto()
    # A rank has joined the others, or is about to exit in order.
    JOINED = auto()
    EXITING = auto()
    # The scheduler has recorded a step or an evaluation.
    PROGRESS = auto()


class Report(BaseModel):
    event: Event
    pid: int
    status: int = 0
    message: str = ""
    # The error is a peer's.
    relayed: bool = False


class ControlSocket:
    def __init__(self, kind: Kind) -> None:
        self.kind = kind
        # Set when the parent asks for a stop.
        self.stop = threading.Event()
        self.config: ChildConfig | None = None
        self._socket = socket.socket(fileno=os.dup(0))
        self._reader = self._socket.makefile("rb")
        with Path(os.devnull).open("rb") as null:  # A user's code must not read from the socket.
            os.dup2(null.fileno(), 0)
        if kind is Kind.CONFIGURED:
            self.config = ChildConfig.model_validate_json(self._read_line())
            sys.path += [path for path in self.config.import_paths if path not in sys.path]
        elif kind is Kind.SEALED:
            for one in VAULTS.validate_json(self._read_line()):
                vault.mount(one)
        # msrun starts one more process, which is no rank, and must not take a request that is meant for them.
        if kind is Kind.RANK:
            threading.Thread(target=self._end_with_parent, name="parent", daemon=True).start()
        else:
            self.watch()

    def watch(self) -> None:
        threading.Thread(target=self._watch, name="control socket", daemon=True).start()

    def report(self, event: Event, **fields: Any) -> None:
        line = Report(event=event, pid=os.getpid(), **fields).model_dump_json()
        with suppress(ConnectionError):
            self._socket.sendall(line.encode() + b"\n")

    def report_error(self, error: SplitflError) -> None:
        # A file's name may hold bytes that are not UTF-8.
        message = str(error).encode(errors="backslashreplace").decode()
        self.report(Event.FAILED, status=error.status, message=message, relayed=isinstance(error, PeerError))

    def _read_line(self) -> bytes:
        line = self._reader.readline()
        if not line.endswith(b"\n"):  # The parent has died.
            os._exit(1)
        return line

    def _end_with_parent(self) -> None:
        await_hang_up(self._socket.fileno())
        os._exit(1)

    def _watch(self) -> None:
        try:
            while self._reader.read(1):
                self.stop.set()
        finally:
            os._exit(1)


def await_hang_up(descriptor: int) -> None:
    """Returns when the parent's end is closed. It reads nothing, and so takes no request that is meant for another."""
    poller = select.poll()
    poller.register(descriptor, select.POLLHUP)
    poller.poll()


@functools.cache
def inherited() -> ControlSocket | None:
    """None in a process that splitfl has not started."""
    kind = os.environ.pop(VARIABLE, None)
    return ControlSocket(Kind(kind)) if kind else None
