"""Small jobs by columns. Each owner knows most of the people, in an order of its own."""

import csv
import shutil

import numpy as np

from examples import customers
from tests.support.hub import on

COUNT = 400
BANK, INSURER = customers.tables(COUNT)
# Long enough not to occur in random bytes by chance.
IDS = BANK["customer"] = INSURER["ID"] = np.char.add("cust-", BANK["customer"])
WIDE_INSURER = INSURER | customers.further_columns(COUNT)
TABLES = {"bank": BANK, "insurer": INSURER, "shop": {"id": IDS, "visits": np.arange(COUNT) % 7}}


def known_to(owner):
    return np.random.default_rng(list(TABLES).index(owner)).permutation(COUNT)[: COUNT * 9 // 10]


def shared_rows(owners):
    """In the order of their ids."""
    return sorted(set.intersection(*(set(known_to(owner)) for owner in owners)), key=IDS.__getitem__)


def by_columns(folder, owners=("bank", "insurer"), engine="torch"):
    """Each partner has a seed of its own, so that two runs are alike."""
    settings = on(engine) | {"model.family": "tabular", "federation.by": "columns", "model.hidden_size": 16}
    settings |= {"train.batch_size": 64, "train.steps": 7, "data.eval_fraction": 0.25, "timeouts.wait": 60}
    for owner in owners:
        customers.write(folder / f"{owner}.csv", TABLES[owner], known_to(owner))
        settings |= {
            f"owners.{owner}.train": str(folder / f"{owner}.csv"),
            f"owners.{owner}.id": next(iter(TABLES[owner])),
        }
    seeds = {f"parties.{owner}-embedding.seed": 0 for owner in owners if owner != "bank"}
    return settings | seeds | {"owners.bank.labels": "default"}


def unseeded(settings):
    """As a user's job is: each partner draws a secret."""
    return {key: value for key, value in settings.items() if not key.endswith("-embedding.seed")}


def read_csv(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def scorecard(folder, owners=("bank", "insurer")):
    """The insurer has columns enough for its scores to need no trust."""
    job = by_columns(folder, owners)
    customers.write(folder / "insurer.csv", WIDE_INSURER, known_to("insurer"))
    kept = {key: value for key, value in job.items() if key.startswith(("owners.", "data.")) or key.endswith(".seed")}
    return kept | {"model.family": "scorecard", "federation.by": "columns", "timeouts.wait": 60}


def split_into_sites(run, folder, partner="insurer"):
    """Each owner's folders, under its name."""
    shutil.copytree(run, folder / "bank")
    (folder / partner).mkdir()
    shutil.move(folder / "bank" / f"{partner}-embedding", folder / partner)
    return folder / "bank", folder / partner
