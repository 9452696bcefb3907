"""The commands and their options."""

from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from splitfl import __version__
from splitfl.cli.failure import failure
from splitfl.cli.signals import stoppable
from splitfl.config.load import load
from splitfl.models import exported
from splitfl.reporting import metrics
from splitfl.reporting.console import describe_evaluation, describe_summary, say
from splitfl.reporting.records import Summary
from splitfl.roles import SCHEDULER, Role
from splitfl.runtime import launch as launcher
from splitfl.runtime import process
from splitfl.runtime.child import Tether
from splitfl.runtime.stored import StoredRun
from splitfl.transport.grpc_network import GrpcNetwork
from splitfl.transport.mailbox import Finished

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


class PartyRole(str, Enum):
    embedding = "embedding"
    backbone = "backbone"
    head = "head"


Files = Annotated[
    list[Path] | None,
    typer.Option("-c", "--config", metavar="FILE", help="A job or site file. Repeatable; the later wins."),
]
Pairs = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="One setting, over all files. Repeatable.")
]
Out = Annotated[
    Path | None,
    typer.Option(metavar="RUN", help="The run's folder. By default runs/NAME, after the first file, or runs/demo."),
]
Run = Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder, with all three parties' folders in it.")]
Which = Annotated[str, typer.Option("--step", metavar="last|best|N", help="The checkpoint to use.")]
Tethered = Annotated[int | None, typer.Option("--tether", hidden=True)]


def _print_version(wanted: bool) -> None:
    if wanted:
        say(f"splitfl {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Train one model between a data owner and a compute provider. With no options, a command runs the demo job."""


@app.command()
def simulate(files: Files = None, pairs: Pairs = None, out: Out = None) -> None:
    """Run the whole job in one process."""
    _conclude(process.simulate(load(files or (), pairs or ()), _folder(out, files), stoppable(), show=True))


@app.command()
def launch(files: Files = None, pairs: Pairs = None, out: Out = None) -> None:
    """Run the scheduler and the three parties as processes on this machine, over gRPC."""
    launcher.launch(load(files or (), pairs or ()), _folder(out, files), stoppable())


@app.command()
def scheduler(files: Files = None, pairs: Pairs = None, out: Out = None, tether: Tethered = None) -> None:
    """Run the scheduler of a deployment."""
    _take_role(SCHEDULER, files, pairs, out, tether)


@app.command()
def party(
    role: Annotated[PartyRole, typer.Option(case_sensitive=False, help="Which part of the model to hold.")],
    files: Files = None,
    pairs: Pairs = None,
    out: Out = None,
    tether: Tethered = None,
) -> None:
    """Run one party of a deployment."""
    _take_role(role.value, files, pairs, out, tether)


@app.command("eval")
def evaluate(
    run: Run,
    which: Which = "last",
    files: Files = None,
    pairs: Pairs = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line as in metrics.jsonl.")] = False,
) -> None:
    """Evaluate a checkpoint on the run's held-out data, or on --set data.eval=FILE."""
    stored = StoredRun(run, which)
    record = stored.evaluate(stored.config(files or (), pairs or ()))
    say(metrics.line(record) if as_json else describe_evaluation(record))


@app.command()
def export(run: Run, folder: Annotated[Path, typer.Argument(metavar="DIR")], which: Which = "last") -> None:
    """Merge the parties' weights into DIR/model.safetensors."""
    stored = StoredRun(run, which)
    stored.export(folder)
    say(f"Wrote the weights of step {stored.commit.step} to {folder / exported.WEIGHTS}")


def _folder(out: Path | None, files: list[Path] | None) -> Path:
    return out or Path("runs", files[0].stem if files else "demo")


def _take_role(
    role: Role, files: list[Path] | None, pairs: list[str] | None, out: Path | None, descriptor: int | None
) -> None:
    control = stoppable(announce=descriptor is None)
    if descriptor is None:
        config = wired_config = load(files or (), pairs or ())
    else:
        tether = Tether(descriptor)
        config, wired_config, failure.outlet = tether.config, tether.wired_config, tether.report
    result = process.run_role(role, config, _folder(out, files), GrpcNetwork(wired_config), control, failure.report)
    if role == SCHEDULER or descriptor is None:
        _conclude(result)


def _conclude(result: Summary | Finished | None) -> None:
    if isinstance(result, Summary):
        say(describe_summary(result))
    elif result is None:
        say("Stopped, with nothing new to checkpoint.")
    else:
        say(f"The run {'was stopped' if result.early else 'finished'} at step {result.step}.")
