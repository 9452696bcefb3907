"""Where a job's backbones run: what every runner offers, and the one for this machine."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple, Protocol

import psutil

from splitfl.core import files
from splitfl.launch.ports import reserve_port

LOG = "output.log"
_PIDS = "pids.json"


class Task(NamedTuple):
    """One start of a job's backbones."""

    # Unique among all that run.
    label: str
    # The only folders that it needs: the job's, with the one for this start inside, and that of the shared weights.
    job_folder: Path
    folder: Path
    shared_folder: Path
    # For each backbone, the arguments of `splitfl`.
    commands: list[list[str]]
    memory: int
    gpus: list[str]


class Running(Protocol):
    def host(self) -> str | None:
        """Where its ports are, once that is known."""

    def status(self) -> int | None:
        """None while it runs. 0 once all have ended well, or else the status of one that has not."""

    def memory(self) -> int:
        """What it holds alone, or 0 where something else enforces the limit."""

    def stop(self) -> None:
        """Asks it to save and end."""

    def kill(self) -> None:
        """Returns once nothing of it is left."""


class Runner(Protocol):
    def addresses(self, count: int, stack: ExitStack) -> list[str]:
        """On which that many backbones listen, and reach one another."""

    def start(self, task: Task) -> Running: ...

    def clear(self) -> None:
        """Ends what an earlier life of the service has left running."""


class LocalRunner:
    def __init__(self, out: Path, ranks: int | None) -> None:
        """With `ranks`, each backbone runs under torchrun."""
        self._out, self._ranks = out, ranks

    def addresses(self, count: int, stack: ExitStack) -> list[str]:
        return [reserve_port(stack) for _ in range(count)]

    def start(self, task: Task) -> "_Processes":
        ranks = [f"--ranks={self._ranks}"] * bool(self._ranks)
        started, each = [], self._ranks or 1
        with (task.job_folder / LOG).open("ab") as output:
            for number, command in enumerate(task.commands):
                # Idle threads that spin would take the cores from the other jobs.
                env = {"OMP_WAIT_POLICY": "passive", "OPENBLAS_NUM_THREADS": "1", **os.environ}
                env |= {"CUDA_VISIBLE_DEVICES": ",".join(task.gpus[number * each :][:each])} if task.gpus else {}
                env |= {"TMPDIR": str(task.folder)} if ranks else {}  # A kill leaves their files behind.
                arguments = [sys.executable, "-m", "splitfl", *command, *ranks]
                started.append(
                    psutil.Popen(
                        arguments,
                        stdin=subprocess.DEVNULL,
                        stdout=output,
                        stderr=output,
                        env=env,
                        start_new_session=True,
                    )
                )
        try:
            files.replace_text(task.folder / _PIDS, json.dumps([[one.pid, one.create_time()] for one in started]))
        except OSError:  # Nobody would know of them, and they would keep the job's folders locked.
            _Processes(started).kill()
            raise
        return _Processes(started)

    def clear(self) -> None:
        for path in self._out.glob(f"jobs/*/*/*/{_PIDS}"):
            for pid, created in json.loads(path.read_bytes()):
                with suppress(psutil.Error):
                    if abs((process := psutil.Process(pid)).create_time() - created) < 1:
                        _kill(process)


class _Processes:
    def __init__(self, processes: list[psutil.Popen]) -> None:
        self._processes = processes
        # torchrun's ranks would outlive it.
        self._seen: set[psutil.Process] = set()

    def host(self) -> str:
        return "127.0.0.1"

    def status(self) -> int | None:
        statuses = [process.poll() for process in self._processes]
        return next(filter(None, statuses), None if None in statuses else 0)

    def memory(self) -> int:
        total = 0
        with suppress(psutil.Error):
            for process in (one for parent in self._processes for one in (parent, *parent.children(recursive=True))):
                self._seen.add(process)
                total += (used := process.memory_info()).rss - getattr(used, "shared", 0)
        return total

    def stop(self) -> None:
        with suppress(psutil.Error):
            self._processes[0].terminate()

    def kill(self) -> None:
        for process in self._processes:
            if process.poll() is None:
                _kill(process)
            process.wait()
        for child in self._seen:
            _kill(child)


def _kill(parent: psutil.Process) -> None:
    with suppress(psutil.Error):
        for process in (*parent.children(recursive=True), parent):
            with suppress(psutil.Error):
                process.kill()
