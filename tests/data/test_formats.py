"""The same records give the same rows, and so the same losses, however they are stored."""

import csv
import gzip
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

from splitfl.core.errors import InputError
from splitfl.data.files import unpacking
from tests.support.jobs import train
from tests.support.text import FIELD_INPUTS, dataset_of, rows_of, write_records

PAIRS = [{"prompt": f'Say "{n}", é;\nnow: ', "completion": f"{n}\t, done"} for n in range(12)]
CHATS = [
    {"messages": [{"role": "user", "content": p["prompt"]}, {"role": "assistant", "content": p["completion"]}]}
    for p in PAIRS
]
TEXTS = [{"text": pair["prompt"]} for pair in PAIRS]


def as_csv(records, delimiter=",", lineterminator="\n"):
    writer = csv.writer(text := io.StringIO(), delimiter=delimiter, lineterminator=lineterminator)
    writer.writerow(records[0])
    writer.writerows([cell if isinstance(cell, str) else json.dumps(cell) for cell in row.values()] for row in records)
    return text.getvalue()


def save_as_datasets_does(folder, table):
    (folder / "train").mkdir(parents=True)
    (folder / "dataset_dict.json").write_text('{"splits": ["train"]}')
    (folder / "train" / "dataset_info.json").write_text("{}")
    (folder / "train" / "state.json").write_text('{"_data_files": [{"filename": "data-00000-of-00001.arrow"}]}')
    for name in ("data-00000-of-00001.arrow", "cache-1234.arrow"):
        with pa.ipc.new_stream(folder / "train" / name, table.schema) as writer:
            writer.write_table(table)


def in_every_format(folder, records):
    lines = "".join(json.dumps(record) + "\n" for record in records)
    spreadsheet = as_csv([{key.title(): cell for key, cell in row.items()} for row in records], ";", "\r\n")
    empty = ";" * (len(records[0]) - 1) + "\r\n"
    texts = {
        "clean.jsonl": lines,
        "lines.json": lines,
        "array.JSON": "\ufeff" + json.dumps(records, indent=2).replace("\n", "\r\n"),
        "comma.csv": as_csv(records),
        "tab.tsv": as_csv(records, "\t"),
        "spreadsheet.csv": f"\ufeffOur data{empty}{empty}{spreadsheet}{empty}\r\n",
    }
    for name, text in texts.items():
        (folder / name).write_bytes(text.encode())
        (folder / f"{name}.gz").write_bytes(gzip.compress(text.encode()))
        (folder / f"{name}.zst").write_bytes(zstandard.compress(text.encode()))
    pq.write_table(table := pa.Table.from_pylist(records), folder / "table.parquet", row_group_size=5)
    save_as_datasets_does(folder / "saved", table)
    return sorted(folder.iterdir())


@pytest.mark.parametrize("records", [PAIRS, CHATS, TEXTS], ids=["pairs", "chats", "texts"])
def test_every_format_gives_the_same_rows(tmp_path, records):
    found = {path.name: rows_of(dataset_of(path, tmp_path / "run")) for path in in_every_format(tmp_path, records)}
    assert len(found) == 20 and [name for name in found if found[name] != found["clean.jsonl"]] == []


def test_two_formats_give_the_same_losses(job, tmp_path):
    in_every_format(tmp_path, TEXTS)
    settings = job | {"model.vocab_size": 256, "data.eod_id": None, "data.eval": None, "train.steps": 2}
    settings |= {f"parties.{role}.engine": "torch" for role in ("embedding", "backbone", "head")}
    first, second = (
        train(settings | {"data.train": str(tmp_path / name)}, tmp_path / f"run-{name}").losses
        for name in ("table.parquet", "spreadsheet.csv.zst")
    )
    assert first == second and len(first) == 2


@pytest.mark.parametrize("name", ["sharegpt.jsonl", "alpaca.json", "parts.jsonl"])
def test_every_shape_of_a_chat_is_the_same_chat(tmp_path, name):
    assert rows_of(dataset_of(FIELD_INPUTS / name, tmp_path)) == rows_of(
        dataset_of(FIELD_INPUTS / "chat.jsonl", tmp_path)
    )


def test_the_users_own_columns_are_mapped(tmp_path):
    theirs = [{"Frage": pair["prompt"], "text": "a note", "Antwort": pair["completion"]} for pair in PAIRS]
    (tmp_path / "a.csv").write_text(as_csv(theirs))
    mapped = dataset_of(tmp_path / "a.csv", tmp_path, columns={"prompt": "frage", "completion": "Antwort"})
    assert rows_of(mapped) == rows_of(dataset_of(write_records(tmp_path / "a.jsonl", PAIRS), tmp_path))
    with pytest.raises(InputError, match=r"data\.columns has the key frage; its keys are splitfl's names"):
        dataset_of(tmp_path / "a.csv", tmp_path, columns={"Frage": "prompt"})


def test_each_file_of_a_folder_is_read_or_named(tmp_path):
    (folder := tmp_path / "data" / "inner").mkdir(parents=True)
    write_records(folder / "a.jsonl", TEXTS[:5])
    (folder / "b.jsonl.gz").write_bytes(gzip.compress(write_records(tmp_path / "b", TEXTS[5:]).read_bytes()))
    (folder / "c.docx").write_text("?")
    (folder / "d.json").write_text('{"licence": "none"}')
    dataset = dataset_of(tmp_path / "data", tmp_path)
    assert rows_of(dataset) == rows_of(dataset_of(write_records(tmp_path / "all.jsonl", TEXTS), tmp_path))
    assert ["c.docx" in dataset.warnings[0], "d.json" in dataset.warnings[1], len(dataset.warnings)] == [True, True, 2]
    assert dataset_of(tmp_path / "data", tmp_path).warnings == dataset.warnings, (
        "also when the rows come from the cache"
    )


@pytest.mark.parametrize("name", ["a.txt.gz", "a.txt.zst", "a.parquet"])
def test_a_file_that_unpacks_past_the_limit_is_refused_before_it_is_tokenised(tmp_path, monkeypatch, name):
    monkeypatch.setattr(unpacking, "MAX_UNPACKED_BYTES", 1 << 20)
    text = b"\0" * (1 << 22)  # Reading it would end in another error.
    if name == "a.parquet":
        pq.write_table(pa.table({"other": [text] * 4}), tmp_path / name, compression="zstd")
    else:
        (tmp_path / name).write_bytes(gzip.compress(text) if name.endswith("gz") else zstandard.compress(text))
    with pytest.raises(InputError, match="unpacks to more than the limit"):
        dataset_of(tmp_path / name, tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "expected", "warning"),
    [
        ("a.csv", 'prompt, completion\nq, "a, b"\n', ["q⟦a, b"], None),
        ("a.csv", "text\nHello, world\n", ["H⟦ello, world"], None),
        ("a.csv", "Text\nprompt,completion\nq,a\n", ["q⟦a"], "'Text' above it is not read"),
        (
            "a.csv",
            as_csv([{"prompt": CHATS[0]["messages"][:1], "completion": [{"role": "assistant", "content": "a"}]}]),
            ["Assistant:⟦ a"],
            None,
        ),
        ("a.jsonl", '{"text": null}\n{"prompt": "q", "completion": 3.5}', ["q⟦3.5"], "1 of 2 texts are empty"),
        ("a.jsonl", '{"instruction": "q", "output": "a", "text": "qa"}', ["q⟦a"], '"instruction" is not; for chats'),
    ],
    ids=range(6),
)
def test_an_odd_file_is_read_as_it_is_meant_or_with_a_warning(tmp_path, name, content, expected, warning):
    (tmp_path / name).write_text(content)
    dataset = dataset_of(tmp_path / name, tmp_path)
    shown = dataset.describe(9)["data.train"]["examples"]
    assert [part in text for part, text in zip(expected, shown, strict=True)] == [True]
    assert [warning in one for one in dataset.warnings] == [True] * bool(warning)


def test_a_hub_folder_is_read_past_its_nulls_and_timestamps_and_its_test_split_is_named(tmp_path):
    (folder := tmp_path / "data").mkdir()
    table = pa.table({"text": [None, "one", "two"], "when": pa.array([1, 2, 3], pa.timestamp("ns"))})
    pq.write_table(table, folder / "train-0.parquet")
    with pa.ipc.new_file(folder / "test-0.arrow", table.schema) as writer:
        writer.write_table(table)
    dataset = dataset_of(folder, tmp_path)
    assert dataset.describe(0)["data.train"]["documents"] == 4
    assert (
        f"includes {folder / 'test-0.arrow'};" in dataset.warnings[0]
        and "2 of 6 texts are empty" in dataset.warnings[1]
    )


def test_a_share_of_the_documents_is_held_out_and_always_the_same(tmp_path):
    path = write_records(tmp_path / "a.jsonl", [{"prompt": f"{n}=", "completion": "x"} for n in range(100)])
    first, second = (dataset_of(path, tmp_path / run, eval_fraction=0.1).describe(100) for run in "ab")
    trained, held_out = (set(first[key]["examples"]) for key in ("data.train", "data.eval"))
    assert (len(trained), len(held_out), len(trained | held_out)) == (90, 10, 100)
    assert first == second
