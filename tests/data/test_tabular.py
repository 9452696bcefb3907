"""From a table's files to a network's inputs."""

import math

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from splitfl.core.errors import InputError
from splitfl.data.tabular import numbers
from splitfl.data.tabular.dataset import Tabular
from splitfl.job.load import build
from splitfl.job.resolved import resolve

ROWS = [
    ("001", 1234.5, 12000, "red", 0.125),
    ("002", None, 913, "blue", 0.5),
    ("003", -7.25, 1500000, "red", 0.25),
    ("004", 80.0, 3913, None, 1.0),
    ("005", 1234.5, 7, "blue", 0.75),
    ("006", 0.5, 20000, None, 0.5),
]
NAMES = ("id", "amount", "limit", "colour", "share")
CLEAN = "id,amount,limit,colour,share\n" + "".join(
    ",".join("" if c is None else str(c) for c in row) + "\n" for row in ROWS
)
GERMAN = (
    "\ufeffKunden 2026;;;;\r\n\r\nID;Amount;Limit;Colour;Share\r\n001;1.234,50 €;12.000;Red;12,5%\r\n"
    "002;N/A;913;blue;50%\r\n"
    "003;-7,25 €;1.500.000;RED ;25%\r\n;;;;\r\n004;80,00 €;3.913;#N/A;100%\r\n"
    "005;1.234,50 €;7;Blue;75%\r\n006;0,50 €;20.000;;50%\r\n"
)
AMERICAN = (
    'share,id,amount,limit,colour\n.125,001,"$1,234.50","12,000",red\n.5,002,-,913,blue\n.25,003,($7.25),"1,500,000",red\n'
    '1,004,$80.00,"3,913"\n.75,005,"$1,234.50",7,blue\n5E-01,006,$0.50,"20,000",n/a\n'
)


def read(path, party="embedding", **data):
    settings = {"data.train": str(path), "data.id": "id", "data.labels": "share", "data.shuffle": False}
    config = build(
        {"model.family": "tabular", "train.batch_size": 6} | settings | {f"data.{k}": v for k, v in data.items()}
    )
    (dataset := Tabular(resolve(config, party), path.parent, None)).keep()
    return dataset


def written(folder, text, name="table.csv"):
    (folder / name).write_bytes(text.encode())
    return folder / name


def first_batch(path, party):
    (array,) = read(path, party).training_batch(1).arrays.values()
    return array.tolist()


@pytest.mark.parametrize("party", ["embedding", "head"])
@pytest.mark.parametrize(
    "kind", [GERMAN, AMERICAN, "parquet", "two files"], ids=["german", "american", "parquet", "two"]
)
def test_a_table_gives_the_same_however_it_was_saved(tmp_path, kind, party):
    if kind == "parquet":
        pq.write_table(pa.table(dict(zip(NAMES, zip(*ROWS, strict=True), strict=True))), path := tmp_path / "t.parquet")
    elif kind == "two files":
        (path := tmp_path / "parts").mkdir()
        written(path, "".join(GERMAN.splitlines(True)[:6]), "a.csv")
        written(path, "".join(CLEAN.splitlines(True)[index] for index in (0, 4, 5, 6)), "b.csv")
    else:
        path = written(tmp_path, kind, "odd.csv")
    assert first_batch(path, party) == first_batch(written(tmp_path, CLEAN), party)


@pytest.mark.parametrize(
    ("text", "mark", "value"),
    [
        ("1 234,5", ",", 1234.5),
        ("1'234.5", ".", 1234.5),
        ("12,34,567", ".", 1234567),
        ("1,5e3", ",", 1500),
    ],
)
def test_numbers_are_read_in_their_styles(text, mark, value):
    assert numbers.parse(text, mark) == value


@pytest.mark.parametrize("text", ["1,23", "1.2.3", "inf", "1e999", "²", "-", "e5", "1_000", "2026-13-01"])
def test_other_text_is_no_number(text):
    assert math.isnan(numbers.parse(text, "."))


def test_a_mark_that_nothing_settles_is_asked_for(tmp_path):
    path = written(tmp_path, "id;x;share\n1;1.200;a\n2;913;b\n")
    with pytest.raises(InputError, match=r"'1\.200' in the column x may have .* set data\.decimal"):
        read(path)
    assert ["from 913 to 1200" in read(path, decimal=mark).columns()[0] for mark in ",."] == [True, False]


def test_inputs_are_centred_bins_and_categories_and_what_is_unknown_is_zero(tmp_path):
    train = written(tmp_path, "id,c,x,share\n1,a,0,p\n2,a,10,p\n3,b,30,q\n4,b,,q\n")
    held_out = written(tmp_path, "id,c,x,share\n5,B,20,p\n6,new,,p\n7,a,1e9,p\n8,,soon,p\n", "eval.csv")
    dataset = read(train, eval=str(held_out))
    means = [0.5, 0.5, 2 / 3, 1 / 3, 0.25]
    expected = np.array([[0, 1, 1, 0.5, 0], [*means[:4], 1], [1, 0, 1, 1, 0], [*means[:4], 1]]) - means
    assert dataset.evaluation_batch(0, 4).arrays["features"] == pytest.approx(expected, abs=1e-6)
    assert f"1 cells of x, such as 'soon' in {held_out}, line 5" in "".join(dataset.warnings)


def test_held_out_rows_have_no_part_in_the_preprocessing(tmp_path):
    rows = "".join(f"{n},{n},{n % 2}\n" for n in range(1, 20))
    assert "from 1 to 19," in read(written(tmp_path, f"id,x,share\n0,-999,0\n{rows}"), eval_fraction=0.05).columns()[0]


def test_an_owner_can_override_what_was_inferred(tmp_path):
    path = written(tmp_path, CLEAN)
    shown = read(path, types={"Amount": "category", "colour": "ignore"}).columns()
    assert [line.split()[:2] for line in shown] == [["amount", "category,"], ["limit", "number"], ["colour", "not"]]
    assert [line.split()[1] for line in read(path, features=["limit"]).columns()] == ["number", "not", "not"]
    assert read(path, "head").labels.is_regression
    assert read(path, "head", types={"share": "category"}).labels.classes == ("0.125", "0.25", "0.5", "0.75", "1")
    with pytest.raises(InputError, match=r"has no column color, only id, amount, .*; check data\.types"):
        read(path, types={"color": "number"})


def test_rows_without_a_label_are_dropped_and_counted(tmp_path):
    dataset = read(written(tmp_path, "id,x,share\n1,1,10\n2,2,N/A\n3,3,9\n4,3,10.0\n"), "head")
    assert dataset.rows("data.train") == 3 and dataset.labels.classes == ("9", "10")
    assert "1 rows have no label, and are dropped" in dataset.warnings[0] and "line 3" in dataset.warnings[0]


def test_each_epoch_takes_every_row_once(tmp_path):
    path = written(tmp_path, "id,share\n" + "".join(f"{n},c{n}\n" for n in range(4)))
    dataset = read(path, "head", shuffle=True)
    epochs = np.concatenate([dataset.training_batch(step).arrays["labels"] for step in range(1, 9)]).reshape(-1, 4)
    assert (np.sort(epochs) == range(4)).all() and len(np.unique(epochs, axis=0)) > 4


def test_a_column_that_is_mostly_zero_keeps_its_bins_for_the_rest(tmp_path):
    rows = "".join(f"{n},{0 if n > 60 else n**3},{n % 2}\n" for n in range(1, 1000))
    assert "16 bins" in read(written(tmp_path, f"id,claims,share\n{rows}")).columns()[0]


def test_a_file_that_shows_no_decimal_mark_is_read_as_training_was(tmp_path):
    train = written(tmp_path, 'id,x,share\n1,"0,5",p\n2,"2,5",q\n')
    dataset = read(train, eval=str(written(tmp_path, 'id,x,share\n3,"1,500",p\n', "eval.csv")))
    assert dataset.evaluation_batch(0, 1).arrays["features"].tolist() == [[0]]


def test_a_held_out_column_that_is_new_to_the_model_is_named(tmp_path):
    train = written(tmp_path, "id,c,share\n" + "".join(f"{n},c{n % 2},{n % 2}\n" for n in range(1, 9)))
    dataset = read(train, eval=str(written(tmp_path, "id,c,share\n9,other,1\n", "eval.csv")))
    assert "100% of c is empty or new" in dataset.warnings[0]
