"""One of the processes that `launch` starts, and the socket between the two.

The launcher sends the config down it, so that no seed shows in a command line. The child sends back how it ended, so
that the user reads an error once. And the child ends when the socket does, so that none outlives the launcher.
"""

import json
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil
from pydantic import BaseModel

from splitfl.core.errors import InputError, PeerError, RunError, SplitflError
from splitfl.job.names import SCHEDULER, role_of
from splitfl.job.schema import Config

_COMPLETED = "completed"


class Brief(BaseModel):
    config: Config
    # The same, with the addresses that the launcher chose.
    wired_config: Config
    # All the processes that the launcher starts.
    neighbours: tuple[str, ...]


class Tether:
    """The child's end."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self.brief = Brief.model_validate_json(self._socket.makefile("rb").readline())
        threading.Thread(target=self._end_with_launcher, daemon=True).start()

    def report(self, error: SplitflError) -> None:
        self._send(str(error), error.status, isinstance(error, PeerError))

    def report_finished(self, completed: bool) -> None:
        self._send(_COMPLETED if completed else "", 0, False)

    def _send(self, message: str, status: int, relayed: bool) -> None:
        self._socket.sendall(json.dumps([message, status, relayed]).encode() + b"\n")

    def _end_with_launcher(self) -> None:
        try:
            self._socket.recv(1)
        finally:
            os._exit(1)


class Child:
    """The launcher's end."""

    def __init__(self, name: str, brief: Brief, run: Path, trace: bool) -> None:
        self._ran_at = time.monotonic()
        self._socket, theirs = socket.socketpair()
        party = ["party", "--role", str(role_of(name)), "--name", name]
        command = ["scheduler", *["--trace"] * trace] if name == SCHEDULER else party
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "splitfl", *command, f"--out={run}", f"--tether={theirs.fileno()}"],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                # Idle threads that spin would take the cores from the party whose turn it is.
                env={"OMP_WAIT_POLICY": "passive", "OPENBLAS_NUM_THREADS": "1", **os.environ},
                # Out of the terminal's process group: Ctrl-C goes to the launcher, which passes it on once.
                process_group=0,
            )
        with suppress(ConnectionError):
            self._socket.sendall(brief.model_dump_json().encode() + b"\n")

    @property
    def finished(self) -> bool:
        """It has seen the run end, and has exited."""
        return self.process.poll() == 0 and (self.completed or self._report() == ("", 0, False))

    @property
    def completed(self) -> bool:
        """It has seen the run reach its last step."""
        return self._report() == (_COMPLETED, 0, False)

    @property
    def error(self) -> SplitflError | None:
        """The one that it has reported, if any."""
        message, status, relayed = self._report() or ("", 0, False)
        if not status:
            return None
        return PeerError(message, status) if relayed else (InputError if status == 2 else RunError)(message)

    def fate(self, liveness: float) -> str | None:
        """What has gone wrong with the process, if anything."""
        status = self.process.poll()
        if status:
            return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        with suppress(psutil.NoSuchProcess):  # It has just ended, which the next poll() tells.
            if status is None and psutil.Process(self.process.pid).status() != psutil.STATUS_STOPPED:
                self._ran_at = time.monotonic()
        if time.monotonic() - self._ran_at > liveness and not self.finished:
            return "is frozen" if status is None else "ended before the run did"
        return None

    def end(self) -> None:
        self.process.kill()
        self.process.wait()
        self._socket.close()

    def _report(self) -> tuple[str, int, bool] | None:
        """Does not block."""
        try:
            line, complete, _ = self._socket.recv(1 << 20, socket.MSG_DONTWAIT | socket.MSG_PEEK).partition(b"\n")
        except (BlockingIOError, ConnectionError):
            return None
        return tuple(json.loads(line)) if complete else None
