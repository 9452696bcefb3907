"""The commands that work from a run's checkpoints."""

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
from splitfl.inference import generation, live, prediction
from splitfl.inference.session import Session
from splitfl.job.load import trusting
from splitfl.job.names import BACKBONE, PARTY_ROLES, PROVIDER
from splitfl.reporting import metrics
from splitfl.reporting.console import describe_evaluation, say
from splitfl.runs.stored import StoredRun

app = typer.Typer()


def _open(run: Path, which: str, owner: str | None, *folders: list[Path] | None) -> StoredRun:
    by_role = zip(PARTY_ROLES, folders, strict=True)
    return StoredRun(run, which, {role: given or () for role, given in by_role}, owner=owner)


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
    embedding: Elsewhere = None,
    backbone: Elsewhere = None,
    head: Elsewhere = None,
    owner: WhichOwner = None,
) -> None:
    """Merge the parties' weights into DIR/model.safetensors, in a folder that transformers loads."""
    stored = _open(run, which, owner, embedding, backbone, head)
    say(f"Wrote the weights of step {stored.commit.step} to {stored.export(folder, adapter)}")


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
    rows = session.predict(to)
    if rows is None:
        say("The labels' owner has its predictions.")
    else:
        say(f"Wrote {rows:,} predictions to {to}", error=is_piped)


@app.command()
def serve(
    run: Run,
    role: Annotated[PartyRole | None, typer.Option(case_sensitive=False, help="Offer this party alone.")] = None,
    name: PartyName = None,
    files: Files = None,
    pairs: Pairs = None,
    address: Annotated[str | None, typer.Option("--http", metavar="HOST:PORT", help="Offer the OpenAI API.")] = None,
    api_key: Annotated[str | None, typer.Option(envvar="SPLITFL_API_KEY", help="What its clients must show.")] = None,
    which: Which = "last",
    backbone: Elsewhere = None,
    owner: WhichOwner = None,
    count: Ranks = None,
    metrics: Metrics = None,
    trust: Trust = None,
) -> None:
    """Offer the model to applications, or one party's checkpoints to the other sites, until stopped."""
    pairs = trusting(pairs, trust)
    if bool(role) == bool(address):
        raise InputError("give --http HOST:PORT at the owner, or --role for one party")
    if count and not role:
        raise InputError("--ranks is for --role backbone")
    control = stoppable(quiet=True)
    if role:
        # Of several ranks, the one that has the links serves them.
        if metrics:
            pairs = [*pairs, f"parties.{name or role.value}.metrics={metrics}"]
        live.serve_party(role.value, name, run, files or (), pairs, control, count)
        return
    from splitfl.inference import http  # Only this command needs a web server.

    def open_session() -> Session:
        stored = StoredRun(run, which, {BACKBONE: backbone or ()}, [PROVIDER], owner).as_one_model()
        return Session.of(stored, stored.config(files or (), pairs))

    with prometheus.serving(metrics, "--metrics"):
        http.serve(open_session, str(address), api_key, control.stop)
