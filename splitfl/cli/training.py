"""The commands that train."""

import functools
import logging
import tempfile
from contextlib import nullcontext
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
from splitfl.launch import ranks, training, tuning
from splitfl.launch import supervisor as launcher
from splitfl.launch import verify as verifier
from splitfl.launch.child import Tether
from splitfl.planning import starter
from splitfl.planning.settling import draft, settle
from splitfl.reporting.console import describe_summary, say
from splitfl.reporting.records import Summary
from splitfl.transport.mailbox import Finished
from splitfl.transport.slow_link import LinkSpec

app = typer.Typer()

_UNFINISHED = "the run is not finished, and --must-finish was given"


Tethered = Annotated[int | None, typer.Option("--tether", hidden=True)]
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
    config, options = (
        settle(read_layers(files, trusting(pairs, trust)), run_folder(out, files)),
        training.Options(show=True, trace=trace),
    )
    # With a provider, the scheduler's links are gRPC's, which serve its metrics.
    metrics = None if config.provider else config.parties.scheduler.metrics
    with prometheus.serving(metrics, "parties.scheduler.metrics"):
        _conclude(training.simulate(config, run_folder(out, files), stoppable(), options))


@app.command()
def launch(
    files: Files = None,
    pairs: Pairs = None,
    out: Out = None,
    max_restarts: Annotated[
        int, typer.Option(min=0, metavar="N", help="How often to start a process again that has died or frozen.")
    ] = launcher.MAX_RESTARTS,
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
    layers, run = read_layers(files, trusting(pairs, trust)), run_folder(out, files)
    if model and data:
        layers = starter.with_lora(*layers, starter.sources(model, data, held_out))
        run = run if out or files else starter.RUN
    elif model or data or held_out:
        raise InputError("--model and --data go together; in a job, they are model.pretrained and data.train")
    if service := {key: str(value) for key, value in {"address": provider, "kit": kit, "job": job}.items() if value}:
        layers.append({f"provider.{key}": value for key, value in service.items()})
    if tune and sites:
        raise InputError("--tune runs the whole job on this machine, so it cannot go with --site")
    config = settle(layers, run, launcher.names_at(draft(layers), sites or ()))
    control = stoppable()
    trial = functools.partial(launcher.launch, control=control, link=spec)
    chosen = tuning.tuned(config, run, trial) if tune else config
    if not (chosen and launcher.launch(chosen, run, control, max_restarts, spec, trace, sites or ())) and must_finish:
        raise RunError(_UNFINISHED)


@app.command()
def scheduler(
    files: Files = None,
    pairs: Pairs = None,
    out: Out = None,
    must_finish: MustFinish = False,
    trace: Trace = False,
    trust: Trust = None,
    tether: Tethered = None,
) -> None:
    """Run the scheduler of a deployment."""
    _run_node(SCHEDULER, None, files, trusting(pairs, trust), out, must_finish, tether, trace)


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
    tether: Tethered = None,
) -> None:
    """Run one party of a deployment."""
    _run_node(role.value, name, files, trusting(pairs, trust), out, must_finish, tether, rank_count=count)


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
        say(
            f"{step:4} {losses[0]:11.6f} {losses[1]:11.6f}  "
            + (f"{norms[0]:15.6g} {norms[1]:15.6g}" if norms else "skipped")
        )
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
    descriptor: int | None,
    trace: bool = False,
    rank_count: int | None = None,
) -> None:
    tether = None if descriptor is None else Tether(descriptor)
    if tether:
        failure.outlet = tether.report
    layers = [] if tether else read_layers(files, pairs)
    config = tether.brief.config if tether else draft(layers)
    topology, neighbours = topology_of(config), tether.brief.neighbours if tether else ()
    name = SCHEDULER if role == SCHEDULER else topology.find(role, name).name
    if not tether:
        config = settle([*layers, ranks.launchers_engine(config, name)], run_folder(out, files), [name])
    control = stoppable(tethered=tether is not None)
    ranks.spread(config, name, rank_count, control)
    # Where the scheduler shares this output, it tells of the run for all.
    speaks = name == SCHEDULER or SCHEDULER not in neighbours
    if speaks and neighbours != topology.nodes:
        logging.getLogger(SITE_LOGGER).setLevel(logging.INFO)
    with nullcontext() if tether else ranks.leading(config, name, control) as world:
        options = training.Options(show=True, trace=trace, neighbours=neighbours, world=world)
        wired = tether.brief.wired_config if tether else config
        result = training.run_node(name, config, wired, run_folder(out, files), control, options, failure.report)
        if name == SCHEDULER or (speaks and name == (neighbours or (name,))[0]):
            _conclude(result)
        if tether and (result or name == SCHEDULER):
            tether.report_finished(bool(result and not result.early))
        if must_finish and (result is None or result.early):
            raise RunError(_UNFINISHED)


def _conclude(result: Summary | Finished | None) -> None:
    if isinstance(result, Summary):
        say(describe_summary(result))
    elif result is None:
        say("Stopped, with nothing new to checkpoint.")
    else:
        say(f"The run {'was stopped' if result.early else 'finished'} at step {result.step}.")
