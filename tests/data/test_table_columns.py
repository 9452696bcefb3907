"""A table's columns are those of all its records and files, and each is read or named."""

import json
import random
import tracemalloc

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from splitfl.core.errors import InputError
from tests.data.table_support import FIELD_INPUTS, features, inputs, open_table, write_csv


def save(path, records, rng):
    """With the columns in any order. JSON leaves out empty keys at random."""
    names = sorted({name for record in records for name in record})
    rng.shuffle(names)
    columns = {name: [record.get(name) for record in records] for name in names}
    if path.suffix == ".csv":
        write_csv(path, columns)
    elif path.suffix == ".parquet":
        pq.write_table(pa.table(columns), path)
    elif path.suffix == ".xlsx":
        book = openpyxl.Workbook()
        for row in (names, *zip(*columns.values(), strict=True)):
            book.active.append(row)
        book.save(path)
    else:
        keys = [[key for key in rng.sample(names, len(names)) if key in one or rng.random() < 0.3] for one in records]
        lines = [json.dumps({key: one.get(key) for key in own}) for one, own in zip(records, keys, strict=True)]
        path.write_text("\n".join(lines) if path.suffix == ".jsonl" else f"[{','.join(lines)}]")
    return path


def made_up(rng, count):
    for number in range(count):
        cells = {
            "amount": round(rng.uniform(-50, 900), 2),
            "code": rng.choice(["007", "07", "7"]),
            "opened": f"2024-0{rng.randint(1, 9)}-{rng.randint(10, 28)}",
            "member": rng.random() < 0.5,
            "country": rng.choice(["NA", "ZA"]),
        }
        cells = {name: cell for name, cell in cells.items() if rng.random() < 0.7}
        cells |= {"rare": number} if number % 20 == 7 else {}
        yield {"id": f"C{number}", "default": rng.choice(["yes", "no"]), **cells}


@pytest.mark.parametrize("seed", range(3))
def test_the_same_records_give_the_same_batches_and_identities_in_every_format(tmp_path, seed):
    rng = random.Random(seed)
    records, found = list(made_up(rng, 60)), []
    for suffix in (".csv", ".jsonl", ".json", ".parquet", ".xlsx"):
        path = save(tmp_path / f"table{suffix}", records, rng)
        ends = [
            open_table(path, party, id=None, types={"id": "ignore"}, eval_fraction=0.2)
            for party in ("embedding", "head")
        ]
        identities = [end.identities("data.train", end.before_hold_out["data.train"]) for end in ends]
        assert identities[0] == identities[1] and len(set(identities[0])) == 60
        found.append([identities[0], *(inputs(end, key) for end in ends for key in ("data.train", "data.eval"))])
    assert all(one == found[0] for one in found)


@pytest.mark.parametrize("party", ["embedding", "head"])
def test_a_held_out_file_takes_from_training_only_rows_with_the_same_id_and_cells(tmp_path, party):
    (tmp_path / "train.csv").write_text("id,x,default\na,1.50,yes\nb,2,no\nc,3,yes\nd,4,no\ne,5,yes\n")
    records = [{"x": 1.5, "id": "A", "default": "yes"}, {"id": "z", "x": 2, "default": "no"}]
    (tmp_path / "eval.json").write_text(json.dumps([*records, {"id": "c", "x": 4, "default": "yes"}]))
    dataset = open_table(tmp_path / "train.csv", party, eval=tmp_path / "eval.json")
    assert dataset.kept["data.train"].tolist() == [1, 2, 3, 4]


def test_without_ids_a_row_and_its_copies_are_held_out_together(tmp_path):
    path = write_csv(tmp_path / "t.csv", {"x": [*range(21)] * 2, "default": ["yes", "no", "no"] * 14})
    kept = open_table(path, "head", id=None, eval_fraction=0.25).kept
    assert len(kept["data.eval"]) and not set(kept["data.train"] % 21) & set(kept["data.eval"] % 21)


def test_a_key_that_the_first_record_lacks_is_a_feature():
    path = FIELD_INPUTS / "first-lacks-key.jsonl"
    incomes = [one["income"] for one in map(json.loads, path.read_text().splitlines()) if "income" in one]
    edges = features(open_table(path))["income"]["edges"]
    assert [edges[0], edges[-1]] == [min(incomes), max(incomes)]


def test_json_may_lack_a_column_of_other_files_and_a_header_may_not(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"id": 1, "default": "no"}\n{"ID": 2, "Default": "no"}\n')
    (tmp_path / "b.csv").write_text("id,x,default\n3,5,yes\n4,7,no\n")
    assert features(open_table(tmp_path))["x"]["empty"] == 0.5
    (tmp_path / "c.csv").write_text("id,default\n5,yes\n")
    with pytest.raises(InputError, match=r"c\.csv has no column x, which .*b\.csv has"):
        open_table(tmp_path)


def test_columns_that_are_left_out_are_named(tmp_path):
    path = write_csv(tmp_path / "t.csv", {"id": "ab", "Age": "12", "Name": "pq", "Note": "rs", "default": "01"})
    lines = open_table(path, features=["age", "name"], types={"name": "ignore"}).columns()
    assert lines[1:] == [
        "Name  not used: data.types says to ignore it",
        "Note  not used: data.features does not list it",
    ]


def test_a_column_that_only_a_held_out_file_has_is_named(tmp_path):
    train = write_csv(tmp_path / "train.csv", {"id": "ab", "x": "12", "default": "01"})
    held_out = write_csv(tmp_path / "eval.csv", {"id": "cd", "x": "12", "Extra": "pq", "default": "01"})
    assert open_table(train, eval=held_out).warnings == [f"{held_out}: this column is not used: Extra"]


def test_a_rare_keys_cells_reach_their_own_rows(tmp_path):
    records = [{"id": n, "default": n % 2} | ({"x": n} if n in (3, 50) else {}) for n in range(100)]
    (tmp_path / "t.json").write_text(json.dumps(records))
    expected = [{3: [-0.5, -0.98], 50: [0.5, -0.98]}.get(n, [0, 0.02]) for n in range(100)]
    assert np.allclose(inputs(open_table(tmp_path / "t.json")), expected, atol=1e-6)


@pytest.mark.parametrize(
    "cells",
    [lambda n: {f"key{n % 500}": n}, lambda n: {f"key{k}": "\U0001f600" * 100 if n == 0 else n % 9 for k in range(8)}],
    ids=["sparse keys", "one long cell"],
)
def test_memory_follows_the_files_size(tmp_path, cells):
    path = tmp_path / "t.jsonl"
    path.write_text("".join(json.dumps({"id": n, "default": n % 2} | cells(n)) + "\n" for n in range(8000)))
    tracemalloc.start()
    try:
        open_table(path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8e6 + 10 * path.stat().st_size
