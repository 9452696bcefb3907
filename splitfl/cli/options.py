"""The options that several commands share."""

import logging
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from splitfl.core import outputs
from splitfl.transport.authority import MAX_DAYS


class PartyRole(StrEnum):
    embedding = "embedding"
    backbone = "backbone"
    head = "head"


WhichParty = Annotated[PartyRole, typer.Option(case_sensitive=False, help="Which part of the model to hold.")]
PartyName = Annotated[
    str | None,
    typer.Option("--name", metavar="NAME", help="Which party, where the role has several: backbone-2, north-head."),
]
Ranks = Annotated[
    int | None,
    typer.Option("--ranks", min=1, max=1024, metavar="N", help="Run a backbone as N processes, one for each device."),
]
Metrics = Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Serve Prometheus metrics there.")]
Files = Annotated[
    list[Path] | None,
    typer.Option("-c", "--config", metavar="FILE", help="A job or site file. Repeatable; the later wins."),
]
Pairs = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="One setting, over all files. Repeatable.")
]
Trust = Annotated[
    list[str] | None,
    typer.Option("--trust", metavar="SITE", help="A site that may read what this one sends it. Repeatable."),
]
Out = Annotated[
    Path | None,
    typer.Option(metavar="RUN", help="The run's folder. By default runs/NAME, after the first file, or runs/demo."),
]
Run = Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder.")]
Elsewhere = Annotated[
    list[Path] | None, typer.Option(metavar="DIR", help="This party's folder, if it is not in RUN. Repeatable.")
]
Which = Annotated[str, typer.Option("--step", metavar="last|best|N", help="The checkpoint to use.")]
WhichOwner = Annotated[str | None, typer.Option("--owner", metavar="NAME", help="In a job with owners: whose.")]
Kit = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="Your key and the provider's certificate. By default the one in kits/."),
]
Days = Annotated[int, typer.Option(min=1, max=MAX_DAYS, help="How long the certificates are valid.")]


def _without_progress(has_data: bool) -> bool:
    """Lines of progress would share the standard output with the data. Warnings go to the standard error."""
    if has_data:
        for handler in logging.getLogger("splitfl").handlers:
            handler.setLevel(logging.WARNING)
    return has_data


def takes_stdout(path: Path | None) -> bool:
    """Whether that output is the standard output, which then carries nothing else."""
    return _without_progress(path is not None and outputs.descriptor(path) == 1)


AsJson = Annotated[bool, typer.Option("--json", help="Print one line of JSON.", callback=_without_progress)]


def run_folder(out: Path | None, files: list[Path] | None) -> Path:
    return out or Path("runs", files[0].stem if files else "demo")
