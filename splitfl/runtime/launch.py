"""Runs the scheduler and the three parties as processes on this machine."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from splitfl.config.load import Settings, override
from splitfl.config.schema import Config
from splitfl.errors import PeerError, RunError, SplitflError
from splitfl.roles import PARTIES, ROLES, SCHEDULER, Role, callers_of
from splitfl.runtime import child
from splitfl.runtime.control import Control

_POLL_SECONDS = 0.05


class Child:
    def __init__(self, role: Role, config: Config, addresses: Settings, run: Path) -> None:
        config = override(config, {f"parties.{other}.seed": None for other in PARTIES if other != role})
        self.socket, theirs = socket.socketpair()
        command = ["scheduler"] if role == SCHEDULER else ["party", "--role", role]
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "splitfl", *command, f"--out={run}", f"--tether={theirs.fileno()}"],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                # Idle threads that spin would take the cores from the party whose turn it is.
                env={"OMP_WAIT_POLICY": "passive", **os.environ},
                # Out of the terminal's process group: Ctrl-C goes to the launcher, which passes it on once.
                preexec_fn=os.setpgrp,
            )
        with suppress(ConnectionError):
            child.brief(self.socket, config, override(config, addresses))

    def end(self) -> None:
        self.process.kill()
        self.process.wait()
        self.socket.close()


def launch(config: Config, run: Path, control: Control) -> None:
    children: dict[Role, Child] = {}
    with ExitStack() as stack:
        addresses = {
            f"parties.{role}.address": _reserve_port(stack)
            for role in ROLES
            if callers_of(role) and not config.site(role).address
        }
        for role in ROLES:
            children[role] = Child(role, config, addresses, run)
            stack.callback(children[role].end)
        stopping = False
        while children[SCHEDULER].process.poll() != 0:
            if control.stop.is_set() and not stopping:
                stopping = True
                children[SCHEDULER].process.send_signal(signal.SIGTERM)
            _check(children)
            time.sleep(_POLL_SECONDS)


def _check(children: dict[Role, Child]) -> None:
    died = [role for role, one in children.items() if one.process.poll()]
    errors: list[SplitflError] = [error for one in children.values() if (error := child.read_report(one.socket))]
    if errors:
        # The scheduler restores the terminal as it ends.
        with suppress(subprocess.TimeoutExpired):
            children[SCHEDULER].process.wait(0.5)
        errors = [error for one in children.values() if (error := child.read_report(one.socket))]
        raise min(errors, key=lambda error: isinstance(error, PeerError))
    if died:
        raise RunError(f"the {died[0]} died; start the same command again to continue from the last checkpoint")


def _reserve_port(stack: ExitStack) -> str:
    holder = stack.enter_context(socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    address = f"127.0.0.1:{holder.getsockname()[1]}"
    # Linux lets a child listen on a port that is held like this, and gives it to nobody else meanwhile.
    if sys.platform != "linux":
        holder.close()
    return address
