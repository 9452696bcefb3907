"""Every column of a language model's data is read, or named as unused, or refused."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from splitfl.core.errors import InputError
from tests.support.text import FIELD_INPUTS, dataset_of, write_records

PAIR = {"prompt": "Where?", "completion": " Here."}
ASKED, GOOD, BAD = (
    {"role": role, "content": text} for role, text in [("user", "Where?"), ("assistant", "Here."), ("assistant", "No.")]
)
CHAT = "User: Where?\nAssistant:⟦ Here.\0⟧"


def read(tmp_path, *records, **data):
    return dataset_of(write_records(tmp_path / "a.jsonl", records), tmp_path, **data)


def shown(dataset):
    return [text.removesuffix("\n") for text in dataset.describe(99)["data.train"]["examples"]]


def test_an_answer_marked_false_is_never_a_target(tmp_path):
    dataset = dataset_of(FIELD_INPUTS / "text" / "feedback.jsonl", tmp_path)
    assert shown(dataset) == ["Where is my parcel?⟦ It arrives on Monday.\0⟧"]
    (warning,) = dataset.warnings
    assert "1 records have the label false" in warning and "feedback.jsonl, line 2" in warning
    assert dataset.describe(0)["data.train"]["dropped"] == 1


@pytest.mark.parametrize(("good", "bad"), [(1, 0), (1.0, 0.0), ("TRUE", "FALSE"), ("Yes", " no "), ("Y", "N")])
@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_labels_are_read_as_spreadsheets_and_databases_write_them(tmp_path, good, bad, suffix):
    rows = [PAIR | {"Label": good}, PAIR | {"completion": " No.", "Label": bad}]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    assert shown(dataset_of(tmp_path / f"a.{suffix}", tmp_path)) == ["Where?⟦ Here.\0⟧"]


def test_a_label_may_have_another_name(tmp_path):
    records = PAIR | {"liked": True}, PAIR | {"liked": False}
    assert len(shown(read(tmp_path, *records, columns={"label": "liked"}))) == 1


def test_a_file_of_classes_is_refused_or_else_learnt_whole(tmp_path):
    records = {"text": "Bad film.", "label": 0}, {"text": "Good film.", "label": 1}
    with pytest.raises(InputError, match=r"line 1 .*model\.task=text-classification.*data\.columns=\{label: null\}"):
        read(tmp_path, *records)
    dataset = read(tmp_path, *records, columns={"label": None})
    assert shown(dataset) == ["B⟦ad film.\0⟧", "G⟦ood film.\0⟧"]
    assert dataset.warnings == []


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"prompt": "Where?", "chosen": " Here.", "rejected": " No."}, "Where?⟦ Here.\0⟧"),
        ({"chosen": "Where? Here.", "rejected": "Where? Hence."}, "Where?⟦ Here.\0⟧"),
        ({"prompt": [ASKED], "chosen": [GOOD], "rejected": [BAD]}, CHAT),
        ({"prompt": "Where?", "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]}, CHAT),
        ({"chosen": json.dumps([ASKED, GOOD]), "rejected": json.dumps([ASKED, BAD])}, CHAT),
        ({"messages": [ASKED, GOOD], "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]}, CHAT),
        ({"conversations": [ASKED], "chosen": {"from": "gpt", "value": "Here."}, "rejected": BAD}, CHAT),
        ({"instruction": "Where?", "input": "", "chosen": "Here.", "rejected": "No."}, CHAT),
        (
            {"chosen": [ASKED, BAD, ASKED, GOOD], "rejected": [ASKED, BAD, ASKED, BAD]},
            f"User: Where?\nAssistant: No.\0\n{CHAT}",
        ),
    ],
)
def test_of_a_preference_only_the_chosen_answer_is_learnt(tmp_path, record, expected):
    dataset = read(tmp_path, record)
    assert shown(dataset) == [expected]
    (warning,) = dataset.warnings
    assert "not used" in warning and "rejected" in warning


@pytest.mark.parametrize(
    ("record", "column"),
    [
        *((PAIR | {name: "Else."}, name) for name in ("instruction", "input", "context", "system", "question")),
        *((PAIR | {name: "Else."}, name) for name in ("answer", "response", "chosen", "text", "label")),
        *(({"text": "Here.", name: "Else."}, name) for name in ("prompt", "instruction", "response", "chosen")),
        ({"messages": [ASKED, GOOD], "context": "Else."}, "context"),
        ({"messages": [{"role": "system", "content": "One."}, ASKED, GOOD], "system": "Else."}, "system"),
    ],
)
def test_a_column_that_changes_a_records_meaning_is_refused_until_it_is_set_to_null(tmp_path, record, column):
    with pytest.raises(InputError, match=rf'a\.jsonl, line 1: "{column}" .*data\.columns=\{{{column}: null\}}'):
        read(tmp_path, record)
    assert read(tmp_path, record, columns={column: None}).warnings == []


def test_mapping_two_of_three_columns_does_not_lose_the_third(tmp_path):
    record = {"instruction": "Translate.", "input": "Hej", "output": "Hi"}
    with pytest.raises(InputError, match='"input" is no part of a prompt'):
        read(tmp_path, record, columns={"prompt": "instruction", "completion": "output"})


@pytest.mark.parametrize(
    ("record", "columns", "expected"),
    [
        ({"instruction": "Who?", "context": "Anna came.", "response": "Anna"}, None, "Who?\n\nAnna came.\n"),
        ({"prompt": "Where?", "text": " Here."}, {"completion": "text"}, "Where?⟦ Here."),
        (PAIR | {"system": "Be brief."}, {"instruction": "prompt", "output": "completion"}, "System: Be brief.\n"),
        (PAIR | {"instruction": "Say."}, {"input": "prompt", "output": "completion"}, "User: Say.\n\nWhere?\n"),
        ({"input": "Where?", "output": "Here."}, {"instruction": "input"}, CHAT),
    ],
)
def test_every_part_of_a_prompt_is_read_once(tmp_path, record, columns, expected):
    dataset = read(tmp_path, record, columns=columns)
    assert expected in shown(dataset)[0]
    assert dataset.warnings == []


def test_unused_columns_are_named_once_for_a_file_over_all_its_records(tmp_path):
    chat = {"messages": [ASKED, GOOD], "prompt": "Where?", "source": "web"}
    dataset = read(tmp_path, PAIR, PAIR | {"id": 1}, chat, {"instruction": "Hi", "input": "", "output": "Hi"})
    assert dataset.warnings == [f"data.train: {tmp_path / 'a.jsonl'}: these columns are not used: id, prompt, source"]


@pytest.mark.parametrize("flag", [{"train": False}, {"loss": 0}, {"Weight": "0"}, {"weight": 0.0}, {"masked": True}])
def test_an_answer_is_left_out_of_the_loss_however_its_flag_is_spelt(tmp_path, flag):
    dataset = read(tmp_path, {"messages": [ASKED, BAD | flag, ASKED, GOOD]})
    assert shown(dataset) == [f"User: Where?\nAssistant: No.\0\n{CHAT}"]


def test_a_weight_between_zero_and_one_is_refused(tmp_path):
    with pytest.raises(InputError, match=r'line 1: an answer has "weight": 0\.5'):
        read(tmp_path, {"messages": [ASKED, GOOD | {"weight": 0.5}]})


def test_a_messages_unused_keys_are_named(tmp_path):
    (warning,) = read(tmp_path, {"messages": [ASKED, GOOD | {"rating": 1}]}).warnings
    assert "keys in their messages (rating)" in warning


def test_messages_as_python_prints_them_are_not_learnt_as_text(tmp_path):
    with pytest.raises(InputError, match="write them as JSON"):
        read(tmp_path, {"prompt": str([ASKED]), "completion": str([GOOD])})


@pytest.mark.parametrize(("name", "text"), [("a.txt", "Où ça?"), ("a.csv", "text\nOù ça?"), ("a.jsonl", '"Où ça?"')])
def test_text_is_read_in_the_jobs_encoding_and_the_cache_follows_it(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode("cp1252"))
    assert shown(dataset_of(tmp_path / name, tmp_path, encoding="cp1252")) == ["O⟦ù ça?\0⟧"]
    assert shown(dataset_of(tmp_path / name, tmp_path, encoding="cp1251")) == ["O⟦щ зa?\0⟧"]


def test_the_refusal_of_nul_characters_names_the_key_for_the_encoding(tmp_path):
    (tmp_path / "a.txt").write_bytes("text".encode("utf-16-le"))
    with pytest.raises(InputError, match=r"NUL characters.*set data\.encoding"):
        dataset_of(tmp_path / "a.txt", tmp_path)
