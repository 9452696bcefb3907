"""Trains in this process: one party or the scheduler over gRPC, or the whole job over links in memory."""

import functools
from collections.abc import Collection, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, NamedTuple

from splitfl.core.control import Control
from splitfl.core.errors import InputError
from splitfl.engines.ranks.world import World
from splitfl.engines.stage import Stage
from splitfl.federation import extensions
from splitfl.job import defaults, saved
from splitfl.job.fingerprint import adopted
from splitfl.job.load import override
from splitfl.job.names import PROVIDER, SCHEDULER
from splitfl.job.resolved import resolve
from splitfl.job.schema import Config
from splitfl.job.topology import topology_of
from splitfl.launch import consent, cores, gate, out_of_memory, preflight, ranks, submission, watching
from splitfl.launch.ports import private_addresses
from splitfl.launch.threads import Main, OnFailure, Threads
from splitfl.reporting import links
from splitfl.reporting.records import Summary
from splitfl.reporting.reporter import Reporter
from splitfl.runs import kept
from splitfl.runs.checkpoints.store import Store
from splitfl.runs.guard import guard_run
from splitfl.runtime.party.checkpointer import Checkpointer
from splitfl.runtime.party.loop import PartyLoop
from splitfl.runtime.party.mirroring import open_mirror
from splitfl.runtime.party.worker import Worker
from splitfl.runtime.scheduler import loop as scheduler_loop
from splitfl.runtime.scheduler.commits import CommitLog
from splitfl.runtime.scheduler.extension import SchedulerExtension
from splitfl.runtime.scheduler.manager import Manager
from splitfl.tasks.registry import load_task
from splitfl.transport import attested, job_key
from splitfl.transport.grpc_network import GrpcNetwork
from splitfl.transport.link import Network
from splitfl.transport.mailbox import Finished, Mailbox
from splitfl.transport.memory import MemoryNetwork
from splitfl.transport.wire import splitfl_pb2 as pb


class Options(NamedTuple):
    """How a command wants its processes run. None of it is part of the job."""

    show: bool = False
    trace: bool = False
    # The processes that were started on this machine together with this one, and share its cores.
    neighbours: tuple[str, ...] = ()
    # `launch --link` stands between the sites.
    emulates_link: bool = False
    # All the others are threads of this process.
    simulated: bool = False
    # The job with the addresses that are in use.
    wired: Config | None = None
    # A backbone's other ranks.
    world: World | None = None
    # Called after the job's own. Python's callbacks and the tests use them to act at an exact point of a run.
    extensions: Sequence[SchedulerExtension] = ()


def main_of(name: str, config: Config, run: Path, control: Control, options: Options | None = None) -> Main:
    chosen = options or Options()

    def schedule(mailbox: Mailbox, cleanup: ExitStack) -> Summary:
        commits = CommitLog(run, config)
        cleanup.callback(commits.close)
        is_all_here = not config.provider if chosen.simulated else chosen.neighbours == topology_of(config).nodes
        with closing(Reporter(run, chosen.show, chosen.trace, is_all_here and not chosen.emulates_link)) as reporter:
            earlier = kept.settings(config, run, [SCHEDULER]) if config.origins.pending else {}
            picked = [*extensions.for_scheduler(mailbox, config, commits), *chosen.extensions]
            return scheduler_loop.run(Manager(config, commits, mailbox, control, reporter, picked, earlier))

    def take_part(mailbox: Mailbox, cleanup: ExitStack) -> Finished:
        folder = run / name
        if mirror := open_mirror(config, folder):
            cleanup.callback(mirror.close)
        task = load_task(resolve(config, name), run, Store(folder).data_state())
        if set(config.origins.pending) & set(defaults.SHAPE):
            try:
                task = load_task(resolve(_as_invited(config, mailbox), name), run)
            except Finished as finished:
                mailbox.send(SCHEDULER, bye=pb.Empty())
                return finished
        protection = {} if task.party.site == PROVIDER else links.of(chosen.wired, config, name)

        def build_stage() -> Stage:
            task.spec = cores.take_share(task, chosen.neighbours)
            return ranks.stage_for(task, chosen.world)

        state = Checkpointer(task, folder, read_only=False, mirror=mirror, protection=protection)
        # Where several owners' copies share one output, the first speaks for all.
        first = task.topology.copies_of(task.party.module)[0]
        advises = name == first or not (chosen.simulated or first in chosen.neighbours)
        own_gate, turn = gate.of(config, name, run, mailbox.poll), cores.turn_of(task, chosen.neighbours, run)
        started = task.topology.nodes if chosen.simulated else chosen.neighbours or [name]
        permit = functools.partial(consent.require_measured, chosen.wired or config, started)
        worker = Worker(task, build_stage, state, mailbox, control, advises, gate=own_gate, turn=turn)
        with out_of_memory.as_error(name, task.config, chosen.world.group.size if chosen.world else 1):
            return PartyLoop(worker, extensions.for_party(worker, run, permit)).run()

    return schedule if name == SCHEDULER else take_part


def _as_invited(config: Config, mailbox: Mailbox) -> Config:
    """A backbone sees no data, so it waits to hear how the job was fitted to it.

    A scheduler that sees none either says nothing, and the values that follow from the model alone stand.
    """
    mailbox.await_links(invited=True)
    config = adopted(config, mailbox.invited_shape, defaults.SHAPE)
    return override(config, {"origins.pending": [key for key in config.origins.pending if key not in defaults.SHAPE]})


def prepare(
    config: Config, run: Path, names: Collection[str], control: Control, show: bool, in_memory: bool = False
) -> bool:
    """All that comes before the first link of the processes `names`. Returns False if it was stopped."""
    if not in_memory:
        attested.require_service(config, run)
    elif job_key.is_in(run):
        raise InputError(f"{run} is a run at an attested provider; add --provider HOST:PORT, or choose another --out")
    consent.require(submission.with_kit(config), names)
    consent.forewarn(config, names)
    guard_run(config, run, names)

    def train(local: Config, folder: Path) -> bool:
        summary = simulate(local, folder, control, Options(show))
        return bool(summary and not summary.early)

    return preflight.prepare(config, run, names, train)


def run_node(
    name: str, config: Config, wired: Config, run: Path, control: Control, options: Options, on_failure: OnFailure
) -> Any:
    """`wired` is `config` with the addresses that are in use, which `launch` chooses anew at each start."""
    # Under `launch`, which names the neighbours, the launcher has seen to it.
    if not (options.neighbours or prepare(config, run, [name], control, options.show)):
        return None
    options = options._replace(wired=wired, extensions=[*options.extensions, *watching.for_parent()])
    main = _advertised(main_of(name, config, run, control, options), wired, run / name)
    results = Threads(config, control, GrpcNetwork(wired, run=run), on_failure).run({name: main}, run)
    return results and results[name]


def simulate(
    config: Config,
    run: Path,
    control: Control | None = None,
    options: Options | None = None,
    network: Network | None = None,
) -> Summary | None:
    """The backbones of a job with a `provider` run there, and all links are then gRPC's."""
    control, options = control or Control(), (options or Options())._replace(simulated=True)
    topology = topology_of(config)
    names = [name for name in topology.nodes if not (config.provider and topology.site_of(name) == PROVIDER)]
    if not prepare(config, run, names, control, options.show, in_memory=not config.provider):
        return None
    with control.deferring_interrupt(), ExitStack() as stack:
        if config.provider:
            config = submission.submit(config, run, names, control.stop)
            if control.stop.is_set():
                return None
            wired = override(config, private_addresses(config, names, stack))
            options, network = options._replace(wired=wired), GrpcNetwork(wired, run=run)
        mains = {SCHEDULER: _advertised(main_of(SCHEDULER, config, run, control, options), None, run / SCHEDULER)}
        mains |= {name: main_of(name, config, run, Control(), options) for name in topology.parties if name in names}
        results = Threads(config, control, network or MemoryNetwork()).run(mains, run)
        return results[SCHEDULER] if results else None


def _advertised(main: Main, wired: Config | None, folder: Path) -> Main:
    def work(mailbox: Mailbox, cleanup: ExitStack) -> Any:
        cleanup.enter_context(saved.advertising(wired, folder / saved.LIVE_FILE))
        return main(mailbox, cleanup)

    return work
