"""How time and each party's peak memory follow the corpus, the batch and the depth."""

from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import running, shape
from benchmarks.running import PARTIES
from splitfl.job.load import read_file

_STEPS = 6
_HEADER = ("job", "seconds a step", *(f"{role}, MiB" for role in PARTIES), "KB a step between the ends")


def _row(name: str, outcome: running.Outcome, warm: int, unit: float | None = None) -> list[str]:
    seconds = float(np.median([step.seconds for step in outcome.steps[warm:]]))
    peaks = [f"{outcome.peaks[role]:,.0f}" for role in PARTIES]
    ratio = f" ({seconds / unit:.1f} times)" if unit else ""
    return [name, f"{seconds:.2f}{ratio}", *peaks, f"{outcome.bytes_between('embedding', 'head') / 1000:,.0f}"]


def growth(_: Path | None) -> str:
    rows = []
    with running.scratch() as folder:
        np.save(folder / "small.npy", ids := np.resize(shape.rows(1000), 10**7))
        np.save(folder / "large.npy", np.tile(ids, 10))
        base = shape.job(folder, _STEPS) | {"data.train": str(folder / "small.npy"), "train.micro_batches": 4}
        changes: dict[str, dict[str, Any]] = {
            "10 times the corpus": {"data.train": str(folder / "large.npy")},
            "10 times the batch, in 40 micro-batches": {
                "train.batch_size": 10 * shape.BATCH,
                "train.micro_batches": 40,
            },
            "10 times the backbone's depth": {"model.num_layers": 10 * (shape.LAYERS - 1) + 1},
        }
        for engine in ("mindspore", "torch"):
            first = running.launch(folder / engine, base | running.on(engine))
            rows.append(_row(f"{engine}, 10 million tokens", first, 2))
            unit = float(np.median([step.seconds for step in first.steps[2:]]))
            for index, (name, change) in enumerate(changes.items()):
                outcome = running.launch(folder / f"{engine}-{index}", base | running.on(engine) | change)
                rows.append(_row(name, outcome, 2, unit))
    return running.table(_HEADER, rows)


def large(_: Path | None) -> str:
    with running.scratch() as folder:
        np.save(folder / "ids.npy", np.resize(shape.rows(30), 3 * 1024 + 1))
        job = read_file(Path(__file__).parents[1] / "configs" / "pangu-350m.yaml") | {
            "data.train": str(folder / "ids.npy"),
            "data.eval": None,
            "train.steps": 3,
            "train.batch_size": 1,
            "train.micro_batches": 1,
        }
        return running.table(_HEADER, [_row("PanGu-350M", running.launch(folder / "run", job), 1)])
