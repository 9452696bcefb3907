"""A process that splitfl starts, and how often it is started again: for `launch`, `--ranks` and the provider alike."""

import logging
import os
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import psutil

from splitfl.core.errors import InputError, PeerError, RunError, SplitflError
from splitfl.core.vault import Vault
from splitfl.launch.control_socket import VARIABLE, VAULTS, ChildConfig, Event, Kind, Report

SPLITFL = (sys.executable, "-m", "splitfl")
MAX_RESTARTS = 10

log = logging.getLogger(__name__)


@dataclass
class Restarts:
    limit: int
    used: int = 0

    def allow(self, crash: str) -> bool:
        """Counts one, if one is left. `crash` says what has happened."""
        if self.used >= self.limit:
            return False
        self.used += 1
        log.warning("%s. Starting it again (restart %d of %d).", crash, self.used, self.limit)
        return True


def sharing_cores() -> dict[str, str]:
    """The environment of one of several children. An idle thread spins only for the gap between two operators."""
    return {"OMP_WAIT_POLICY": "passive", "GOMP_SPINCOUNT": "4000", "OPENBLAS_NUM_THREADS": "1", **os.environ}


class Child:
    """It ends when this process does. See `control_socket.py`."""

    def __init__(
        self,
        command: Sequence[str],
        env: Mapping[str, str],
        kind: Kind = Kind.PLAIN,
        output: BinaryIO | None = None,
        cwd: Path | None = None,
    ) -> None:
        self._socket, theirs = socket.socketpair()
        env = {**env, VARIABLE: kind}
        with theirs:
            # Out of the terminal's process group: Ctrl-C goes to this process, which passes it on once.
            self._process = subprocess.Popen(
                command, stdin=theirs.fileno(), stdout=output, stderr=output, env=env, cwd=cwd, process_group=0
            )
        self._itself = psutil.Process(self._process.pid)
        self._family = {self._itself}
        self._unfinished = b""
        self._reports: list[Report] = []
        self._ran_at = time.monotonic()
        self._is_stopping = False

    def configure(self, config: ChildConfig) -> None:
        self._send(config.model_dump_json().encode() + b"\n")

    def mount(self, vaults: tuple[Vault, ...]) -> None:
        self._send(VAULTS.dump_json(vaults) + b"\n")

    def status(self) -> int | None:
        """None while it runs."""
        return self._process.poll()

    def reports(self, *events: Event) -> list[Report]:
        """Those that have come so far."""
        with suppress(BlockingIOError, ConnectionError):
            while data := self._socket.recv(1 << 16, socket.MSG_DONTWAIT):
                *lines, self._unfinished = (self._unfinished + data).split(b"\n")
                self._reports += map(Report.model_validate_json, lines)
        return [report for report in self._reports if report.event in events]

    def take(self, event: Event) -> list[Report]:
        """Those that have come since the last call."""
        found = self.reports(event)
        self._reports = [report for report in self._reports if report.event != event]
        return found

    def has_finished(self) -> bool:
        """It has seen the run end, and has exited."""
        return self.status() == 0 and bool(self.reports(Event.COMPLETED, Event.STOPPED))

    def error(self) -> SplitflError | None:
        """The one that it has reported, if any."""
        for report in self.reports(Event.FAILED):
            if report.relayed:
                return PeerError(report.message, report.status)
            return InputError(report.message) if report.status == InputError.status else RunError(report.message)
        return None

    def fate(self, liveness: float) -> str | None:
        """What has gone wrong with the process, if anything."""
        status = self.status()
        if status:
            return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        with suppress(psutil.NoSuchProcess):  # It has just ended, which the next call tells.
            if status is None and self._itself.status() != psutil.STATUS_STOPPED:
                self._ran_at = time.monotonic()
        if time.monotonic() - self._ran_at > liveness and not self.has_finished():
            return "is frozen" if status is None else "ended before the run did"
        return None

    def family(self) -> set[psutil.Process]:
        """The process and its descendants, with those that were seen earlier and have since lost their parent."""
        with suppress(psutil.Error):
            self._family.update(self._itself.children(recursive=True))
        self._family = {process for process in self._family if process.is_running()}
        return self._family

    def stop(self) -> None:
        """Asks it to save and end. Of several ranks, one gets the request and tells the others."""
        if not self._is_stopping:
            self._is_stopping = True
            self._send(b"\n")

    def wait(self, seconds: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)

    def kill(self) -> None:
        for process in self.family():
            with suppress(psutil.Error):
                process.kill()
        self._process.kill()
        self._process.wait()
        self._socket.close()

    def _send(self, data: bytes) -> None:
        with suppress(ConnectionError):  # It has died, which its status tells.
            self._socket.sendall(data)
