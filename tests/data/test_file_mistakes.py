"""One table of mistakes in files, and one of harmless oddities, against every task that reads such files."""

import gzip
import json
from typing import NamedTuple

import pytest
import zstandard

from splitfl.core.errors import InputError
from splitfl.data.text import prompts
from splitfl.job.load import build
from splitfl.job.resolved import Mode, resolve
from splitfl.tasks.registry import open_dataset
from tests.support.releases import RELEASE_2

IMAGES = sorted(map(str, (RELEASE_2 / "image-classification" / "train").rglob("*.png")))


class Reader(NamedTuple):
    settings: dict
    # A header and two rows, if it reads tables.
    table: tuple = ()
    suffix: str = ".csv"
    party: str = "head"
    mode: Mode = Mode.TRAIN


def pretrained(task):
    return {"model.pretrained": str(RELEASE_2 / task / "model")}


PAIRS = ("prompt", "completion"), ("anna saw", "bob"), ("bob met", "anna")
NUMBERS = ("amount", "labels"), ("1", "good"), ("2", "bad")
READERS = {
    "causal-lm": Reader({}, PAIRS),
    "prompts": Reader({}, PAIRS, mode=Mode.PREDICT),
    "seq2seq": Reader(pretrained("seq2seq"), PAIRS),
    **{
        task: Reader(
            pretrained("text-classification") | {"model.task": task},
            (("text", "label"), ("anna saw", "1"), ("bob met", "2")),
        )
        for task in ("text-regression", "multi-label-classification")
    },
    "text-classification": Reader(
        pretrained("text-classification"), (("text", "label"), ("anna saw", "good"), ("bob met", "bad"))
    ),
    "token-classification": Reader(
        pretrained("token-classification"), (("tokens", "tags"), ("anna saw", "B-PER O"), ("the rome", "O B-LOC"))
    ),
    "image-classification": Reader(
        pretrained("image-classification"), (("file_name", "label"), (IMAGES[0], "blue"), (IMAGES[-1], "red"))
    ),
    "tabular-features": Reader({"model.family": "tabular"}, NUMBERS, party="embedding"),
    "tabular-labels": Reader({"model.family": "tabular"}, NUMBERS),
    "detection": Reader(pretrained("detection"), suffix=".json"),
    "custom": Reader({"model.family": "tests.support.own:on_torch"}, suffix=".npz"),
}
OF_TABLES = [name for name, reader in READERS.items() if reader.table]


def as_csv(table, separator=",", newline="\n"):
    return "".join(separator.join(row) + newline for row in table).encode()


def as_json_lines(table):
    return "".join(json.dumps(dict(zip(table[0], row, strict=True))) + "\n" for row in table[1:]).encode()


def with_header(table, names):
    return tuple(names), *table[1:]


@pytest.fixture
def read(tmp_path, caplog):
    """Gives what stands for the rows that a task has read from a path, and its warnings."""

    def read(task, path):
        reader = READERS[task]
        key = "data.train" if reader.mode is Mode.TRAIN else "data.eval"
        job = resolve(build(reader.settings | {key: str(path), "train.batch_size": 2}), reader.party, reader.mode)
        if task == "prompts":
            return prompts.read(job, tmp_path), caplog.messages
        dataset = open_dataset(job, tmp_path, None)
        return dataset.data_state(), dataset.warnings

    return read


# Each one's suffix, its content as a function of the task's table, and the refusal.
MISTAKES = {
    "empty": (".csv", lambda _: b"", "is empty"),
    "empty JSON Lines": (".jsonl", lambda _: b"\n", "is empty"),
    "a header alone": (".csv", lambda table: as_csv(table[:1]), "is empty"),
    "other columns": (".csv", lambda table: as_csv(with_header(table, "ab")), r"no header with a known .*; .* data\."),
    "other keys": (".jsonl", lambda table: as_json_lines(with_header(table, "ab")), r"(only|it has) a, b"),
    "a column twice": (".csv", lambda table: as_csv([(*row, *row) for row in table]), "names the column .* twice"),
    "a cell too many": (".csv", lambda table: as_csv([*table, "abc"]), "line 4 has 3 cells, but the header has 2"),
    "an open quote": (".csv", lambda table: as_csv(table) + b'"a,b\n', "line 4 is not valid CSV"),
    "Windows-1252": (".csv", lambda table: as_csv(table) + "é,é".encode("cp1252"), "is not UTF-8"),
    "UTF-16": (".csv", lambda table: as_csv(table).decode().encode("utf-16"), "is not UTF-8"),
    "a number for a record": (".jsonl", lambda table: as_json_lines(table) + b"7", "line 3 should be .*an object"),
    "a line cut short": (".jsonl", lambda table: as_json_lines(table)[:-3], "line 2 is not one JSON value"),
    "JSON nested too deep": (".jsonl", lambda _: b"[" * 100_000, "line 1 is not one JSON value"),
    "JSON cut short": (".json", lambda table: as_json_lines(table)[:-3], "not valid JSON after its first 1 records"),
    "gzip cut short": (".csv.gz", lambda table: gzip.compress(as_csv(table))[:-9], "cannot unpack"),
    "zstd cut short": (".csv.zst", lambda table: zstandard.compress(as_csv(table))[:-3], "cut short"),
    "Parquet cut short": (".parquet", lambda _: b"PAR1", "cannot read"),
}
# Likewise, with the warning if there is one.
ODDITIES = {
    "semicolons": (".csv", lambda table: as_csv(table, ";"), None),
    "tabs": (".csv", lambda table: as_csv(table, "\t"), None),
    "a space after each comma": (".csv", lambda table: as_csv(table, ", "), None),
    "capitals": (".CSV", lambda table: as_csv(with_header(table, map(str.upper, table[0]))), None),
    "capitals in JSON": (".jsonl", lambda table: as_json_lines(with_header(table, map(str.title, table[0]))), None),
    "a BOM and empty rows": (".csv", lambda table: b"\xef\xbb\xbf" + as_csv(table, newline="\r\n,\r\n"), None),
    "a title": (".csv", lambda table: b"Our data\n" + as_csv(table), "'Our data' above it is not read"),
    "the header again": (".csv", lambda table: as_csv([*table, table[0]]), "repeat the header"),
}


@pytest.mark.parametrize("task", OF_TABLES)
@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_in_a_table_is_refused_with_its_file_and_its_cause(read, tmp_path, task, mistake):
    suffix, content, message = MISTAKES[mistake]
    path = tmp_path / f"rows{suffix}"
    path.write_bytes(content(READERS[task].table))
    with pytest.raises(InputError, match=message) as refusal:
        read(task, path)
    assert str(path) in str(refusal.value)


@pytest.mark.parametrize("task", OF_TABLES)
@pytest.mark.parametrize("oddity", ODDITIES)
def test_an_odd_table_gives_the_rows_of_a_clean_one(read, tmp_path, task, oddity):
    suffix, content, warning = ODDITIES[oddity]
    (tmp_path / "clean.csv").write_bytes(as_csv(READERS[task].table))
    (tmp_path / f"odd{suffix}").write_bytes(content(READERS[task].table))
    expected, _ = read(task, tmp_path / "clean.csv")
    rows, warnings = read(task, tmp_path / f"odd{suffix}")
    assert rows == expected
    assert [warning in one for one in warnings] == ([True] if warning else [])


@pytest.mark.parametrize("task", [task for task in OF_TABLES if task != "image-classification"])
def test_what_a_folder_hides_or_should_not_hold_is_named(read, tmp_path, task):
    folder = tmp_path / "data"
    folder.mkdir()
    for name in (".old.csv", "README.csv"):
        (folder / name).write_bytes(as_csv(READERS[task].table))
    _, (unread, suspect) = read(task, folder)
    assert f"not read: {folder / '.old.csv'}" in unread
    assert f"includes {folder / 'README.csv'}; if that is not meant" in suspect


@pytest.mark.parametrize("task", READERS)
@pytest.mark.parametrize("name", ["absent.csv", "*.absent"])
def test_a_path_that_matches_nothing_is_refused(read, tmp_path, task, name):
    with pytest.raises(InputError, match=r"^data\.(train|eval): no data file matches"):
        read(task, tmp_path / name)


@pytest.mark.parametrize("task", READERS)
@pytest.mark.parametrize("mistake", ["an empty folder", "an empty file", "a spreadsheet"])
def test_a_path_that_holds_no_data_is_named(read, tmp_path, task, mistake):
    path = tmp_path / ("rows.xlsx" if mistake == "a spreadsheet" else f"rows{READERS[task].suffix}")
    if mistake == "an empty folder":
        path.mkdir()
    else:
        path.write_bytes(b"PK\x03\x04\xff" if mistake == "a spreadsheet" else b"")
    with pytest.raises(InputError) as refusal:
        read(task, path)
    assert str(path) in str(refusal.value)


def test_prompts_need_no_column_for_the_answers_that_training_mapped(tmp_path):
    (tmp_path / "rows.csv").write_text("Question\nWho?\n")
    columns = {"prompt": "question", "completion": "answer"}
    job = resolve(build({"data.eval": str(tmp_path / "rows.csv"), "data.columns": columns}), "head", Mode.PREDICT)
    assert prompts.read(job, tmp_path) == [prompts.Prompt("Who?")]
