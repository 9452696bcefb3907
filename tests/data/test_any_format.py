"""The same records give the same batches in every format, whatever their columns' order and the keys they leave out."""

import csv
import gzip
import json
import tempfile
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from splitfl.job.load import build
from splitfl.job.resolved import resolve
from splitfl.tasks.registry import open_dataset
from tests.support.labelled import SEQ2SEQ, TAGS, TEXT, settings_for
from tests.support.releases import RELEASE_2

PICTURES = sorted(map(str, (RELEASE_2 / "image-classification" / "train").rglob("*.png")))
WORDS = st.sampled_from(["anna", "saw", "bob", "rome", "the", "red,", '"blue', "é", "a;"])
TEXTS = st.lists(WORDS, min_size=1, max_size=4).map(" ".join)
NAMES = st.sampled_from(["good", "bad"])


def tagged(words):
    return {"tokens": words, "ner_tags": ["B-PER" if word == "anna" else "O" for word in words]}


def rows(required, optional):
    return st.fixed_dictionaries(required, optional=optional | {"shift": st.integers(1, 3)})


def pretrained(task, **more):
    return settings_for(task, None) | more


TABLE = rows(
    {"age": st.integers(18, 90)},
    {
        "income": st.integers(-9999, 9999).map(lambda cents: cents / 100),
        "code": st.sampled_from(["007", "7", "V45.1"]),
        "opened": st.dates().filter(lambda day: day.year > 1900).map(str),
        "labels": NAMES,
    },
)
WHOLE_ROWS = [
    {"age": n, "income": n + 0.5, "code": "007", "opened": f"2026-01-0{n}", "labels": label}
    for n, label in ((1, "good"), (2, "bad"))
]
# Each task's settings, its party, its rows, and some that have every column and class.
TASKS = {
    "causal-lm": (
        {},
        "head",
        rows({"instruction": TEXTS, "output": TEXTS}, {"input": TEXTS, "system": TEXTS}),
        [{"instruction": "a", "output": "b"}],
    ),
    TEXT: (
        pretrained(TEXT),
        "head",
        rows({"question": TEXTS}, {"sentence": TEXTS, "label": NAMES}),
        [{"question": "a", "sentence": "the", "label": label} for label in ("good", "bad")],
    ),
    "text-regression": (
        pretrained(TEXT, **{"model.task": "text-regression"}),
        "head",
        rows({"text": TEXTS}, {"label": st.integers(-999, 999).map(lambda tenths: tenths / 10)}),
        [{"text": "a", "label": 0.5}],
    ),
    "multi-label-classification": (
        pretrained(TEXT, **{"model.task": "multi-label-classification"}),
        "head",
        rows({"text": TEXTS}, {"label": st.lists(NAMES, unique=True)}),
        [{"text": "a", "label": ["good", "bad"]}],
    ),
    TAGS: (pretrained(TAGS), "head", st.lists(WORDS, min_size=1, max_size=4).map(tagged), [tagged(["anna", "saw"])]),
    SEQ2SEQ: (
        pretrained(SEQ2SEQ),
        "head",
        rows({}, {"instruction": TEXTS, "input": TEXTS, "output": TEXTS}).filter(bool),
        [{"instruction": "a", "input": "the", "output": "red"}],
    ),
    "image-classification": (
        pretrained("image-classification"),
        "head",
        rows({"file_name": st.sampled_from(PICTURES)}, {"label": NAMES}),
        [{"file_name": PICTURES[0], "label": label} for label in ("good", "bad")],
    ),
    "tabular-features": ({"model.family": "tabular"}, "embedding", TABLE, WHOLE_ROWS),
    "tabular-labels": ({"model.family": "tabular"}, "head", TABLE, WHOLE_ROWS),
}


def flat(records, columns):
    """As a spreadsheet holds them."""
    cells = [[record.get(name) for name in columns] for record in records]
    return [columns, *([json.dumps(cell) if isinstance(cell, list) else cell for cell in row] for row in cells)]


def delimited(delimiter):
    def write(path, records, columns):
        with path.open("w", newline="", encoding="utf-8-sig") as file:
            csv.writer(file, delimiter=delimiter).writerows(flat(records, columns))

    return write


def as_lines(records, columns):
    return "".join(json.dumps({name: one[name] for name in columns if name in one}) + "\n" for one in records)


def as_workbook(path, records, columns):
    book = openpyxl.Workbook()
    for row in flat(records, columns):
        book.active.append(row)
    book.save(path)


def as_parquet(path, records, columns):
    pq.write_table(pa.table({name: [record.get(name) for record in records] for name in columns}), path)


WRITERS = {
    "a.jsonl": lambda path, *table: path.write_text(as_lines(*table)),
    "a.jsonl.gz": lambda path, *table: path.write_bytes(gzip.compress(as_lines(*table).encode())),
    "nulls.json": lambda path, records, columns: path.write_text(
        json.dumps([{name: record.get(name) for name in columns} for record in records])
    ),
    "commas.csv": delimited(","),
    "semicolons.csv": delimited(";"),
    "a.tsv": delimited("\t"),
    "a.xlsx": as_workbook,
    "a.parquet": as_parquet,
}


def batches(task, path):
    own, party, *_ = TASKS[task]
    config = build(own | {"data.train": str(path), "data.shuffle": False, "train.batch_size": 1})
    dataset = open_dataset(resolve(config, party), path.parent, None)
    found = [dataset.training_batch(step) for step in range(1, dataset.rows("data.train") + 1)]
    tensors = [batch.read(range(1)) | batch.targets(range(1), 1.0) for batch in found]
    return [{name: array.tolist() for name, array in one.items()} for one in tensors]


@pytest.mark.parametrize("task", TASKS)
@settings(max_examples=8)
@given(data=st.data())
def test_each_format_gives_the_same_batches(task, data):
    *_, row, whole = TASKS[task]
    records = data.draw(st.lists(row, min_size=3, max_size=6)) + whole
    names = sorted({name for record in records for name in record})
    found = {}
    with tempfile.TemporaryDirectory() as folder:
        for name, write in WRITERS.items():
            write(Path(folder, name), records, data.draw(st.permutations(names)))
            found[name] = batches(task, Path(folder, name))
    assert found["a.jsonl"]
    assert [name for name in found if found[name] != found["a.jsonl"]] == []
