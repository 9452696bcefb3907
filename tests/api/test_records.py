"""Records in memory give what the same records give in a file."""

import datetime
import json
import shutil
import subprocess
import sys

import datasets
import numpy as np
import pandas as pd
import pytest
from PIL import Image

import splitfl
from splitfl.api.job import Job
from splitfl.job.load import build
from splitfl.job.resolved import resolve
from splitfl.planning.settling import settle
from splitfl.tasks.registry import described, open_dataset
from tests.support import columns, tasks
from tests.support.commands import command
from tests.support.hub import on
from tests.support.jobs import ROOT, assert_identical
from tests.support.text import FIELD_INPUTS, dataset_of, make_tokenizer, rows_of, write_records

TABLE = on("torch") | {"model.family": "tabular", "model.hidden_size": 8, "data.labels": "late", "data.id": "customer"}
TABLE |= {"train.steps": 2, "train.batch_size": 16, "data.eval_fraction": 0.25}


def copy_of(data, run):
    """The records of the file that a job reads in their place."""
    with Job([{"data.train": data}]).layers(run) as layers:
        (path,) = build(*layers).data.train
        return shutil.copy(path, run / "copy.jsonl")


def first_batch(settings, run):
    """The classes, and all that the two ends read of the first rows."""
    with Job([settings]).layers(run) as layers:
        config = described(settle(layers, run))
        embedding, head = (open_dataset(resolve(config, name), run, None) for name in ("embedding", "head"))
        inputs, targets = embedding.inputs("data.train", [0, 1, 2], None), head.targets("data.train", [0, 1, 2], None)
        return list(head.classes.names), inputs | targets


def loans(count=80):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "customer": [f"customer-{number}" for number in range(count)],
            "income": np.where(rng.random(count) < 0.2, np.nan, rng.lognormal(10, 1, count).round(2)),
            "children": pd.array([None if number % 7 == 0 else number % 4 for number in range(count)], "Int64"),
            "region": pd.Categorical(rng.choice(["north", "south", None], count)),
            "opened": pd.to_datetime(rng.integers(15_000, 19_000, count), unit="D").where(rng.random(count) < 0.9),
            "insured": rng.random(count) < 0.5,
            "late": rng.choice(["yes", "no"], count),
        }
    )
    return frame.set_index("customer")


@pytest.fixture(scope="module")
def table_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("table")
    loans().to_csv(folder / "loans.csv")
    return splitfl.train(TABLE, {"data.train": folder / "loans.csv"}, out=folder / "run")


def call(name, **arguments):
    return {
        "role": "assistant",
        "tool_calls": [{"type": "function", "function": {"name": name, "arguments": arguments}}],
    }


CHATS = [
    {"messages": [{"role": "user", "content": "Weather?"}, call("weather", city="Rome")]},
    {"messages": [{"role": "user", "content": "Pay 12 €"}, call("pay", amount=12.5)]},
    {"messages": [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]},
]


@pytest.mark.parametrize(
    "held",
    [list, pd.DataFrame, datasets.Dataset.from_list, lambda rows: datasets.Dataset.from_list(rows).to_pandas()],
    ids=["list", "DataFrame", "Dataset", "DataFrame from Arrow"],
)
def test_chats_with_tool_calls_give_the_rows_of_their_file(held, tmp_path):
    tokenizer = make_tokenizer(tmp_path / "tokenizer", (FIELD_INPUTS / "tools.jinja").read_text())
    paths = write_records(tmp_path / "chats.jsonl", CHATS), copy_of(held(CHATS), tmp_path / "run")
    from_file, from_memory = (rows_of(dataset_of(path, tmp_path, tokenizer=tokenizer)) for path in paths)
    assert from_memory == from_file


def test_a_datasets_selection_transform_and_columns_are_what_is_read(tmp_path):
    dataset = datasets.Dataset.from_dict({"text": ["a", "b", "c"], "answer": [0.1, 0.2, 0.3]}).select([2, 0])
    shouted = dataset.with_transform(lambda batch: {"text": [text.upper() for text in batch["text"]]})
    for given, wanted in (
        (dataset.with_format("torch"), [{"text": "c", "answer": 0.3}, {"text": "a", "answer": 0.1}]),
        (dataset.with_format("numpy", ["text"]), [{"text": "c"}, {"text": "a"}]),
        (shouted, [{"text": "C"}, {"text": "A"}]),
    ):
        assert list(map(json.loads, copy_of(given, tmp_path).read_text().splitlines())) == wanted


def test_numpys_values_and_dates_are_written_as_a_file_has_them(tmp_path):
    row = {"a": np.int8(3), "b": np.float32("nan"), "c": np.arange(2), "d": np.datetime64("2024-05-06T07:08", "ns")}
    row |= {"e": datetime.date(2024, 5, 6), "f": np.bool_(True), 7: pd.NA}
    wanted = {"a": 3, "b": None, "c": [0, 1], "d": "2024-05-06 07:08:00", "e": "2024-05-06", "f": True, "7": None}
    assert json.loads(copy_of([row], tmp_path).read_text()) == wanted


def test_a_class_label_keeps_its_names_and_their_order(tmp_path):
    job = tasks.make_job(tmp_path, "text-classification") | {"data.eval": None, "data.eval_fraction": None}
    dataset = datasets.Dataset.from_dict({"text": ["red rome", "a bob", "the anna"] * 2, "label": [2, 0, 1] * 2})
    dataset = dataset.cast_column("label", datasets.ClassLabel(names=["sad", "calm", "glad"]))
    dataset.to_parquet(tmp_path / "moods.parquet")
    names, batch = first_batch(job | {"data.train": dataset}, tmp_path / "run")
    assert names == ["sad", "calm", "glad"]
    assert_identical(batch, first_batch(job | {"data.train": tmp_path / "moods.parquet"}, tmp_path / "run")[1])


def test_images_give_the_batch_of_their_folder(tmp_path):
    job = tasks.make_job(tmp_path, "image-classification") | {"data.eval": None, "data.eval_fraction": None}
    paths = sorted((tmp_path / "train").rglob("*.png"))
    rows = [{"image": path, "label": path.parent.name} for path in paths]
    opened = [row | {"image": Image.open(row["image"])} for row in rows]
    _, wanted = first_batch(job, tmp_path / "run")
    for given in (rows, opened, datasets.Dataset.from_list([row | {"image": row["image"].copy()} for row in opened])):
        assert_identical(first_batch(job | {"data.train": given}, tmp_path / "run")[1], wanted)


def test_a_dataframe_trains_as_its_csv_does_and_its_run_works_on_after_a_move(table_run, tmp_path):
    splitfl.train(TABLE, {"data": {"train": loans()}}, out=tmp_path / "run")
    moved = splitfl.Run((tmp_path / "run").rename(tmp_path / "moved"))
    assert_identical(moved.weights(), table_run.weights())
    assert moved.evaluate() == table_run.evaluate()


def test_the_records_are_kept_once_at_the_head_and_not_in_the_mirror(tmp_path):
    def holders(folder):
        return [path for path in folder.rglob("*") if path.is_file() and b"customer-17" in path.read_bytes()]

    job = TABLE | {"mirror": str(tmp_path / "mirror")}
    splitfl.train(job, {"data.train": loans()}, out=tmp_path / "run")
    assert len(splitfl.train(job, {"data.train": loans(), "train.steps": 3}, out=tmp_path / "run").steps) == 3
    with pytest.raises(splitfl.InputError, match=r"data\.train"):
        splitfl.train(job, {"data.train": loans(81), "train.steps": 4}, out=tmp_path / "run")
    (copy,) = holders(tmp_path)
    assert copy.parents[1] == tmp_path / "run" / "head" / ".data"
    assert copy.parents[1].stat().st_mode & 0o077 == 0
    assert list((tmp_path / "mirror" / "head").glob("step-*"))


def test_a_negative_number_of_reasons_is_refused(table_run):
    with pytest.raises(splitfl.InputError, match="reasons should be 0 or more"):
        table_run.predict(loans(), reasons=-1)


def test_predictions_have_the_fields_and_the_digits_of_the_command(table_run, tmp_path):
    rows = loans().drop(columns="late").iloc[:5]
    rows.to_csv(tmp_path / "rows.csv")
    command("predict", table_run.path, "--data", tmp_path / "rows.csv", "--to", tmp_path / "out.csv", "--reasons", 1)
    wanted = [row | {"score": float(row["score"])} for row in columns.read_csv(tmp_path / "out.csv")]
    found = table_run.predict(rows, reasons=1)
    assert [row["id"] for row in found] == list(rows.index)
    assert [
        {name: type(one[name])(cell) for name, cell in row.items()} for row, one in zip(wanted, found, strict=True)
    ] == found


def test_a_dataframe_without_a_column_is_refused_as_its_csv_is(table_run):
    with pytest.raises(splitfl.InputError, match="no column income"):
        table_run.predict(loans().drop(columns="income"))


def test_by_columns_each_owners_records_stay_in_its_own_folder(tmp_path):
    job = columns.by_columns(tmp_path) | {"train.steps": 1}
    frames = {owner: pd.read_csv(tmp_path / f"{owner}.csv") for owner in ("bank", "insurer")}
    run = splitfl.train(job, {"owners": {name: {"train": frames[name]} for name in frames}}, out=tmp_path / "run")
    holders = {path.parts[-4]: "premium" in path.read_text() for path in run.path.glob("*/.data/*/train.jsonl")}
    assert holders == {"bank-head": False, "insurer-embedding": True}
    assert len(run.predict(frames)) == len(columns.shared_rows(frames))
    with pytest.raises(splitfl.InputError, match="give each owner's rows"):
        run.predict(frames["bank"])


@pytest.mark.parametrize(
    ("data", "remedy"),
    [
        (datasets.DatasetDict(train=datasets.Dataset.from_dict({"text": ["a"]})), r"as in dataset\['train'\]"),
        (datasets.Dataset.from_dict({"text": ["a"]}).to_iterable_dataset(), "give a part of it"),
        (pd.Series(["a"]), "or a list of dicts, not Series"),
        (pd.DataFrame({"text": []}), "is empty"),
        ([], "is empty"),
        ({"text": ["a"]}, "data.train is a dict; give a list of dicts"),
        (pd.DataFrame([["a", "b"]], columns=["text", "text"]), "the column text twice"),
        ([{"text": "a"}, "b"], "record 2 is a str"),
        ([{"text": "a"}, {"text": {1}}], "record 2: text holds a set"),
        ([{"text": "a"}, {"text": ["b"]}], 'line 2: "text" should be a string'),
    ],
)
def test_a_mistake_is_named_and_leaves_no_copy(data, remedy, tmp_path):
    with pytest.raises(splitfl.InputError, match=remedy):
        splitfl.train(on("torch"), {"data": {"train": data}}, out=tmp_path)
    assert list(tmp_path.glob("*/.data/*")) == []


@pytest.mark.extended
def test_a_list_needs_neither_pandas_nor_datasets(tmp_path):
    script = """import sys, splitfl
splitfl.train({"data.train": [{"text": "a text " * 99}], "train.steps": 1, "model.num_layers": 2}, out=sys.argv[1])
print(sorted({"pandas", "datasets", "pyarrow", "mlflow", "wandb"} & sys.modules.keys()))"""
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path], cwd=ROOT, text=True).strip() == "[]"
