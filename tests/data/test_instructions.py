"""Instruction data: the loss counts the answers, and nothing else."""

import json

import pytest
import tokenizers

from splitfl.core.errors import InputError
from splitfl.data.text.dataset import TextDataset
from splitfl.job.load import build
from splitfl.job.resolved import resolve

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Say hi"},
    {"role": "Assistant", "content": " hi there "},
    {"role": "user", "content": "hi there"},
    {"role": "assistant", "content": "bye"},
]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'tool' %}{{ raise_exception('no tools') }}{% endif %}"
    "<|go|>{{ m.role }}\n{{ m.content | trim }}<|stop|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|go|>assistant\n{% endif %}"
)


def dataset_of(tmp_path, records, **settings):
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    job = {"train": str(tmp_path / "a.jsonl"), "seq_length": 128, "shuffle": False} | settings
    return TextDataset(resolve(build({f"data.{key}": value for key, value in job.items()}), "head"), tmp_path)


@pytest.fixture
def subword(tmp_path):
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    specials = ["<s>", "<|go|>", "<|stop|>"]
    tokenizer.train_from_iterator([json.dumps(CHAT)] * 2, vocab_size=300, special_tokens=specials, show_progress=False)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "<|stop|>", "chat_template": TEMPLATE}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    return tokenizer


def test_examples_are_packed_whole_and_kept_apart(tmp_path):
    pairs = [("1+1=", "2"), ("é?", "oui"), ("long prompt", "answer"), ("a prompt that fills the row", "lost")]
    dataset = dataset_of(tmp_path, [{"prompt": p, "Completion": c} for p, c in pairs], seq_length=13)
    batch = dataset.training_batch(1)
    assert [bytes(row[counted].tolist()) for row, counted in zip(batch.labels[:3], batch.counted, strict=False)] == [
        b"2\0oui\0",
        b"ans",
        b"",
    ]
    assert batch.starts[0].nonzero()[0].tolist() == [0, 6]
    truncated, dropped = dataset.warnings
    assert "1 of 4 examples are longer than data.seq_length, and lose their ends" in truncated and "line 3" in truncated
    assert "1 of 4 examples have no answer left" in dropped and "line 4" in dropped


def test_a_chat_is_rendered_as_transformers_does_and_its_answers_are_counted(tmp_path, subword):
    from transformers import PreTrainedTokenizerFast

    batch = dataset_of(tmp_path, [{"messages": CHAT}], tokenizer=str(tmp_path / "tokenizer.json")).training_batch(1)
    lowered = [message | {"role": message["role"].lower()} for message in CHAT]
    expected = PreTrainedTokenizerFast.from_pretrained(tmp_path).apply_chat_template(lowered)["input_ids"]
    assert batch.inputs[0, : len(expected)].tolist() == expected
    assert subword.decode(batch.labels[batch.counted].tolist(), False) == "hi there<|stop|>bye<|stop|>"
    assert batch.starts[0].sum() == 1, "the end of a turn is not the end of the document"


def test_messages_in_a_prompt_are_not_answers_and_text_gets_the_tokenizers_opening(tmp_path, subword):
    records = [{"prompt": CHAT[:4], "completion": CHAT[4:]}, {"text": "Say hi"}]
    batch = dataset_of(tmp_path, records, tokenizer=str(tmp_path / "tokenizer.json")).training_batch(1)
    assert subword.decode(batch.labels[batch.counted].tolist(), False) == "bye<|stop|>Say hi<|stop|>"
    assert batch.inputs[1, 0] == subword.token_to_id("<s>")


def test_without_a_template_a_plain_one_is_used(tmp_path):
    batch = dataset_of(tmp_path, [{"messages": CHAT[3:]}]).training_batch(1)
    assert bytes(batch.inputs[0].tolist()).startswith(b"User: hi there\nAssistant: bye\0\n")
    assert bytes(batch.labels[batch.counted].tolist()) == b" bye\0"


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"completion": "x"}, 'line 1 needs a "prompt" and a "completion"'),
        ({"messages": [{"from": "human"}]}, 'each with a "role" and a "content"'),
        ({"messages": CHAT[:2]}, "no message from the assistant"),
        ({"messages": [*CHAT, {"role": "tool", "content": ""}]}, "chat template: no tools"),
    ],
)
def test_a_bad_example_is_refused_with_its_line(tmp_path, subword, record, message):
    with pytest.raises(InputError, match=message):
        dataset_of(tmp_path, [record], tokenizer=str(tmp_path / "tokenizer.json"))


def test_a_template_cannot_reach_python(tmp_path, subword):
    (tmp_path / "chat_template.jinja").write_text("{{ raise_exception.__globals__['re'] }}")
    with pytest.raises(InputError, match="unsafe"):
        dataset_of(tmp_path, [{"messages": CHAT}], tokenizer=str(tmp_path / "tokenizer.json"))
