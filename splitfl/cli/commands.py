"""The `splitfl` command, with its groups of subcommands."""

from typing import Annotated

import typer

from splitfl import __version__
from splitfl.cli import deployment, inspection, planning, provider, restoring, results, training
from splitfl.reporting.console import say

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for group in (planning, training, restoring, results, inspection, deployment, provider):
    app.add_typer(group.app)


def _print_version(wanted: bool) -> None:
    if wanted:
        say(f"splitfl {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Train one model between a data owner and a compute provider. With no options, a command runs the demo job."""
