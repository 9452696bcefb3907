"""`splitfl predict` reads a language model's prompts as training read them."""

import csv
import json

import pytest

from splitfl.core.errors import InputError
from splitfl.data.text import prompts
from splitfl.data.text.prompts import Prompt
from splitfl.job.load import build
from splitfl.job.resolved import Mode, resolve
from tests.support.text import write_records

ASKED, ANSWER = {"role": "user", "content": "Who?"}, {"role": "assistant", "content": "Anna"}
WHO = Prompt(messages=(("user", "Who?"),))
BRIEFLY = Prompt(messages=(("system", "Be brief."), ("user", "Who?")))


def read(tmp_path, *paths, began_earlier=False, **data):
    settings = {"data.eval": list(map(str, paths))} | {f"data.{key}": value for key, value in data.items()}
    return prompts.read(resolve(build(settings), "head", Mode.PREDICT), tmp_path, began_earlier)


@pytest.mark.parametrize(
    ("record", "columns", "expected"),
    [
        ({"question": "Who?"}, {"prompt": "question", "completion": "answer"}, Prompt("Who?")),
        ({"prompt": "Who?"}, {"prompt": "question", "completion": "answer"}, Prompt("Who?")),
        ({"prompt": "Who?", "text": "Anna"}, {"completion": "text"}, Prompt("Who?")),
        ({"id": 7, "prompt": 12, "completion": "Anna", "label": False}, None, Prompt("12", id="7")),
        ({"text": "Who?"}, None, Prompt("Who?")),
        ({"instruction": "Who?", "input": "", "output": "Anna"}, None, WHO),
        ({"instruction": "Who?", "input": "Anna came."}, None, Prompt(messages=(("user", "Who?\n\nAnna came."),))),
        ({"q": "Who?", "system": "Be brief."}, {"instruction": "q", "output": "a"}, BRIEFLY),
        ({"conversations": [{"from": "human", "value": "Who?"}, {"from": "gpt", "value": "Anna"}]}, None, WHO),
        ({"messages": [ASKED, ANSWER], "system": "Be brief."}, None, BRIEFLY),
        ({"messages": [{"role": "user", "content": [{"type": "text", "text": "Who?"}]}]}, None, WHO),
        ({"prompt": [ASKED]}, None, WHO),
        ({"chosen": [ASKED, ANSWER], "rejected": [ASKED, ANSWER | {"content": "Bob"}]}, None, WHO),
    ],
)
def test_a_prompt_is_what_stood_before_the_answer_in_training(tmp_path, caplog, record, columns, expected):
    with (tmp_path / "a.csv").open("w", newline="") as file:
        cells = [json.dumps(cell) if isinstance(cell, list) else cell for cell in record.values()]
        csv.writer(file).writerows([record, cells])
    for path in (tmp_path / "a.csv", write_records(tmp_path / "a.jsonl", [record])):
        assert read(tmp_path, path, columns=columns) == [expected]
    assert caplog.messages == []


@pytest.mark.parametrize(
    ("record", "column"),
    [
        ({"messages": [ASKED], "tools": [{"name": "find"}]}, "tools"),
        ({"messages": [ASKED], "chat_template_kwargs": {"think": False}}, "chat_template_kwargs"),
        ({"messages": [ASKED, ANSWER | {"tool_calls": [{"name": "find"}]}, ASKED]}, "tool_calls"),
        ({"prompt": "Who?", "context": "Anna came."}, "context"),
    ],
)
def test_what_cannot_be_passed_on_is_refused(tmp_path, record, column):
    with pytest.raises(InputError, match=rf'a\.jsonl, line 1.*"{column}"'):
        read(tmp_path, write_records(tmp_path / "a.jsonl", [record]))


def test_a_column_that_an_earlier_run_left_out_is_left_out_and_named(tmp_path, caplog):
    path = write_records(tmp_path / "a.jsonl", [{"prompt": "Who?", "context": "Anna came.", "source": "web"}])
    assert read(tmp_path, path, began_earlier=True) == [Prompt("Who?")]
    assert caplog.messages == [f"{path}: these columns are not used: context, source"]


def test_one_mistyped_file_of_two_is_named(tmp_path):
    good, odd = (write_records(tmp_path / name, [{"prompt": "Who?"}]) for name in ("a.jsonl", "b.jsnol"))
    with pytest.raises(InputError, match=r"no data file matches .*absent\.jsonl"):
        read(tmp_path, good, tmp_path / "absent.jsonl")
    with pytest.raises(InputError, match=r"b\.jsnol is in none of the formats"):
        read(tmp_path, good, odd)


def test_lines_are_read_in_the_jobs_encoding(tmp_path):
    (tmp_path / "a.txt").write_bytes("Où?\r\n\r\nQui?".encode("utf-16-le"))
    assert read(tmp_path, tmp_path / "a.txt", encoding="utf-16-le") == [Prompt("Où?"), Prompt("Qui?")]
