"""Opens a table as one party of a tabular job does."""

import csv
import json

import numpy as np

from splitfl.data.tabular.dataset import Tabular
from splitfl.job.load import build
from splitfl.job.resolved import Mode, resolve
from tests.support.jobs import ROOT

FIELD_INPUTS = ROOT / "tests" / "fixtures" / "field-inputs" / "tables"


def open_table(path, party="embedding", mode=None, state=None, **data):
    data = {"train": path, "id": "id", "labels": "default", "shuffle": False} | data
    data |= {key: str(data[key]) for key in ("train", "eval") if key in data}
    config = build({"model.family": "tabular"} | {f"data.{key}": value for key, value in data.items()})
    dataset = Tabular(resolve(config, party, mode), path.parent, state)
    dataset.keep()
    return dataset


def state_of(dataset):
    return dataset.data_state() | dataset.kept_data_state()


def scored(train, path, **data):
    """The inputs that `predict` makes of a file, after training on another."""
    dataset = open_table(train, mode=Mode.PREDICT, state=state_of(open_table(train)), eval=path, **data)
    return inputs(dataset, "data.eval")


def features(dataset):
    return json.loads(dataset.kept_data_state()["preprocessing"])["features"]


def inputs(dataset, key="data.train"):
    (array,) = dataset.encode(key, np.arange(len(dataset.kept[key])), None).arrays.values()
    return array.tolist()


def write_csv(path, columns):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([list(columns), *zip(*columns.values(), strict=True)])
    return path


def column_of(folder, cells, name="table.csv"):
    """A table whose one feature is x."""
    rows = range(len(cells))
    return write_csv(folder / name, {"id": [f"{name}{n}" for n in rows], "x": cells, "default": [n % 2 for n in rows]})
