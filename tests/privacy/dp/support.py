"""Small jobs under DP-SGD, and taps on what they draw."""

import csv
import json
import threading

import numpy as np

from splitfl.privacy.dp import accounting, mechanism
from tests.support.hub import on
from tests.support.jobs import Run

OWNERS = ("east", "north", "south")
# The first moment is then the last step's gradient.
PLAIN = {
    "optimizer.betas": [0, 0.95],
    "optimizer.clip_norm": None,
    "optimizer.warmup_steps": 0,
    "optimizer.ema_decay": 0,
    "optimizer.lr": 0.02,
    "train.eval_every": 0,
    "train.checkpoint_every": 1,
    "train.keep_checkpoints": 10,
    "timeouts.wait": 60,
}


def write_table(path, rows, seed=0, more=()):
    rng = np.random.default_rng(seed)
    ages, towns = rng.uniform(18, 90, rows).round(3), rng.choice(["leeds", "york", "hull"], rows)
    labels = np.where((ages > 50) ^ (towns == "york"), "yes", "no")
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("age", "town", "labels"), *zip(ages, towns, labels, strict=True), *more])
    return str(path)


def table_job(folder, rows=80, owners=()):
    job = PLAIN | on("torch") | {"model.family": "tabular", "model.hidden_size": 16, "privacy.dp.epsilon": 2}
    job |= {"train.batch_size": 20, "train.micro_batches": 2, "train.steps": 4}
    if not owners:
        return job | {"data.train": write_table(folder / "rows.csv", rows)}
    files = {name: write_table(folder / f"{name}.csv", rows - 16 * n, n) for n, name in enumerate(owners)}
    return job | {f"owners.{name}.train": path for name, path in files.items()}


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def fixed_noise(monkeypatch, noise):
    """In clip norms. It spares a test the accountant."""
    monkeypatch.setattr(accounting, "_least_noise", lambda *_: float(noise))
    monkeypatch.setattr(accounting, "_epsilon", lambda noise, rate, batches, *_: batches / 100)


def tap_samples(monkeypatch):
    """By party: the places that it has drawn, in order."""
    drawn, sample = {}, mechanism.sample

    def tapped(*arguments):
        places = sample(*arguments)
        drawn.setdefault(threading.current_thread().name, []).append(places)
        return places

    monkeypatch.setattr(mechanism, "sample", tapped)
    return drawn


def gradients(run: Run, step=None, roles=None):
    moments = run.tensors("optimizer", step, roles)
    return {name.removeprefix("m."): array for name, array in moments.items() if name.startswith("m.")}


def ledger(run: Run, head="head"):
    return [json.loads(line) for line in (run.path / head / "dp-ledger.jsonl").read_text().splitlines()]


def with_secrets(folder, *parties):
    """A run's folder whose parties have their secrets already, so that two runs draw alike."""
    for party in parties:
        (folder / party).mkdir(parents=True)
        (folder / party / "secret").write_bytes(party.encode().ljust(32))
    return folder
