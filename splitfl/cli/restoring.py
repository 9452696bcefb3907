"""The command that lets a run go on from a backup."""

from typing import Annotated

import typer

from splitfl.cli.options import Run
from splitfl.reporting.console import say
from splitfl.runs import restoring

app = typer.Typer()


@app.command()
def restore(
    run: Run,
    which: Annotated[str | None, typer.Option("--step", metavar="best|N", help="Go back to this checkpoint.")] = None,
) -> None:
    """Go on from this backup, copy or earlier checkpoint, and give up what the run has done elsewhere since."""
    step = restoring.restore(run, which)
    if step is None:
        say(f"At their next start, the parties in {run} go on from what their folders hold.")
    else:
        say(f"At its next start, {run} goes on from step {step}. Later steps and other copies of it are then given up.")
