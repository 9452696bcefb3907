"""What a narrow cut costs a text classifier in accuracy, and how much of the text the audit still recovers."""

import sys
from pathlib import Path
from typing import Any

from benchmarks import running, tuning

MODEL, STEPS, WARM_STEPS = "sentence-transformers/all-MiniLM-L6-v2", 624, 468
# Together, the warm-up and the run take as many steps as the job without a defence.
_WARM = {
    "privacy.warmup_steps": WARM_STEPS,
    "train.steps": STEPS - WARM_STEPS,
    "optimizer.decay_steps": STEPS - WARM_STEPS,
}
SETTINGS: list[tuple[str, dict[str, Any]]] = [
    ("a vector for each token", {}),
    ("64 numbers, after four blocks", _WARM | {"privacy.narrow": 64, "model.embedding_blocks": 4}),
    ("32 numbers", _WARM | {"privacy.narrow": 32}),
    ("8 numbers", _WARM | {"privacy.narrow": 8}),
    ("32 signs", _WARM | {"privacy.narrow": 32, "privacy.embedding_dp": {}}),
]


def attempt(name: str, settings: dict[str, Any]) -> tuple[float, dict[str, Any]]:
    data = tuning.wikitext().parent / "banking77"
    job = {"model.pretrained": MODEL, "model.task": "text-classification", "model.embedding_blocks": 2}
    job |= {"data.train": str(data / "train.csv"), "data.eval": str(data / "test.csv"), "data.labels": "category"}
    job["data.seq_length"] = 32
    steps = {"train.steps": STEPS, "train.batch_size": 32, "train.eval_every": 0, "train.checkpoint_every": 0}
    rates = {"optimizer.lr": 4e-4, "optimizer.decay_steps": STEPS, "optimizer.warmup_steps": 30}
    with running.scratch() as folder:
        outcome, findings = running.audited(folder / "run", job | steps | rates | settings, "--tokens=8192")
    print(name, [line.accuracy for line in outcome.evaluations], file=sys.stderr)
    return outcome.evaluations[-1].accuracy or 0.0, findings


def measure(_: Path | None) -> str:
    found = running.side_by_side(attempt, SETTINGS)
    rows = [
        [
            name,
            f"{accuracy:.1%} ({100 * (accuracy - found[0][0]):+.1f})",
            f"{(share := findings['recovered']):.1%} ({100 * (share - findings['blind_guess']):+.1f})",
            f"{findings['blind_guess']:.1%}",
            f"{alone:.1%}" if (alone := findings["attacks"].get("the class alone")) else "",
            f"{findings['secrets_recovered']:.0%}",
        ]
        for (name, _), (accuracy, findings) in zip(SETTINGS, found, strict=True)
    ]
    header = ("sent for each text", "accuracy", "tokens recovered", "blind guess", "from the class alone", "secrets")
    return running.table(header, rows)
