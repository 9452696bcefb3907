"""The commands that come before a run."""

import json
import shlex
from pathlib import Path
from typing import Annotated

import psutil
import typer

from splitfl.cli.options import AsJson, Files, Out, Pairs, WhichOwner, run_folder, takes_stdout
from splitfl.core import outputs
from splitfl.core.errors import InputError
from splitfl.core.sizes import parse_size
from splitfl.job.load import read_layers, read_pair
from splitfl.job.topology import topology_of
from splitfl.planning import estimate, plan, preview, starter
from splitfl.planning.settling import draft, settle
from splitfl.reporting.console import say
from splitfl.tasks.registry import task_of
from splitfl.transport.slow_link import LinkSpec

app = typer.Typer()

# People edit a job, so not even the one that an earlier init wrote is replaced.
_JOB = outputs.Kind("empty", lambda _: False, "choose another with --out")


@app.command()
def init(
    model: Annotated[str, typer.Option(metavar="NAME", help="A pretrained model's hub id or folder.")],
    data: Annotated[
        list[str], typer.Option(metavar="FILE", help="A file, a folder or a glob to train on. Repeatable.")
    ],
    held_out: Annotated[
        list[str] | None, typer.Option("--eval", metavar="FILE", help="By default, a share of the data is held out.")
    ] = None,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The job to write.")] = Path("job.yaml"),
    pairs: Pairs = None,
) -> None:
    """Write a commented job that fits a pretrained model and your data."""
    outputs.guard(out, _JOB)
    is_piped = takes_stdout(out)
    given = {key: value for pair in pairs or () for key, value in read_pair(pair).items()}
    text, config = starter.write_job(model, data, held_out, given)
    outputs.write(out, _JOB, text)
    if is_piped:
        return
    rows = "images" if task_of(config).reads == "images" else f"rows of {config.data.seq_length} tokens"
    if not config.train.is_supervised:
        rows = f"examples, with train.objective {config.train.objective}"
    say(f"Wrote {out}: {config.train.steps} steps of {config.train.batch_size} {rows}.")
    say(f"  splitfl data -c {shlex.quote(str(out))}      # shows what will be trained on")
    provider = " --provider HOST:PORT" if config.privacy.attestation else ""
    say(f"  splitfl launch -c {shlex.quote(str(out))}{provider}    # trains")


@app.command("plan")
def plan_job(
    files: Files = None,
    pairs: Pairs = None,
    link: Annotated[
        str | None, typer.Option(metavar="20mbit,40ms", help="The rate and round trip to the provider.")
    ] = None,
    tflops: Annotated[float | None, typer.Option(min=1e-6, help="What each party's device does in a second.")] = None,
    memory: Annotated[
        str | None, typer.Option(metavar="16GiB", help="Each party's. By default this machine's.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Estimate a job's memory, disk, traffic and speed, from its model's config alone."""
    try:
        room = parse_size(memory) if memory else psutil.virtual_memory().total
    except ValueError:
        raise InputError(f"--memory {memory:.80} should be a size, such as 16GiB") from None
    job = estimate.resolved(settle(read_layers(files, pairs), None, needs_data=False))
    found = plan.facts(job, room, LinkSpec.parse(link) if link else None, tflops and tflops * 1e12)
    say(json.dumps(found) if as_json else plan.describe(found))


@app.command()
def data(
    files: Files = None,
    pairs: Pairs = None,
    out: Out = None,
    examples: Annotated[int, typer.Option(min=0, max=1000, metavar="N", help="How many examples to show.")] = 3,
    as_json: AsJson = False,
    owner: WhichOwner = None,
) -> None:
    """Show what a job will train on: its size, what is dropped, and a few examples with the counted tokens marked."""
    layers, run = read_layers(files, pairs), run_folder(out, files)
    topology = topology_of(draft(layers))
    names = topology.at_site(topology.owner_named(owner)) if owner else None
    found = preview.facts(settle(layers, run, names, needs_data=False), run, examples, owner)
    say(json.dumps(found) if as_json else f"{preview.describe(found)}\n\n{preview.describe_readable(found)}")
    for warning in found["warnings"]:
        say(warning, error=True)
