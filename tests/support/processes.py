"""splitfl's commands, as real processes that are ended by id."""

import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

ROLES = ("scheduler", "embedding", "backbone", "head")
PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}"


class Process:
    def __init__(self, arguments, folder, log, env=None, prefix=(), module="splitfl", command=None):
        self._log = log
        with log.open("w") as output:
            self.popen = psutil.Popen(
                [*prefix, *(command or [sys.executable, "-m", module]), *map(str, arguments)],
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                env=os.environ | {"PATH": PATH} | (env or {}),
            )

    @property
    def output(self):
        return self._log.read_text()

    def wait(self, status=0, timeout=240):
        assert self.popen.wait(timeout) == status, self.output
        assert "Traceback" not in self.output, self.output
        return self.output

    def end(self):
        with suppress(psutil.NoSuchProcess):
            for process in [*self.popen.children(recursive=True), self.popen]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            self.popen.wait()


class Shell:
    """Starts commands in an empty working directory."""

    def __init__(self, folder):
        self.cwd = folder / "cwd"
        self.cwd.mkdir()
        self._logs = folder
        self._started = []

    def start(self, *arguments, cwd=None, **options):
        self._started.append(Process(arguments, cwd or self.cwd, self._logs / f"{len(self._started)}.log", **options))
        return self._started[-1]

    def start_role(self, role, *arguments, **options):
        return self.start(*(["scheduler"] if role == "scheduler" else ["party", "--role", role]), *arguments, **options)

    def run(self, *arguments, status=0, **options):
        return self.start(*arguments, **options).wait(status)

    def close(self):
        for process in self._started:
            process.end()


class Ports(ExitStack):
    """Free loopback ports. Linux gives a port that is bound like this to no other test, yet lets a server listen."""

    def take(self):
        holder = self.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{holder.getsockname()[1]}"

    def addresses(self):
        return {f"parties.{role}.address": self.take() for role in ROLES}


def child(launcher, role):
    with suppress(psutil.NoSuchProcess):
        return next((process for process in launcher.popen.children() if role in process.cmdline()), None)


def has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "the awaited condition never came"
        time.sleep(0.02)
    return result


def advance(run):
    """Waits for a checkpoint that is newer than any so far, and then for a step past it."""
    start = max(run.committed, default=0)
    until(lambda: max(run.committed, default=0) > start + 5)
    until(lambda: len(run.losses) > run.committed[-1])
