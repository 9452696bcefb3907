"""A stored run's parties, read-only: on threads of this process, but for backbones that stay at the provider."""

import secrets
import threading
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TypeVar

from splitfl.core.control import Control
from splitfl.core.errors import RunError
from splitfl.engines.ranks.world import World
from splitfl.federation import extensions
from splitfl.inference.prediction import Predictions
from splitfl.job.load import override
from splitfl.job.names import SCHEDULER
from splitfl.job.resolved import Mode, resolve
from splitfl.job.schema import Config
from splitfl.launch import consent, ranks
from splitfl.launch.ports import reserve_port
from splitfl.launch.threads import Main, Threads
from splitfl.runs.checkpoints.store import Store
from splitfl.runs.stored import StoredRun
from splitfl.runtime.party.checkpointer import Checkpointer
from splitfl.runtime.party.gate import Gate
from splitfl.runtime.party.loop import PartyLoop
from splitfl.runtime.party.worker import Worker
from splitfl.runtime.scheduler.quorum import Quorum
from splitfl.tasks.registry import load_task
from splitfl.transport.grpc_network import GrpcNetwork
from splitfl.transport.link import Network
from splitfl.transport.mailbox import Interrupted, Mailbox
from splitfl.transport.memory import MemoryNetwork
from splitfl.transport.provider_client import ProviderClient

T = TypeVar("T")


def read_only_party(
    config: Config,
    folder: Path,
    cache: Path | None,
    mailbox: Mailbox,
    control: Control,
    world: World | None = None,
    predictions: Predictions | None = None,
    gate: Gate | None = None,
) -> PartyLoop:
    """Without a run's folder as its `cache`, it reads no data. A head adds its scores to any `predictions`."""
    task = load_task(
        resolve(config, mailbox.name, Mode.PREDICT if predictions else Mode.EVALUATE), cache, Store(folder).data_terms()
    )
    own = predictions.of(task) if predictions and task.party.reads == "labels" else None
    state = Checkpointer(task, folder, read_only=True)
    worker = Worker(task, lambda: ranks.stage_for(task, world), state, mailbox, control, quality=own, gate=gate)
    return PartyLoop(worker, extensions.for_party(worker, cache))


def read_only_quorum(mailbox: Mailbox, config: Config, only: str | None = None) -> Quorum:
    """With `only`, that owner alone takes part."""
    return Quorum(mailbox, config, threading.Event(), extensions.for_scheduler(mailbox, config, only=only))


def with_parties(
    stored: StoredRun,
    config: Config,
    cache: Path | None,
    ask: Callable[[Quorum], T],
    predictions: Predictions | None = None,
    on_interruption: Callable[[str], None] | None = None,
    stop: threading.Event | None = None,
) -> T | None:
    """Calls `ask` once the parties hold the checkpoint. With `on_interruption`, it does so again after each.

    It returns None only if `stop` was set.
    """

    def schedule(mailbox: Mailbox, _: ExitStack) -> T:
        quorum = read_only_quorum(mailbox, config)
        while True:
            try:
                quorum.restore(stored.manifest.run_id, stored.commit, quorum.gather())
                result = ask(quorum)
                break
            except Interrupted as why:
                if not on_interruption:
                    raise RunError(str(why)) from None
                on_interruption(str(why))
        # A backbone that the provider has started by hand goes on serving.
        quorum.dismiss(stored.topology.parties if config.provider else stored.folders, stored.commit.step)
        return result

    def take_part(mailbox: Mailbox, _: ExitStack) -> object:
        return read_only_party(config, stored.folders[mailbox.name], cache, mailbox, Control(), None, predictions).run()

    mains: dict[str, Main] = {SCHEDULER: schedule, **dict.fromkeys(stored.folders, take_part)}
    control = Control()
    control.stop = stop or control.stop
    with ExitStack() as stack:
        results = Threads(config, control, _network(stored, config, stack, control.stop)).run(mains)
    return results[SCHEDULER] if results else None


def _network(stored: StoredRun, config: Config, stack: ExitStack, stop: threading.Event) -> Network:
    if not stored.remote:
        return MemoryNetwork()
    local = [SCHEDULER, *stored.folders]
    consent.CheckpointGate(config, local, "inference", stored.folders).begin(stored.commit.step)
    # On ports of their own, so that any number of sessions can run beside the training.
    wired = override(
        config, {f"parties.{name}.{key}": None for name in local for key in ("listen", "health", "metrics")}
    )
    wired = override(wired, {f"parties.{name}.address": reserve_port(stack) for name in local})
    if config.provider:
        wired = override(
            wired, {"provider.session": secrets.token_hex(8)} | {f"parties.{name}.tls": None for name in local}
        )
        ProviderClient.of(wired, stop).await_start(stored.topology.owners)
    return GrpcNetwork(wired)
