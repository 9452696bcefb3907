"""No held-out example of a language model is trained on, unless an earlier release began the run that way."""

import json
import re

import numpy as np
import pytest

from splitfl.core.errors import InputError
from splitfl.data.text.dataset import TextDataset
from splitfl.job.load import build
from splitfl.job.resolved import Mode, resolve
from tests.support.text import FIELD_INPUTS, dataset_of, rows_of, write_records

KEYS = "data.train", "data.eval"
SECOND_RELEASE = {"data.eod_id": "0", "data.eval": "a hash", "data.train": "a hash", "reader_version": "2"}


def pairs(numbers):
    return [{"prompt": f"{n}=", "completion": "x"} for n in numbers]


def chat(*texts):
    return {"messages": [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]}


def numbers_in(dataset, key):
    return [int(re.search(r"\d+", text)[0]) for text in dataset.describe(999)[key]["examples"]]


def row_set(dataset, key):
    return {row.tobytes() for row in dataset.corpora[key].read(list(range(dataset.rows(key))), dataset.rows(key))}


def opened(tmp_path, data_state=None, mode=Mode.TRAIN, **data):
    settings = {f"data.{key}": value for key, value in ({"seq_length": 512} | data).items()}
    config = build(json.loads(json.dumps(settings, default=str)))
    return TextDataset(resolve(config, "head", mode), tmp_path, None, data_state)


def test_a_copy_goes_where_its_first_went(tmp_path):
    once, thrice = (
        dataset_of(write_records(tmp_path / f"{n}.jsonl", pairs(range(33)) * n), tmp_path, eval_fraction=0.2)
        for n in (1, 3)
    )
    for key in KEYS:
        assert numbers_in(thrice, key) == numbers_in(once, key) * 3
    assert not set(numbers_in(thrice, "data.train")) & set(numbers_in(thrice, "data.eval"))


def test_an_evaluation_finds_the_rows_that_training_held_out(tmp_path):
    data = {"train": write_records(tmp_path / "a.jsonl", pairs(range(33)) * 2), "eval_fraction": 0.2}
    trained = opened(tmp_path / "one", **data)
    evaluated = opened(tmp_path / "other", trained.data_state(), Mode.EVALUATE, **data)
    assert rows_of(evaluated, "data.eval") == rows_of(trained, "data.eval")


@pytest.mark.parametrize(
    "records",
    [[chat("Hi", "Hello", f"{n}?", "x") for n in range(20)], [chat("A poem", f"{n}") for n in range(20)]],
    ids=["one greeting", "one prompt"],
)
def test_examples_that_only_begin_alike_are_shared_out_as_usual(tmp_path, records):
    dataset = dataset_of(write_records(tmp_path / "a.jsonl", records), tmp_path, eval_fraction=0.25)
    assert [len(numbers_in(dataset, key)) for key in KEYS] == [15, 5]


def test_records_of_an_eval_file_are_left_out_of_training_in_whatever_shape(tmp_path):
    train = write_records(tmp_path / "a.jsonl", [chat(f"{n}?", "x") for n in range(5)])
    (tmp_path / "b.csv").write_text("instruction,output\n1?,x \n3?,x\n4?,another\n")
    dataset = dataset_of(train, tmp_path, eval=tmp_path / "b.csv")
    assert [numbers_in(dataset, key) for key in KEYS] == [[0, 2, 4], [1, 3, 4]]
    (warning,) = dataset.warnings
    assert "2 documents are also in data.eval" in warning and "a.jsonl, line 2" in warning


def test_the_cache_follows_the_eval_file(tmp_path):
    train = write_records(tmp_path / "a.jsonl", pairs(range(3)))
    for held, expected in [([0], [1, 2]), ([1, 2], [0])]:
        dataset = dataset_of(train, tmp_path, eval=write_records(tmp_path / "b.jsonl", pairs(held)))
        assert numbers_in(dataset, "data.train") == expected


def test_a_copy_of_the_training_file_is_refused_and_the_file_itself_is_named(tmp_path):
    train, copy = (write_records(tmp_path / name, pairs(range(3))) for name in ("a.jsonl", "b.jsonl"))
    with pytest.raises(InputError, match=r"data\.train is empty.* 3 documents are also in data\.eval"):
        dataset_of(train, tmp_path, eval=copy)
    dataset = dataset_of(train, tmp_path, eval=train)
    assert numbers_in(dataset, "data.train") == [0, 1, 2]
    assert dataset.warnings == [
        "data.eval names the same files as data.train, so its figures are those of training data"
    ]


def test_a_repeated_text_file_is_on_one_side_only(tmp_path):
    texts = {"a.txt": "The first, which is long.", "b.txt": "Another one here.", "copy.txt": "Another one here.\r\n"}
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    first, second, copy = (tmp_path / name for name in texts)

    def trained(files, **data):
        return rows_of(dataset_of(files, tmp_path, seq_length=4, **data))

    assert trained([first, second], eval=copy) == trained(first)
    assert trained([first, second, copy], eval_fraction=0.3) == trained([first, second], eval_fraction=0.3)


def test_a_repeated_row_of_ids_is_on_one_side_only(tmp_path):
    rows = np.arange(1, 36).reshape(7, 5)
    np.save(tmp_path / "a.npy", np.concatenate([rows] * 3))
    np.save(tmp_path / "b.npy", rows[:2])
    for data in ({"eval_fraction": 0.25}, {"eval": tmp_path / "b.npy"}):
        dataset = dataset_of(tmp_path / "a.npy", tmp_path, seq_length=4, **data)
        trained, held = (row_set(dataset, key) for key in KEYS)
        assert (len(trained), len(held), len(trained | held)) == (5, 2, 7)


def test_a_run_that_began_earlier_keeps_the_places_of_its_held_out_records(tmp_path):
    distinct = write_records(tmp_path / "distinct.jsonl", pairs(range(40)))
    places = numbers_in(opened(tmp_path, train=distinct, eval_fraction=0.2), "data.eval")
    records = [pair | {"label": n not in (1, 2)} for n, pair in enumerate(pairs(range(20)) * 2)]
    data = {"train": write_records(tmp_path / "a.jsonl", records), "eval_fraction": 0.2}
    opened(tmp_path, **data)
    earlier = opened(tmp_path, SECOND_RELEASE, **data)
    assert numbers_in(earlier, "data.eval") == [place % 20 for place in places]
    assert rows_of(opened(tmp_path, earlier.data_state(), **data)) == rows_of(earlier)


def test_a_run_that_began_earlier_is_refused_no_column_and_loses_no_class(tmp_path):
    records = [pair | {"label": n, "system": "Be brief."} for n, pair in enumerate(pairs(range(3)))]
    dataset = opened(tmp_path, SECOND_RELEASE, train=write_records(tmp_path / "a.jsonl", records))
    assert numbers_in(dataset, "data.train") == [0, 1, 2]
    assert not dataset.readings()["data.train"].is_corrected


@pytest.mark.parametrize(
    ("name", "is_corrected"),
    [("text/feedback.jsonl", True), ("text/tool-arguments.jsonl", True), ("tool-call.jsonl", False)],
)
def test_only_files_that_were_misread_count_as_corrected(tmp_path, name, is_corrected):
    dataset = opened(tmp_path, SECOND_RELEASE, train=FIELD_INPUTS / name, chat_template=FIELD_INPUTS / "tools.jinja")
    assert dataset.readings()["data.train"].is_corrected == is_corrected


@pytest.mark.parametrize(("cell", "is_corrected"), [('"Go" he said', True), ("Go", False)])
def test_quotes_between_tabs_count_as_corrected(tmp_path, cell, is_corrected):
    (tmp_path / "a.tsv").write_text(f"prompt\tcompletion\n{cell}\tx\n")
    dataset = opened(tmp_path, SECOND_RELEASE, train=tmp_path / "a.tsv")
    assert dataset.readings()["data.train"].is_corrected == is_corrected
