"""Writes tests/fixtures/release-2-tables: a run on a table that today's reader reads otherwise. Run it with the
commit 0570638 on PYTHONPATH:

    python make_release_2_tables.py FOLDER
"""

import csv
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import record

FIELD_INPUTS = Path(__file__).parents[1] / "fixtures" / "field-inputs" / "tables"
ODD = ("codes-007", "codes-icd-v", "country-na", "dash-zero", "missing-sql-n", "trailing-minus", "us-date", "sas-date")
NAME = "odd"


def odd_records():
    """The first lacks a key, one label is misspelt, some are -1, and two dates do not show their order."""
    tables = {name: list(csv.reader((FIELD_INPUTS / f"{name}.csv").open()))[1:] for name in ODD}
    for row, first in enumerate(tables[ODD[0]]):
        cells = {name: rows[row][2] for name, rows in tables.items()}
        cells |= {"doubtful": f"01/0{row % 3 + 2}/2024", "seen": f"2020-03-{row % 28 + 1:02}T10:00:00+02:00"}
        cells |= {"income": 1000.5 + row} if row else {}
        yield {"id": first[0], **cells, "default": {1: "Y", 5: "-1", 9: "-1"}.get(row, first[3])}


def make(folder):
    folder.mkdir()
    (folder / "odd.jsonl").write_text("".join(json.dumps(one) + "\n" for one in odd_records()))
    job = {f"parties.{name}.engine": "torch" for name in ("embedding", "backbone", "head")}
    job |= {"model.family": "tabular", "model.hidden_size": 4, "train.batch_size": 16, "train.keep_checkpoints": 1}
    job |= {"data.train": str(folder / "odd.jsonl"), "data.id": "id", "data.labels": "default"}
    (folder / "jobs.json").write_text(json.dumps({NAME: job | {"data.eval_fraction": 0.25}}, indent=1) + "\n")
    record.train(NAME, folder, record.STORED_STEPS)
    with tempfile.TemporaryDirectory() as scratch:
        run = shutil.copytree(folder / "runs" / NAME, Path(scratch) / NAME)
        arguments = ["predict", run, "--data", folder / "odd.jsonl", "--to", folder / "predictions.csv"]
        subprocess.run([sys.executable, "-m", "splitfl", *arguments], check=True)
    for path in [*folder.rglob("cache"), *folder.rglob("tensorboard")]:
        shutil.rmtree(path)
    for path in [*folder.rglob("*.lock"), *folder.rglob("*.log")]:
        path.unlink()
    record.replace(folder, str(folder), f"/{folder.name}")
    (folder / "expected.json").write_text(json.dumps(record.use(folder), indent=1) + "\n")


if __name__ == "__main__":
    make(Path(sys.argv[1]).absolute())
