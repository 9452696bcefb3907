"""The commands that tell the owner about a run."""

from pathlib import Path
from typing import Annotated

import typer

from splitfl.cli.options import Run, Which, WhichOwner, takes_stdout
from splitfl.core import outputs
from splitfl.core.errors import InputError
from splitfl.job.topology import topology_of
from splitfl.privacy.audit import run as auditing
from splitfl.privacy.audit import site as site_audit
from splitfl.privacy.audit.subject import Effort
from splitfl.reporting import findings, page, site
from splitfl.reporting.console import say
from splitfl.runs.stored import records_folder

app = typer.Typer()


@app.command()
def audit(
    run: Run,
    which: Which = "last",
    tokens: Annotated[
        int, typer.Option(min=1, max=1 << 17, metavar="N", help="How much of the text to attack.")
    ] = 2048,
    public_text: Annotated[
        list[str] | None, typer.Option(metavar="FILE", help="Text like yours that a provider could have. Repeatable.")
    ] = None,
    public_model: Annotated[
        str | None, typer.Option(metavar="NAME", help="The provider's model.pretrained, if it is not yours.")
    ] = None,
    owner: WhichOwner = None,
    canaries: Annotated[int, typer.Option(min=0, max=4096, metavar="N", help="How many secrets to plant.")] = 32,
    quote: Annotated[bool, typer.Option("--quote", help="Show some of the text, and keep it in audit.json.")] = False,
) -> None:
    """Try to recover the data from what a provider, a partner or another owner is sent, and write RUN/audit.json."""
    own = site.find(run)
    if own and own.config.by_columns:
        if owner:
            raise InputError("by columns, the audit is of each owner whose folder is here; leave out --owner")
        say(findings.describe(site_audit.audit(run, own.config, which)))
        return
    auditing.require()
    effort = Effort(tokens, canaries, tuple(public_text or ()), quote)
    say(findings.describe(auditing.audit(run, which, effort, public_model, owner)))


@app.command()
def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="One run, or several to compare.")],
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="By default RUN/report.html, or for several runs comparison.html in the first."
        ),
    ] = None,
    owner: WhichOwner = None,
    quote: Annotated[bool, typer.Option("--quote", help="Show the text that splitfl audit --quote has kept.")] = False,
) -> None:
    """Write one self-contained HTML page."""
    # An audit may quote an owner's text, so it stays in that owner's folder, and out of the page that all may see.
    folders, places = zip(*(_report_folders(run, owner) for run in runs), strict=True)
    path = out or places[0] / (page.COMPARISON_FILE if len(set(folders)) > 1 else page.FILE)
    is_piped = takes_stdout(path)
    outputs.write(path, page.KIND, page.render(folders, quote, owner))
    say(f"Wrote {path}", error=is_piped)


def _report_folders(run: Path, owner: str | None) -> tuple[Path, Path]:
    """Where the run's metrics are, and where its page goes."""
    if not owner:
        return records_folder(run), run
    found = site.find(run, owner)
    if not found:
        raise InputError(f"{run} has no folder of {owner:.80}; each owner writes its report at its own site")
    topology = topology_of(found.config)
    last = [name for name in topology.parties if topology.site_of(name) == found.name][-1]
    return run if topology.by_columns else run / last, run / last
