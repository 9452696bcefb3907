"""What the audit recovers from a fine-tuning run under each defence, and what those and a mask cost in perplexity."""

import math
import re
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import running, tuning
from splitfl.job.schema import Mask
from splitfl.privacy.audit import canaries

MODEL, STEPS, TOKENS, PLOT = "distilbert/distilgpt2", 200, 1024, "privacy.svg"
# About 100 rows, so that the provider sees each twice.
CHARACTERS = 57_000
GRADIENTS = {"privacy.gradients": {"clip": 0.01, "noise": 0.3}}
PRETRAINING = {"privacy.warmup_steps": 100}
SECRET = {
    "model.leave_out": ["transformer.h.0", "transformer.h.5"],
    "privacy.secret_init": True,
    "lora.parties": "backbone",
}


def _noise(noise: float) -> dict[str, Any]:
    return GRADIENTS | {"privacy.activations": {"clip": 60, "noise": noise}}


SETTINGS: list[tuple[str, dict[str, Any]]] = [
    ("none", {}),
    ("local pretraining", PRETRAINING),
    ("secret blocks, gradient noise, local pretraining", SECRET | GRADIENTS | PRETRAINING),
    ("activation noise 0.03", _noise(0.03)),
    *((f"activation noise {noise}, local pretraining", _noise(noise) | PRETRAINING) for noise in (0.03, 0.3)),
]
MASKS = [
    ("none", False),
    ("every kind but `name`", {"detect": [kind for kind in Mask().detect if kind != "name"]}),
    ("`true`", True),
]
# Under a mask: the steps, and the characters and the planted identifiers of the training and of the held-out text.
MASKED_STEPS, MASKED_TRAINING, MASKED_HELD_OUT = 40, (22_000, 44), (11_000, 22)


class Point(NamedTuple):
    name: str
    perplexity: float
    findings: dict[str, Any]


def _job(folder: Path, text: str) -> dict[str, Any]:
    (folder / "own.txt").write_text(text)
    job = tuning.job(MODEL, folder) | {"data.train": str(folder / "own.txt"), "lora.rank": 8, "optimizer.lr": 5e-4}
    job |= {"train.batch_size": 1, "train.micro_batches": 1, "train.eval_every": 0, "train.checkpoint_every": 0}
    return job | {"train.steps": STEPS, "optimizer.decay_steps": STEPS, "optimizer.warmup_steps": 10}


def _split(name: str) -> str:
    return (tuning.wikitext() / f"{name}.txt").read_text()


def _try(name: str, settings: dict[str, Any]) -> Point:
    with running.scratch() as folder:
        options = [f"--tokens={TOKENS}", "--canaries=0", f"--public-text={tuning.wikitext() / 'test.txt'}"]
        outcome, findings = running.audited(
            folder / "run", _job(folder, _split("valid")[:CHARACTERS]) | settings, *options
        )
    return Point(name, outcome.evaluations[-1].ppl or math.inf, findings)


def _planted(split: str, characters: int, count: int, seed: int) -> str:
    """Evenly, after the ends of sentences."""
    sentences = re.split(r"(?<= \. )", _split(split)[:characters])
    for number, canary in enumerate(canaries.make(count, None, seed)[:count]):
        sentences[number * len(sentences) // count] += f"{canary.lead} {canary.value} . "
    return "".join(sentences)


def _try_mask(mask: object) -> float:
    with running.scratch() as folder:
        (folder / "planted.txt").write_text(_planted("test", *MASKED_HELD_OUT, seed=1))
        job = _job(folder, _planted("valid", *MASKED_TRAINING, seed=0)) | running.on("torch", threads=1)
        job |= {"privacy.mask": mask, "data.eval": str(folder / "planted.txt")}
        job |= {"train.steps": MASKED_STEPS, "optimizer.decay_steps": MASKED_STEPS}
        outcome = running.finish(running.start(folder / "run", job, command="simulate"), folder / "run")
    return outcome.evaluations[-1].ppl or math.inf


def masking(_: Path | None) -> str:
    found = running.side_by_side(_try_mask, [(mask,) for _, mask in MASKS])
    rows = [(name, f"{ppl:.1f} ({ppl / found[0] - 1:+.1%})") for (name, _), ppl in zip(MASKS, found, strict=True)]
    return running.table(("`privacy.mask`", "perplexity"), rows)


def measure(docs: Path | None) -> str:
    points = running.side_by_side(_try, SETTINGS)
    if docs:
        _plot(points, docs / PLOT)
    rows = [
        (
            name,
            f"{perplexity:,.1f} ({perplexity / points[0].perplexity - 1:+,.0%})",
            f"**{findings['tokens_recovered']:.1%}**",
            findings["strongest"],
        )
        for name, perplexity, findings in points
    ]
    header = ("defence", "perplexity", "tokens recovered", "strongest attack")
    return f"{running.table(header, rows)}\n\nThe best blind guess gets {points[0].findings['blind_guess']:.1%}."


def _plot(points: list[Point], path: Path) -> None:
    with running.figure(path, height=4) as axes:
        for (name, perplexity, findings), marker in zip(points, "o^sDvP", strict=True):
            axes.scatter(perplexity, 100 * findings["tokens_recovered"], marker=marker, label=name)
        axes.axhline(100 * points[0].findings["blind_guess"], color="#999", linestyle=":", label="blind guess")
        axes.set(xscale="log", xlabel="held-out perplexity", ylabel="tokens recovered, %", ylim=(0, 105))
        axes.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
