"""What one of three owners finds of the others' text in a secure sum, with the defaults and with other settings."""

import json
import sys
from pathlib import Path
from typing import Any

from benchmarks import running, tuning
from splitfl.core.tensors import Lazy
from splitfl.job.load import build, settings_of, with_owners
from splitfl.planning.settling import settle
from splitfl.privacy.audit.subject import Effort, Subject

OWNERS = ("north", "south", "west")
_SMOL = {"model.pretrained": "HuggingFaceTB/SmolLM2-135M-Instruct", "lora.rank": 16, "train.batch_size": 4}
_SHORT = _SMOL | {"data.seq_length": 64}
_GPT2 = _SMOL | {"model.pretrained": "distilbert/distilgpt2"}
_BERT = _SMOL | {"model.pretrained": "distilbert/distilbert-base-uncased", "model.task": "text-classification"}
_BERT |= {"data.labels": "category", "train.frozen": [], "model.embedding_blocks": 3}
# Its name, its data and its settings.
CASES: list[tuple[str, str, dict[str, Any]]] = [
    ("SmolLM2, 8 rows of 512: **the default**", "text", _SMOL | {"train.batch_size": 8}),
    ("SmolLM2, 4 rows of 512", "text", _SMOL),
    ("SmolLM2, 4 rows of 64", "text", _SHORT),
    (
        "SmolLM2, 4 sentences, `privacy.dp` at epsilon 8",
        "sentences",
        _SHORT | {"privacy.dp": {"epsilon": 8}, "train.steps": 150},
    ),
    (
        "SmolLM2, 1 row of 64, averaged every 10 steps",
        "text",
        _SHORT | {"train.batch_size": 1, "federation.ends": "averaged"},
    ),
    ("SmolLM2, one chat at every step", "chat", _SHORT | {"train.batch_size": 1}),
    ("distilgpt2 without LoRA, 4 rows of 512", "text", _GPT2 | {"lora.rank": 0}),
    ("DistilBERT, 4 texts, three blocks frozen: **the default**", "queries", _BERT | {"train.frozen": ["embedding"]}),
    ("DistilBERT, 4 texts", "queries", _BERT),
]


def attempt(name: str, data: str, settings: dict[str, Any]) -> dict[str, Any]:
    """At the second step, where LoRA's B has left zero."""
    from splitfl.privacy.audit.sums.attack import attack

    with running.scratch() as folder:
        job = settings | {"model.backbones": 0} | {f"owners.{owner}.train": _file(data, folder) for owner in OWNERS}
        if data == "chat":
            job["data.eval_fraction"] = None
        config = settle([job], None, [f"{OWNERS[0]}-embedding", f"{OWNERS[0]}-head"])
        own = build(with_owners(settings_of(config), OWNERS[:1]))
        found = attack(Subject(own, folder, Lazy.of({}), None, 0, 0), Effort(tokens=1), len(OWNERS))
    print(name, found, file=sys.stderr, flush=True)
    return found


def _file(data: str, folder: Path) -> str:
    if data == "queries":
        return str(tuning.wikitext().parent / "banking77" / "train.csv")
    if data == "chat":
        chats = Path(__file__).parents[1] / "examples" / "chats.jsonl"
        (folder / "own.jsonl").write_text(chats.read_text().splitlines()[0])
        return str(folder / "own.jsonl")
    text = (tuning.wikitext() / "valid.txt").read_text()[:400_000]
    if data == "sentences":
        lines = (json.dumps({"text": sentence[:160]}) for sentence in text.split(" . "))
        (folder / "own.jsonl").write_text("\n".join(lines))
        return str(folder / "own.jsonl")
    (folder / "own.txt").write_text(text)
    return str(folder / "own.txt")


def table(results: list[dict[str, Any]]) -> str:
    rows = []
    for (name, _, _), found in zip(CASES, results, strict=True):
        best, blind, secrets = found["attacks"][found["strongest"]], found["blind_guess"], found["secrets"]
        rows.append(
            [
                name,
                f"{found['tokens']:,}",
                f"{best['precision']:.0%} ({blind['precision']:.0%})",
                f"**{best['recall']:.0%}** ({blind['recall']:.0%})",
                f"{found['in_order']:.0%}",
                f"{secrets['tokens_named']} ({secrets['named_blindly']}) of {secrets['planted']}",
                found["strongest"],
            ]
        )
    return running.table(("job", "tokens", "precision", "recall", "in order", "secrets", "strongest attack"), rows)


def measure(_: Path | None) -> str:
    return table([attempt(*case) for case in CASES])
