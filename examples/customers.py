"""Writes a made-up bank's table, a made-up insurer's, and a job for them: python -m examples.customers FOLDER"""

import csv
import sys
from pathlib import Path
from typing import Any

import numpy as np

JOB = """\
model: {family: scorecard}
owners:
  bank: {train: bank.csv, id: customer, labels: default}
  insurer: {train: insurer.csv, id: ID}
federation: {by: columns}
data: {eval_fraction: 0.2}
"""


def tables(count: int, seed: int = 0) -> tuple[dict[str, Any], dict[str, Any]]:
    """Both describe the same people, row by row. Whether one defaults follows mostly from the insurer's columns."""
    rng = np.random.default_rng(seed)
    ids = np.array([f"{number:07}" for number in rng.choice(10**7, count, replace=False)])
    income, age = rng.lognormal(10.5, 0.5, count).round(2), rng.integers(18, 80, count)
    housing = rng.choice(["owner", "tenant", "with family"], count, p=[0.5, 0.4, 0.1])
    late, premium = rng.poisson(0.8, count), rng.gamma(4, 150, count).round(2)
    policy = rng.choice(["car", "home", "life", "travel"], count)
    risk = -2.4 - 0.7 * np.log(income / 36_000) + 0.6 * (age < 25) + 0.4 * (housing == "tenant")
    risk += 0.9 * late - 0.8 * (policy == "life") + 25 * premium / income - 0.5
    default = np.where(rng.logistic(size=count) < risk, "yes", "no")
    known_income = np.where(rng.random(count) < 0.05, "", income.astype(str))
    return (
        {"customer": ids, "income": known_income, "age": age, "housing": housing, "default": default},
        {"ID": ids, "late payments": late, "premium": premium, "policy": policy},
    )


def further_columns(count: int) -> dict[str, Any]:
    """More of the insurer's, which have nothing to do with a default."""
    rng = np.random.default_rng(1)
    return {
        "claims": rng.poisson(0.6, count),
        "years insured": rng.integers(0, 30, count),
        "sum insured": rng.lognormal(11, 0.8, count).round(-2),
        "excess": rng.choice([0, 150, 300, 500, 1000], count),
        "channel": rng.choice(["agent", "broker", "online", "phone"], count),
        "region": rng.choice(["north", "east", "south", "west", "islands"], count),
        "pays": rng.choice(["monthly", "quarterly", "yearly"], count),
    }


def write(path: Path, columns: dict[str, Any], rows: np.ndarray) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([list(columns), *zip(*(column[rows] for column in columns.values()), strict=True)])


def main(folder: Path, count: int = 12_000) -> None:
    """Each knows about five in six of the people, in its own order."""
    folder.mkdir(parents=True, exist_ok=True)
    bank, insurer = tables(count)
    for seed, (name, columns) in enumerate({"bank": bank, "insurer": insurer | further_columns(count)}.items()):
        write(folder / f"{name}.csv", columns, np.random.default_rng(seed).permutation(count)[: count * 5 // 6])
    (folder / "job.yaml").write_text(JOB, encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1] if sys.argv[1:] else "customers"))
