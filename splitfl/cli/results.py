"""The commands that work from a run's checkpoints."""

from pathlib import Path
from typing import Annotated

import typer

from splitfl.cli.options import AsJson, Files, Pairs, Run, Which
from splitfl.models import exported
from splitfl.reporting import metrics
from splitfl.reporting.console import describe_evaluation, say
from splitfl.runtime.stored import StoredRun

app = typer.Typer()


@app.command("eval")
def evaluate(
    run: Run, which: Which = "last", files: Files = None, pairs: Pairs = None, as_json: AsJson = False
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
