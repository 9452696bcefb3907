"""Owners with different columns: the model's quality, what leaks of the labels, and the speed of both phases."""

import csv
import gzip
import json
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from sklearn import datasets
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.metrics import roc_auc_score

import splitfl
from benchmarks import running
from benchmarks.owners import SHARED
from examples import customers

JOB: dict[str, Any] = {"model.family": "tabular", "federation.by": "columns", "owners.bank.labels": "label"}


class Split(NamedTuple):
    """The bank has the first `bank_columns`, and the labels."""

    features: np.ndarray
    labels: np.ndarray
    bank_columns: int
    is_regression: bool = False

    @property
    def held_out(self) -> np.ndarray:
        return np.arange(1, len(self.labels) + 1) % 5 == 0

    def write(self, folder: Path, overlap: float = 1.0) -> dict[str, Any]:
        """Each owner has that share of the training rows, and its file is shuffled."""
        folder.mkdir()
        rng, job, cut = np.random.default_rng(0), dict(JOB), self.bank_columns
        ids = {"id": np.char.add("C", np.arange(len(self.labels)).astype(str))}
        columns = [(f"x{index:02}", column) for index, column in enumerate(self.features.T)]
        for owner, table in (("bank", dict(columns[:cut], label=self.labels)), ("insurer", dict(columns[cut:]))):
            known = ~self.held_out & (rng.random(len(self.labels)) < overlap)
            for key, rows in (("train", known), ("eval", self.held_out)):
                customers.write(
                    path := folder / f"{owner}-{key}.csv", ids | table, rng.permutation(np.flatnonzero(rows))
                )
                job |= {f"owners.{owner}.{key}": str(path), f"owners.{owner}.id": "id"}
        return job

    def pooled_trees(self) -> float:
        kind, held = (
            HistGradientBoostingRegressor if self.is_regression else HistGradientBoostingClassifier,
            self.held_out,
        )
        trees = kind(early_stopping=True, random_state=0).fit(self.features[~held], self.labels[~held])
        if self.is_regression:
            return float(np.sqrt(np.mean((trees.predict(self.features[held]) - self.labels[held]) ** 2)))
        scores = trees.predict_proba(self.features[held])
        return roc_auc_score(self.labels[held], scores[:, 1] if scores.shape[1] == 2 else scores, multi_class="ovr")


def credit(rows: int = 30_000) -> Split:
    """Repeated, if more `rows` are asked for than it has."""
    with gzip.open(SHARED / "credit-default" / "credit.csv.gz", "rt") as file:
        table = np.array(list(csv.reader(file))[1:], float).astype(np.int64)
    table = table[np.arange(rows) % len(table)]
    return Split(table[:, 1:-1], table[:, -1], 5)


def _bundled() -> Iterator[tuple[str, Split]]:
    for name in ("breast_cancer", "digits", "wine", "diabetes"):
        features, labels = getattr(datasets, f"load_{name}")(return_X_y=True)
        yield name.replace("_", " "), Split(features, labels, features.shape[1] // 3, name == "diabetes")


def quality(_: Path | None) -> str:
    rows = []
    with running.scratch() as folder:
        for name, split in _bundled():
            job, key = split.write(folder / name), "rmse" if split.is_regression else "auc"
            plain, defended = (
                splitfl.train(job, {"privacy.labels": on}, out=folder / f"{name} {on}") for on in (False, True)
            )
            alone = json.loads((plain.path / "comparison.json").read_text())["alone"]
            figures = alone[key], plain.evaluations[-1][key], defended.evaluations[-1][key], split.pooled_trees()
            shown = (f"{figure:.{1 if split.is_regression else 3}f}" for figure in figures)
            rows.append([name, f"{len(split.labels):,}", key.upper(), *shown])
    return running.table(
        ("table", "rows", "figure", "the bank alone", "`privacy.labels: false`", "the default", "pooled trees"), rows
    )


def leakage(_: Path | None) -> str:
    defences: dict[str, dict[str, Any]] = {
        "`privacy.labels: false`": {"privacy.labels": False},
        "that, and `privacy.gradients: {clip: 0.1, noise: 4}`": {
            "privacy.labels": False,
            "privacy.gradients": {"clip": 0.1, "noise": 4},
        },
        "the default": {},
    }
    rows = []
    with running.scratch() as folder:
        job = credit().write(folder / "data", overlap=0.9)
        for number, (name, settings) in enumerate(defences.items()):
            began, run = time.monotonic(), folder / f"run-{number}"
            auc, seconds = running.launch(run, job | settings).evaluations[-1].auc, time.monotonic() - began
            subprocess.run([sys.executable, "-m", "splitfl", "audit", run], check=True, capture_output=True)
            found = json.loads((run / "audit.json").read_text())
            activations, columns = (
                max(found["partners"]["insurer"][key].values()) for key in ("activations", "columns")
            )
            leaks = f"{found['label_leak_auc']:.3f}", f"{activations:.3f} ({columns:.3f})"
            rows.append([name, f"{seconds:.0f}", f"{auc:.4f}", *leaks])
    header = (
        "defence",
        "seconds",
        "held-out AUC",
        "labels from the gradients",
        "from the activations (the columns alone)",
    )
    return running.table(header, rows)


def speed(_: Path | None) -> str:
    rows = []
    with running.scratch() as folder:
        for count, engine in ((100_000, "torch"), (100_000, "mindspore"), (1_000_000, "mindspore")):
            job = credit(count * 5 // 4).write(folder / f"{engine} {count}") | running.on(engine)
            job |= {"owners.bank.eval": None, "owners.insurer.eval": None, "train.steps": 50}
            began, run = time.monotonic(), folder / f"run-{engine}-{count}"
            steps, _evaluations, peaks = running.launch(run, job)
            epoch = sum(step.seconds for step in steps[1:]) / sum(step.tokens for step in steps[1:]) * 100_000
            before = time.monotonic() - began - sum(step.seconds for step in steps)
            rows.append([f"{count:,}", engine, f"{before:.0f}", f"{max(peaks.values()):.0f}", f"{epoch:.2f}"])
    header = (
        "ids at each owner",
        "engine",
        "seconds, all but training",
        "largest process, MiB",
        "seconds for 100,000 rows",
    )
    return running.table(header, rows)
