"""What the audit recovers from a fine-tuning run, and at what perplexity, by the depth of the cuts and the defence."""

import json
import math
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import running, tuning

MODEL, TOKENS, PLOT = "distilbert/distilgpt2", 1024, "privacy.svg"
GRADIENTS = {"privacy.gradients": {"clip": 0.01, "noise": 0.3}}
SECRET = {"model.leave_out": ["transformer.h.0", "transformer.h.5"], "privacy.secret_init": True}
# The blocks that the owner keeps at each end, a name, and the settings.
SETTINGS: list[tuple[int, str, dict[str, Any]]] = [
    (0, "none", {}),
    (1, "none", {}),
    (2, "none", {}),
    (1, "gradient noise", GRADIENTS),
    *(
        (1, f"activation noise {noise}", GRADIENTS | {"privacy.activations": {"clip": 60, "noise": noise}})
        for noise in (0.03, 0.1, 0.3)
    ),
    (0, "signs, eps 5", GRADIENTS | {"privacy.embedding_dp.eps": 5}),
    (1, "secret blocks", SECRET),
    (1, "secret blocks, gradient noise", SECRET | GRADIENTS),
]


class Point(NamedTuple):
    depth: int
    name: str
    perplexity: float
    findings: dict[str, Any]


def _try(depth: int, name: str, settings: dict[str, Any]) -> Point:
    with running.scratch() as folder:
        run, cuts = folder / "run", {"model.embedding_blocks": depth, "model.head_blocks": depth}
        outcome = running.launch(run, tuning.job(MODEL, folder) | cuts | settings)
        options = [f"--tokens={TOKENS}", f"--public-text={tuning.wikitext() / 'test.txt'}"]
        subprocess.run([sys.executable, "-m", "splitfl", "audit", run, *options], check=True, stdout=sys.stderr)
        point = Point(
            depth, name, outcome.evaluations[-1].ppl or math.inf, json.loads((run / "audit.json").read_text())
        )
    print(f"{depth}, {name}: perplexity {point.perplexity:.2f}", file=sys.stderr)
    return point


def measure(docs: Path | None) -> str:
    points = [_try(*setting) for setting in SETTINGS]
    if docs:
        _plot(points, docs / PLOT)
    rows = [
        (
            depth,
            name,
            f"{perplexity:,.1f} ({perplexity / points[0].perplexity - 1:+,.0%})",
            f"**{findings['tokens_recovered']:.1%}**",
            findings["strongest"],
        )
        for depth, name, perplexity, findings in points
    ]
    header = ("blocks at each end", "defence", "perplexity", "tokens recovered", "strongest attack")
    return f"{running.table(header, rows)}\n\nThe best blind guess gets {points[0].findings['blind_guess']:.1%}."


def _plot(points: list[Point], path: Path) -> None:
    with running.figure(path, height=4) as axes:
        for (depth, name, perplexity, findings), marker in zip(points, "o^sDv<>PX*", strict=True):
            axes.scatter(
                perplexity, 100 * findings["tokens_recovered"], marker=marker, label=f"{name}; blocks: {depth}"
            )
        axes.axhline(100 * points[0].findings["blind_guess"], color="#999", linestyle=":", label="blind guess")
        axes.set(xscale="log", xlabel="held-out perplexity", ylabel="tokens recovered, %", ylim=(0, 105))
        axes.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
