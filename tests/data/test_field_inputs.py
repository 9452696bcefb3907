"""Files of the kinds that users bring, with a real tokenizer."""

import csv

import pytest

from tests.support.text import FIELD_INPUTS, dataset_of, rows_of, write_records

pytestmark = pytest.mark.slow

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOOLS = {"chat_template": FIELD_INPUTS / "tools.jinja"}


@pytest.mark.parametrize(
    ("name", "data", "counted"),
    [
        *((name, {}, 19) for name in ("chat.jsonl", "sharegpt.jsonl", "alpaca.json", "parts.jsonl")),
        ("folder", {}, 20),
        ("tool-call.jsonl", TOOLS, 30),
        ("reasoning.jsonl", TOOLS, 17),
    ],
)
def test_the_loss_counts_this_many_tokens(tmp_path, name, data, counted):
    dataset = dataset_of(FIELD_INPUTS / name, tmp_path, tokenizer=TOKENIZER, **data)
    assert dataset.training_batch(1).counted.sum() == counted
    assert dataset.warnings == []
    if name == "tool-call.jsonl":
        assert 1 + dataset.describe(0)["data.train"]["tokens"] == 119


def test_a_csv_file_is_its_prompts_and_completions(tmp_path):
    with (FIELD_INPUTS / "pairs.csv").open(encoding="utf-8-sig") as file:
        twin = write_records(tmp_path / "pairs.jsonl", csv.DictReader(file))
    ours, theirs = (dataset_of(path, tmp_path, tokenizer=TOKENIZER) for path in (FIELD_INPUTS / "pairs.csv", twin))
    assert rows_of(ours) == rows_of(theirs)


def test_an_example_with_no_answer_left_is_said_to_be_dropped(tmp_path):
    (warning,) = dataset_of(FIELD_INPUTS / "too-long.jsonl", tmp_path, tokenizer=TOKENIZER, seq_length=128).warnings
    assert "1 of 2 examples have no answer left within data.seq_length, and are dropped" in warning


def test_a_chat_whose_content_is_null_trains_on_the_models_own_template(tmp_path):
    dataset = dataset_of(FIELD_INPUTS / "tool-call.jsonl", tmp_path, tokenizer=TOKENIZER)
    batch = dataset.training_batch(1)
    assert dataset.tokenizer.decode(batch.labels[batch.counted].tolist(), True) == "<|im_end|>In Malmö.<|im_end|>"
    assert any("tool calls that the chat template leaves out" in warning for warning in dataset.warnings)
