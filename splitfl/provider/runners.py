"""Where a job's backbones run: what every runner offers, and the one for this machine."""

from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple, Protocol

import psutil

from splitfl.core.errors import RunError
from splitfl.core.vault import Vault
from splitfl.launch.child import SPLITFL, Child, sharing_cores
from splitfl.launch.control_socket import Kind
from splitfl.launch.ports import reserve_port

# Where libraries keep their caches and their temporary files.
_SCRATCH_VARIABLES = ("HOME", "TMPDIR", "XDG_CACHE_HOME", "HF_HOME")


class RunnerError(RunError):
    """The runner cannot do as asked just now, which is no fault of the job."""


def memory_limit(planned: int) -> int:
    """A job is ended past this."""
    return 2 * planned + (512 << 20)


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
    # Of the machine, and not of its GPUs.
    memory: int
    gpus: list[str]
    log: Path
    # For each backbone. They are empty unless the service is attested.
    vaults: list[tuple[Vault, ...]]


class Running(Protocol):
    def host(self) -> str | None:
        """Where its ports are, once that is known."""

    def status(self) -> int | None:
        """None while it runs. 0 once all have ended well, or else the status of one that has not."""

    def obstacle(self) -> str | None:
        """Why its processes have not started, for the tenant, as of the last `status`."""

    def exceeds(self, memory: int) -> bool:
        """Whether it holds more than that much alone, or has been ended for passing the runner's own limit."""

    def stop(self) -> None:
        """Asks it to save and end."""

    def kill(self) -> None:
        """Returns once nothing of it is left."""


class Runner(Protocol):
    """Once one is made, nothing that an earlier life of the service has started is left running."""

    def addresses(self, count: int, stack: ExitStack) -> list[str]:
        """On which that many backbones listen, and reach one another."""

    def start(self, task: Task) -> Running: ...


class LocalRunner:
    def __init__(self, ranks: int | None) -> None:
        """With `ranks`, each backbone runs under torchrun."""
        self._ranks = ranks

    def addresses(self, count: int, stack: ExitStack) -> list[str]:
        return [reserve_port(stack) for _ in range(count)]

    def start(self, task: Task) -> "_Children":
        children = []
        devices_each = self._ranks or 1
        with task.log.open("ab") as output, ExitStack() as on_failure:
            for number, arguments in enumerate(task.commands):
                command = [*SPLITFL, *arguments]
                env = sharing_cores()
                if task.gpus:
                    first = number * devices_each
                    env["CUDA_VISIBLE_DEVICES"] = ",".join(task.gpus[first : first + devices_each])
                if self._ranks:
                    command.append(f"--ranks={self._ranks}")
                    env["TMPDIR"] = str(task.folder)  # A kill leaves torchrun's files behind.
                if vaults := task.vaults[number]:
                    env |= dict.fromkeys(_SCRATCH_VARIABLES, str(task.folder))
                    env |= {"HF_HUB_OFFLINE": "1", "PYTHONSAFEPATH": "1"}
                    children.append(Child(command, env, Kind.SEALED, output, cwd=task.folder))
                    children[-1].mount(vaults)
                else:
                    children.append(Child(command, env, output=output))
                on_failure.callback(children[-1].kill)
            on_failure.pop_all()
        return _Children(children)


class _Children:
    def __init__(self, children: list[Child]) -> None:
        self._children = children

    def host(self) -> str:
        return "127.0.0.1"

    def status(self) -> int | None:
        statuses = [child.status() for child in self._children]
        if failures := [status for status in statuses if status]:
            return failures[0]
        return None if None in statuses else 0

    def obstacle(self) -> None:
        return None

    def exceeds(self, memory: int) -> bool:
        total = 0
        for child in self._children:
            for process in child.family():
                with suppress(psutil.Error):
                    used = process.memory_info()
                    total += used.rss - getattr(used, "shared", 0)
        return total > memory

    def stop(self) -> None:
        self._children[0].stop()

    def kill(self) -> None:
        for child in self._children:
            child.kill()
