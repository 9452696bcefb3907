"""Starts the senders beside a command that trains. Nothing in training ever waits for one."""

import importlib.util
import logging
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from splitfl.core.errors import InputError
from splitfl.job.names import SCHEDULER
from splitfl.job.schema import Config
from splitfl.job.topology import topology_of
from splitfl.reporting import metrics

log = logging.getLogger(__name__)


@contextmanager
def tracking(config: Config, run: Path, names: Collection[str] | None = None) -> Iterator[None]:
    """`names` are the processes that this command starts, if not all. It ends once the trackers have the rest."""
    folders = _owners_metrics(config, run, names)
    trackers = sorted(set(config.train.report_to)) if folders else []
    for name in trackers:
        _require(name)
    with ExitStack() as stack:
        ends = [stack.enter_context(_sender(name, owner, folders[owner])) for name in trackers for owner in folders]
        for end in ends:  # They finish side by side.
            stack.callback(end)
        yield


def _owners_metrics(config: Config, run: Path, names: Collection[str] | None) -> dict[str, Path]:
    """By owner: the folder of its metrics. Of many owners with rows of their own, each one's head keeps its view."""
    topology = topology_of(config)
    started = topology.nodes if names is None else names
    if topology.row_owners:
        return {owner: run / head for head, owner in topology.remote_heads.items() if head in started}
    return {"": run} if SCHEDULER in started else {}


def _require(name: str) -> None:
    spec = importlib.util.find_spec(name)
    if not (spec and spec.origin):  # A folder of that name, such as wandb leaves, has no origin.
        raise InputError(f"train.report_to: {name} needs its library; run: pip install 'splitfl[{name}]'")
    # The extra has MLflow's client alone, which cannot open the default store, a SQLite file.
    uses_sqlite = name == "mlflow" and (os.environ.get("MLFLOW_TRACKING_URI") or "sqlite:").startswith("sqlite:")
    if uses_sqlite and not importlib.util.find_spec("sqlalchemy"):
        raise InputError(
            "train.report_to: mlflow has no store; set MLFLOW_TRACKING_URI to a server's URL or, for a SQLite file on"
            " this machine, run: pip install mlflow"
        )


@contextmanager
def _sender(name: str, owner: str, folder: Path) -> Iterator[Callable[[], None]]:
    """Yields a function that tells it that the run has ended."""
    with ExitStack() as stack:
        inode = 0
        with suppress(OSError):  # For as long as the file is open, no other gets its number.
            inode = os.fstat(stack.enter_context((folder / metrics.FILE).open("rb")).fileno()).st_ino
        command = [sys.executable, "-m", f"{__package__}.sender", name, str(folder.absolute()), owner, str(inode)]
        # Out of the terminal's process group, so that it sends the last steps after a Ctrl-C.
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, process_group=0
        )

        def end() -> None:
            """A process that the user's code has forked keeps the pipe open, so to close it is not enough."""
            assert process.stdin
            with suppress(BrokenPipeError, ValueError), process.stdin:
                process.stdin.write(b"\n")

        relay = threading.Thread(target=_relay, args=(name, process), name=name, daemon=True)
        relay.start()
        try:
            yield end
        finally:
            end()
            relay.join()


def _relay(name: str, process: subprocess.Popen[bytes]) -> None:
    assert process.stdout
    with process.stdout:
        for line in process.stdout:
            log.warning("%s", line.decode(errors="replace").strip())
    if process.wait():
        log.warning("Cannot report to %s: its process has failed. Check that Python can import %s.", name, name)
