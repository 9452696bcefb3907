"""The commands that work from a run's checkpoints."""

import json
from pathlib import Path
from typing import Annotated

import typer

from splitfl.cli.options import (
    AsJson,
    Elsewhere,
    Files,
    Metrics,
    Pairs,
    PartyName,
    PartyRole,
    Ranks,
    Run,
    Trust,
    Which,
    WhichOwner,
    takes_stdout,
)
from splitfl.cli.signals import stoppable
from splitfl.core import prometheus
from splitfl.core.errors import InputError
from splitfl.federation.vertical.lookup import DEFAULT_RATE
from splitfl.inference import generation, live, prediction, review
from splitfl.inference.scoring import partner
from splitfl.inference.session import Session
from splitfl.job.load import trusting
from splitfl.job.names import BACKBONE, PARTY_ROLES, PROVIDER
from splitfl.models.export import Dtype, Format
from splitfl.reporting import explanation, metrics
from splitfl.reporting.console import describe_evaluation, say
from splitfl.runs.stored import StoredRun, open_manifest

app = typer.Typer()


def _open(run: Path, which: str, owner: str | None, *folders: list[Path] | None) -> StoredRun:
    by_role = zip(PARTY_ROLES, folders, strict=True)
    return StoredRun(run, which, {role: given or () for role, given in by_role}, owner=owner)


def _open_own_part(run: Path, which: str, owner: str | None, backbone: list[Path] | None) -> StoredRun:
    """The folders of the provider and of the partners need not be here."""
    topology = open_manifest(run, owner).topology
    away = [PROVIDER, *map(topology.site_of, topology.partners)]
    return StoredRun(run, which, {BACKBONE: backbone or ()}, away, owner).as_one_model()


@app.command("eval")
def evaluate(
    run: Run,
    which: Which = "last",
    files: Files = None,
    pairs: Pairs = None,
    as_json: AsJson = False,
    embedding: Elsewhere = None,
    backbone: Elsewhere = None,
    head: Elsewhere = None,
    owner: WhichOwner = None,
    trust: Trust = None,
) -> None:
    """Evaluate a checkpoint on the run's held-out data, or on --set data.eval=FILE."""
    pairs = trusting(pairs, trust)
    stored = _open(run, which, owner, embedding, backbone, head)
    record = Session.of(stored, stored.config(files or (), pairs)).evaluate()
    say(metrics.line(record) if as_json else describe_evaluation(record))


@app.command()
def export(
    run: Run,
    folder: Annotated[Path, typer.Argument(metavar="DIR")],
    which: Which = "last",
    adapter: Annotated[bool, typer.Option("--adapter", help="Write the LoRA weights alone, for peft.")] = False,
    format_: Annotated[Format, typer.Option("--format", help="gguf is for llama.cpp and Ollama.")] = "safetensors",
    dtype: Annotated[Dtype, typer.Option(help="The weights' type. bf16 and fp16 take half the space.")] = "fp32",
    embedding: Elsewhere = None,
    backbone: Elsewhere = None,
    head: Elsewhere = None,
    owner: WhichOwner = None,
) -> None:
    """Merge the parties' weights into DIR/model.safetensors, for transformers, or into DIR/model.gguf."""
    stored = _open(run, which, owner, embedding, backbone, head)
    path = stored.export(folder, adapter, format=format_, dtype=dtype)
    say(f"Wrote the weights of step {stored.commit.step} to {path}")


@app.command()
def generate(
    run: Run,
    prompt: Annotated[str, typer.Option(help="The text to continue.")] = "",
    chat: Annotated[bool, typer.Option("--chat", help="Answer the prompt, as a user's message.")] = False,
    max_tokens: Annotated[int, typer.Option(min=1, metavar="N", help="The most tokens to add.")] = 100,
    temperature: Annotated[float, typer.Option(min=0, help="0 always takes the likeliest token.")] = 0.0,
    top_k: Annotated[int, typer.Option(min=0, metavar="K", help="Sample among the K likeliest.")] = 0,
    top_p: Annotated[float, typer.Option(min=0, max=1, help="Sample among the likeliest that add up to this.")] = 1.0,
    seed: Annotated[int, typer.Option(min=0, metavar="N", help="Decides the samples.")] = 0,
    is_live: Annotated[
        bool, typer.Option("--live", help="Ask the parties that run splitfl serve at other places.")
    ] = False,
    which: Which = "last",
    files: Files = None,
    pairs: Pairs = None,
    embedding: Elsewhere = None,
    backbone: Elsewhere = None,
    head: Elsewhere = None,
    owner: WhichOwner = None,
    trust: Trust = None,
) -> None:
    """Print the text that the model adds to a prompt, as it comes."""
    pairs = trusting(pairs, trust)
    request = generation.request(prompt, max_tokens, chat, temperature, top_k, top_p, seed)
    if is_live:
        session = live.to_generate(run, which, files or (), pairs, owner)
    else:
        stored = _open(run, which, owner, embedding, backbone, head).as_one_model()
        session = Session.of(stored, stored.config(files or (), pairs))
    session.generate([request], show=lambda piece: say(piece, end=""))
    say("")


@app.command()
def predict(
    run: Run,
    data: Annotated[list[str], typer.Option(metavar="[OWNER=]FILE", help="The rows to predict. Repeatable.")],
    to: Annotated[Path | None, typer.Option(metavar="FILE.csv", help="Where the predictions go.")] = None,
    is_live: Annotated[bool, typer.Option("--live", help="Run this site's parties alone. Each site does so.")] = False,
    reasons: Annotated[int, typer.Option(min=0, metavar="N", help="For a table: add each row's main reasons.")] = 0,
    which: Which = "last",
    files: Files = None,
    pairs: Pairs = None,
    embedding: Elsewhere = None,
    backbone: Elsewhere = None,
    head: Elsewhere = None,
    owner: WhichOwner = None,
    trust: Trust = None,
) -> None:
    """Write the model's prediction for each example to a CSV file."""
    pairs = trusting(pairs, trust)
    if to:
        prediction.check_destination(to, data)
    is_piped = takes_stdout(to)
    if is_live:
        session = live.to_predict(run, which, data, files or (), pairs)
    else:
        session = Session.to_predict(_open(run, which, owner, embedding, backbone, head), data, files or (), pairs)
    rows = session.predict(to, reasons)
    if rows is None:
        say("The labels' owner has its predictions.")
    else:
        say(f"Wrote {rows:,} predictions to {to}", error=is_piped)


@app.command()
def explain(
    run: Run,
    which: Which = "last",
    files: Files = None,
    pairs: Pairs = None,
    as_json: AsJson = False,
    backbone: Elsewhere = None,
    owner: WhichOwner = None,
    trust: Trust = None,
) -> None:
    """Show how much each column of a table matters to the model, and a scorecard's points."""
    stored = _open_own_part(run, which, owner, backbone)
    found = review.explain(stored, files or (), trusting(pairs, trust))
    say(json.dumps(found) if as_json else explanation.describe(found))


@app.command()
def serve(
    run: Run,
    role: Annotated[PartyRole | None, typer.Option(case_sensitive=False, help="Offer this party alone.")] = None,
    name: PartyName = None,
    files: Files = None,
    pairs: Pairs = None,
    address: Annotated[str | None, typer.Option("--http", metavar="HOST:PORT", help="Offer the HTTP API.")] = None,
    data: Annotated[list[str] | None, typer.Option(metavar="OWNER=FILE", help="A partner's table. Repeatable.")] = None,
    rate: Annotated[
        float, typer.Option(min=0.001, metavar="N", help="The most customers that a partner scores in a second.")
    ] = DEFAULT_RATE,
    api_key: Annotated[str | None, typer.Option(envvar="SPLITFL_API_KEY", help="What its clients must show.")] = None,
    origins: Annotated[
        list[str] | None, typer.Option("--cors", metavar="ORIGIN", help="Let web pages from there ask. Repeatable.")
    ] = None,
    which: Which = "last",
    backbone: Elsewhere = None,
    owner: WhichOwner = None,
    count: Ranks = None,
    metrics: Metrics = None,
    trust: Trust = None,
) -> None:
    """Offer the model to applications, or one party's checkpoints to the other sites, until stopped."""
    pairs = trusting(pairs, trust)
    if bool(role) == bool(address or data):
        raise InputError("give --http HOST:PORT at the owner, --data OWNER=FILE at a partner, or --role for one party")
    if count and not role:
        raise InputError("--ranks is for --role backbone")
    if origins and not address:
        raise InputError("--cors is for --http")
    control = stoppable(quiet=True)
    if role:
        # Of several ranks, the one that has the links serves them.
        if metrics:
            pairs = [*pairs, f"parties.{name or role.value}.metrics={metrics}"]
        live.serve_party(role.value, name, run, files or (), pairs, control, count)
        return
    if not address:
        session = live.to_predict(run, which, data or (), files or (), pairs)
        with prometheus.serving(metrics, "--metrics"):
            partner.stand_by(session, data or (), rate, control.stop)
        return
    from splitfl.inference import http  # Only this command needs a web server.

    def open_session() -> Session:
        stored = _open_own_part(run, which, owner, backbone)
        return Session.of(stored, stored.config(files or (), pairs))

    with prometheus.serving(metrics, "--metrics"):
        http.serve(open_session, address, api_key, control.stop, data or (), rate, origins or ())
