"""The commands that train."""

import functools
import logging
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from splitfl.cli.failure import failure
from splitfl.cli.options import Files, Kit, Out, Pairs, PartyName, Ranks, Trust, WhichParty, run_folder
from splitfl.cli.signals import stoppable
from splitfl.core import prometheus
from splitfl.core.control import SITE_LOGGER
from splitfl.core.errors import InputError, RunError
from splitfl.job.load import read_layers, trusting
from splitfl.job.names import SCHEDULER
from splitfl.job.topology import topology_of
from splitfl.launch import control_socket, ranks, supervisor, training, tuning
from splitfl.launch import verify as verifier
from splitfl.launch.child import MAX_RESTARTS
from splitfl.launch.control_socket import ChildConfig, ControlSocket, Event
from splitfl.planning import starter
from splitfl.planning.settling import draft, settle
from splitfl.reporting.console import describe_summary, say
from splitfl.reporting.records import Summary
from splitfl.reporting.trackers.tracking import tracking
from splitfl.transport.mailbox import Finished
from splitfl.transport.slow_link import LinkSpec

app = typer.Typer()

_UNFINISHED = "the run is not finished, and --must-finish was given"

Trace = Annotated[bool, typer.Option("--trace", help="Write RUN/trace.json: what each party did, and when.")]
MustFinish = Annotated[
    bool,
    typer.Option(
        "--must-finish", help="Exit 1 when stopped before the last step, so that a supervisor starts it again."
    ),
]


@app.command()
def simulate(
    files: Files = None, pairs: Pairs = None, out: Out = None, trace: Trace = False, trust: Trust = None
) -> None:
    """Run the whole job in one process."""
    run = run_folder(out, files)
    config = settle(read_layers(files, trusting(pairs, trust)), run)
    # With a provider, the scheduler's links are gRPC's, which serve its metrics.
    metrics = None if config.provider else config.parties.scheduler.metrics
    with prometheus.serving(metrics, "parties.scheduler.metrics"), tracking(config, run):
        _conclude(training.simulate(config, run, stoppable(), training.Options(show=True, trace=trace)))


@app.command()
def launch(
    files: Files = None,
    pairs: Pairs = None,
    out: Out = None,
    max_restarts: Annotated[
        int, typer.Option(min=0, metavar="N", help="How often to start a process again that has died or frozen.")
    ] = MAX_RESTARTS,
    link: Annotated[
        str | None, typer.Option(metavar="20mbit,40ms", help="Put the provider behind this rate and round trip.")
    ] = None,
    trace: Trace = False,
    sites: Annotated[
        list[str] | None,
        typer.Option(
            "--site",
            metavar="NAME",
            help="Run one organisation's processes: owner, provider, coordinator or an owner's name. Repeatable.",
        ),
    ] = None,
    must_finish: MustFinish = False,
    provider: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Submit the job to this splitfl provider, and run the rest.")
    ] = None,
    kit: Kit = None,
    job: Annotated[str | None, typer.Option(metavar="NAME", help="The job's name at the provider.")] = None,
    tune: Annotated[bool, typer.Option("--tune", help="Pick micro-batches and threads by a short trial.")] = False,
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="With --data: fine-tune this model, as splitfl init would.")
    ] = None,
    data: Annotated[
        list[str] | None, typer.Option(metavar="FILE", help="A file, a folder or a glob to train on. Repeatable.")
    ] = None,
    held_out: Annotated[
        list[str] | None, typer.Option("--eval", metavar="FILE", help="By default, a share of --data is held out.")
    ] = None,
    trust: Trust = None,
) -> None:
    """Run the job's processes on this machine, over gRPC, and restart any that dies."""
    spec = None if link is None else LinkSpec.parse(link)
    layers = read_layers(files, trusting(pairs, trust))
    run = run_folder(out, files)
    if model and data:
        layers = starter.with_lora(*layers, starter.sources(model, data, held_out))
        if not (out or files):
            run = starter.RUN
    elif model or data or held_out:
        raise InputError("--model and --data go together; in a job, they are model.pretrained and data.train")
    service = {"provider.address": provider, "provider.kit": kit, "provider.job": job}
    layers.append({key: str(value) for key, value in service.items() if value})
    if model:
        layers = starter.with_precisions(layers, run)
    if tune and sites:
        raise InputError("--tune runs the whole job on this machine, so it cannot go with --site")
    config = settle(layers, run, supervisor.names_at(draft(layers), sites or ()), emulates_link=bool(link))
    control = stoppable()
    trial = functools.partial(supervisor.launch, control=control, link=spec)
    with tracking(config, run, supervisor.names_at(config, sites or ())):
        chosen = tuning.tuned(config, run, trial) if tune else config
        completed = chosen and supervisor.launch(chosen, run, control, max_restarts, spec, trace, sites or ())
    if must_finish and not completed:
        raise RunError(_UNFINISHED)


@app.command()
def scheduler(
    files: Files = None,
    pairs: Pairs = None,
    out: Out = None,
    must_finish: MustFinish = False,
    trace: Trace = False,
    trust: Trust = None,
) -> None:
    """Run the scheduler of a deployment."""
    _run_node(SCHEDULER, None, files, trusting(pairs, trust), out, must_finish, trace)


@app.command()
def party(
    role: WhichParty,
    name: PartyName = None,
    files: Files = None,
    pairs: Pairs = None,
    out: Out = None,
    must_finish: MustFinish = False,
    count: Ranks = None,
    trust: Trust = None,
) -> None:
    """Run one party of a deployment."""
    _run_node(role.value, name, files, trusting(pairs, trust), out, must_finish, rank_count=count)


@app.command()
def verify(
    files: Files = None,
    pairs: Pairs = None,
    steps: Annotated[int, typer.Option(min=1, help="How many steps to train.")] = 5,
    tolerance: Annotated[float | None, typer.Option(min=0, help="By default 1e-4, or more for 16-bit types.")] = None,
) -> None:
    """Train the job for a few steps, split and unsplit, and fail if the two differ."""
    config = settle(read_layers(files, pairs), None)
    logging.getLogger("splitfl.reporting").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory(prefix="splitfl-verify-", ignore_cleanup_errors=True) as scratch:
        comparison = verifier.compare(config, steps, Path(scratch))
    if config.federation.ends != "shared":
        say("Only federation.ends: shared has one unsplit model, so the job was checked with that.")
    say("step  loss, split and unsplit  gradient norm, split and unsplit")
    for step, (losses, norms) in enumerate(zip(comparison.losses, comparison.norms, strict=True), 1):
        shown = f"{norms[0]:15.6g} {norms[1]:15.6g}" if norms else "skipped"
        say(f"{step:4} {losses[0]:11.6f} {losses[1]:11.6f}  {shown}")
    allowed = verifier.default_tolerance(config) if tolerance is None else tolerance
    limits = verifier.limits(allowed)
    found = (f"{name} {value:.1e} (limit {limits[name]:.2g})" for name, value in comparison.differences().items())
    say(f"Largest differences: {', '.join(found)}")
    if beyond := comparison.beyond(allowed):
        raise RunError(
            f"the split run differs from the unsplit one by more than {limits[beyond[0]]:.2g} in: {', '.join(beyond)}"
        )
    say(f"The split run gives the result of the unsplit model, within {allowed:g}.")


def _run_node(
    role: str,
    name: str | None,
    files: list[Path] | None,
    pairs: list[str] | None,
    out: Path | None,
    must_finish: bool,
    trace: bool = False,
    rank_count: int | None = None,
) -> None:
    run = run_folder(out, files)
    parent = control_socket.inherited()
    if parent and parent.config:
        _run_for_launch(name or role, parent, parent.config, run, trace)
        return
    layers = read_layers(files, pairs)
    drafted = draft(layers)
    name = SCHEDULER if role == SCHEDULER else topology_of(drafted).find(role, name).name
    config = settle([*layers, ranks.launchers_engine(drafted, name)], run, [name])
    control = stoppable()
    ranks.spread(config, name, rank_count, control)
    logging.getLogger(SITE_LOGGER).setLevel(logging.INFO)
    with ranks.leading(config, name, control) as world, tracking(config, run, [name]):
        options = training.Options(show=True, trace=trace, world=world)
        result = training.run_node(name, config, config, run, control, options, failure.report)
        _conclude(result)
        if must_finish and (result is None or result.early):
            raise RunError(_UNFINISHED)


def _run_for_launch(name: str, parent: ControlSocket, given: ChildConfig, run: Path, trace: bool) -> None:
    """The parent has seen to all that comes before the first link."""
    # Where the scheduler shares this output, it tells of the run for all.
    speakers = (SCHEDULER,) if SCHEDULER in given.neighbours else given.neighbours
    if name in speakers and given.neighbours != topology_of(given.config).nodes:
        logging.getLogger(SITE_LOGGER).setLevel(logging.INFO)
    options = training.Options(show=True, trace=trace, neighbours=given.neighbours, emulates_link=given.emulates_link)
    result = training.run_node(name, given.config, given.wired_config, run, stoppable(), options, failure.report)
    if name == speakers[0]:
        _conclude(result)
    if result and not result.early:
        parent.report(Event.COMPLETED)
    elif result or name == SCHEDULER:
        parent.report(Event.STOPPED)


def _conclude(result: Summary | Finished | None) -> None:
    if isinstance(result, Summary):
        say(describe_summary(result))
    elif result is None:
        say("Stopped, with nothing new to checkpoint.")
    else:
        say(f"The run {'was stopped' if result.early else 'finished'} at step {result.step}.")
