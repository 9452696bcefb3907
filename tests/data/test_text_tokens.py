"""Nothing is lost between a record and its tokens, and a long record costs no more than a row holds."""

import json

import pytest
import tokenizers

from splitfl.core.errors import InputError
from splitfl.data.text import chat_template
from splitfl.data.text.tokenizer import SubwordTokenizer
from tests.support.text import FIELD_INPUTS, TEMPLATES, dataset_of, make_tokenizer, rows_of, write_records

AS_TEXT = FIELD_INPUTS / "text" / "tool-arguments.jsonl"
TURN = "{%% for m in messages %%}<|im_start|>{{ m.role }}\n%s<|im_end|>\n{%% endfor %%}"
ASKS = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
CALLS = "{%% for call in m.tool_calls or [] %%}{{ %s }}{%% endfor %%}"


def with_arguments(tmp_path, arguments):
    record = json.loads(AS_TEXT.read_text())
    record["messages"][1]["tool_calls"][0]["function"]["arguments"] = arguments
    return write_records(tmp_path / "calls.jsonl", [record])


def learnt(dataset):
    batch = dataset.training_batch(1)
    return dataset.tokenizer.decode(batch.labels[batch.counted].tolist(), special=True)


def chat_of(turns):
    messages = [{"role": role, "content": f"van {n}"} for n in range(turns) for role in ("user", "assistant")]
    return {"messages": messages}


def test_tool_arguments_as_text_get_the_ids_that_transformers_gives_an_object(tmp_path):
    from transformers import PreTrainedTokenizerFast

    folder = make_tokenizer(tmp_path / "tokenizer", (FIELD_INPUTS / "tools.jinja").read_text())
    record = json.loads(with_arguments(tmp_path, {"code": "K7"}).read_text())
    expected = PreTrainedTokenizerFast.from_pretrained(folder).apply_chat_template(record["messages"], record["tools"])
    batch = dataset_of(AS_TEXT, tmp_path, tokenizer=folder, seq_length=512).training_batch(1)
    assert batch.inputs[0, : len(expected["input_ids"])].tolist() == expected["input_ids"]


@pytest.mark.parametrize("arguments", [{"code": "K7"}, '{"code": "K7"}'])
@pytest.mark.parametrize(
    "turn",
    [
        CALLS % "call.function.arguments | tojson",
        CALLS % "call.function.arguments",
        CALLS % "'' + call.function.arguments",
        "{{ '' + m.content }}" + CALLS % "call.function.arguments | tojson",
        "{% if m.content is none %}" + CALLS % "'' + call.function.arguments" + "{% endif %}",
    ],
    ids=["object", "printed", "joined", "content as text", "content as null"],
)
def test_a_template_gets_a_call_in_the_form_that_it_wants(tmp_path, turn, arguments):
    folder = make_tokenizer(tmp_path / "tokenizer", TURN % turn + ASKS)
    assert learnt(dataset_of(with_arguments(tmp_path, arguments), tmp_path, tokenizer=folder)) == (
        '{"code": "K7"}<|im_end|>'
    )


def test_arguments_that_are_no_json_are_named(tmp_path):
    path = with_arguments(tmp_path, "{code: K7")
    (warning,) = dataset_of(path, tmp_path, chat_template=FIELD_INPUTS / "tools.jinja", seq_length=512).warnings[:1]
    assert "tool arguments that are no JSON object" in warning and "line 1" in warning


def test_a_null_content_is_an_empty_text(tmp_path):
    folder = make_tokenizer(tmp_path / "tokenizer", TURN % "{{ '' + m['content'] }}" + ASKS)
    messages = [{"role": "user", "content": "?"}, {"role": "assistant", "content": None}]
    path = write_records(tmp_path / "a.jsonl", [{"messages": messages}])
    assert learnt(dataset_of(path, tmp_path, tokenizer=folder)) == "<|im_end|>"


def letters_only(tmp_path, kind):
    letters = list("abcdefghijklmnopqrstuvwxyzUA: \n")
    vocabulary = {token: id_ for id_, token in enumerate(["<unk>", "</s>", *letters])}
    models = {
        "bpe": tokenizers.models.BPE(vocabulary, [], unk_token="<unk>"),
        "unigram": tokenizers.models.Unigram([(token, -1.0) for token in vocabulary], 0),
        "dropping": tokenizers.models.BPE(vocabulary, []),
    }
    tokenizer = tokenizers.Tokenizer(models[kind])
    tokenizer.add_special_tokens(["<unk>", "</s>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    return tmp_path / "tokenizer.json"


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("bpe", "unknown token 3 times, for 'é', '{'"),
        ("unigram", "unknown token 3 times, for 'é', '{'"),
        ("dropping", "drops 3 characters: 'é', '{'"),
    ],
)
@pytest.mark.parametrize("shape", ["txt", "text", "pair", "chat"])
def test_characters_that_the_tokenizer_lacks_are_counted_and_named(tmp_path, kind, expected, shape):
    lines = ["plain <unk> words", "café au {lait", "thé"]
    records = {
        "text": [{"text": line} for line in lines],
        "pair": [{"prompt": "say", "completion": line} for line in lines],
        "chat": [{"instruction": line, "output": "yes"} for line in lines],
    }
    path = tmp_path / ("a.txt" if shape == "txt" else "a.jsonl")
    if shape == "txt":
        path.write_text("\n".join(lines))
    else:
        write_records(path, records[shape])
    (warning,) = dataset_of(path, tmp_path, tokenizer=letters_only(tmp_path, kind)).warnings
    assert f"{expected} (first: {path}, line 2)" in warning


def test_a_tokenizer_that_has_every_byte_loses_nothing(tmp_path):
    path = write_records(tmp_path / "a.jsonl", [{"text": "漢 é\t\x01\u200b\ufffd 🙂\r\n"}])
    assert dataset_of(path, tmp_path, tokenizer=make_tokenizer(tmp_path / "tokenizer")).warnings == []


@pytest.fixture
def tokenised(monkeypatch):
    """The lengths of the texts that any tokenizer has been given."""
    lengths, encode, with_offsets = [], SubwordTokenizer.encode, SubwordTokenizer.encode_with_offsets

    def counting(method, length_of):
        def counted(self, texts):
            lengths.extend(map(length_of, texts))
            return method(self, texts)

        return counted

    monkeypatch.setattr(SubwordTokenizer, "encode", counting(encode, lambda piece: len(piece.body)))
    monkeypatch.setattr(SubwordTokenizer, "encode_with_offsets", counting(with_offsets, len))
    return lengths


@pytest.mark.parametrize("columns", [("prompt", "completion"), ("instruction", "output")])
def test_only_the_start_of_a_long_example_is_tokenised(tmp_path, tokenised, columns):
    folder = make_tokenizer(tmp_path / "tokenizer")

    def read(words):
        texts = [("The van", " is turquoise" * words), (" is crimson" * words, " no")]
        path = write_records(tmp_path / "a.jsonl", [dict(zip(columns, pair, strict=True)) for pair in texts])
        dataset = dataset_of(path, tmp_path, tokenizer=folder, seq_length=32)
        figures = dataset.describe(0)["data.train"]
        return rows_of(dataset), figures["truncated"], figures["dropped"]

    assert read(100_000) == (read(50)[0], 1, 1)
    assert sum(tokenised) < 100_000


@pytest.mark.parametrize("style", TEMPLATES)
def test_only_the_turns_that_a_row_holds_are_rendered_one_by_one(tmp_path, monkeypatch, style):
    folder, render, calls = make_tokenizer(tmp_path / "t", TEMPLATES[style]), chat_template.ChatTemplate._render, []
    monkeypatch.setattr(chat_template.ChatTemplate, "_render", lambda *args: calls.append(1) or render(*args))
    short, long = (
        dataset_of(write_records(tmp_path / f"{turns}.jsonl", [chat_of(turns)]), tmp_path, tokenizer=folder)
        for turns in (40, 1500)
    )
    assert rows_of(long) == rows_of(short)
    assert long.describe(0)["data.train"]["truncated"] == 1
    assert len(calls) < 600


def test_a_row_of_too_many_answers_is_refused(tmp_path):
    with pytest.raises(InputError, match="line 1 has more than the limit of 1,024 answers"):
        dataset_of(write_records(tmp_path / "a.jsonl", [chat_of(1100)]), tmp_path, seq_length=1 << 16)
