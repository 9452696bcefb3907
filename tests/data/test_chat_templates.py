"""Chats get the ids and the assistant's mask that transformers gives them."""

import functools
import re

import jinja2
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from splitfl.core.errors import InputError
from splitfl.data.text import records
from splitfl.data.text.encoding import Encoder
from splitfl.data.text.tokenizer import open_tokenizer
from splitfl.job.schema import Data
from tests.support.text import FIELD_INPUTS, TEMPLATES, dataset_of, make_tokenizer, write_records

WORDS = st.lists(st.sampled_from(["van", "is", " ", " ", "\n", "é", "漢", "<b>", "'", '"', "12", "user"]), max_size=6)
TEXT = WORDS.map("".join)
CALL = st.builds(
    lambda text: {"type": "function", "function": {"name": "find", "arguments": {"z": text, "a": 1}}}, TEXT
)
TOOLS = [{"type": "function", "function": {"name": "find", "description": "Finds <é>.", "parameters": {}}}]


@st.composite
def conversations(draw, rich):
    messages = [{"role": "system", "content": draw(TEXT)}] * draw(st.booleans())
    for _ in range(draw(st.integers(1, 3))):
        messages.append({"role": "user", "content": draw(TEXT)})
        if rich and draw(st.booleans()):
            calls = draw(st.lists(CALL, min_size=1, max_size=2))
            messages += [
                {"role": "assistant", "content": None, "tool_calls": calls},
                {"role": "tool", "content": draw(TEXT)},
            ]
        messages.append(
            {"role": "assistant", "content": draw(TEXT)} | ({"reasoning_content": draw(TEXT)} if rich else {})
        )
    return {"messages": messages} | ({"tools": TOOLS} if rich and draw(st.booleans()) else {})


@pytest.fixture(scope="module")
def encoders(tmp_path_factory):
    """From a template, to our encoder and transformers' tokenizer."""
    from transformers import PreTrainedTokenizerFast

    @functools.cache
    def both(template):
        folder = make_tokenizer(tmp_path_factory.mktemp("tokenizer"), template)
        return Encoder(open_tokenizer(str(folder)), Data(), 1), PreTrainedTokenizerFast.from_pretrained(folder)

    return both


def encode(encoder, record):
    chat = records.document(records.Fields(record, "here"))
    ((ids, counted),) = encoder.examples([chat], lambda *_: None, lambda *_: None)
    return ids.tolist(), counted.astype(int).tolist()


@pytest.mark.parametrize("style", TEMPLATES)
@settings(max_examples=60)
@given(data=st.data())
def test_a_random_chat_has_the_ids_and_the_mask_of_transformers(encoders, style, data):
    record, template = data.draw(conversations(rich=style == "reasoning")), TEMPLATES[style]
    ours, theirs = encoders(template)
    tagged = "endgeneration" in template
    expected = theirs.apply_chat_template(record["messages"], record.get("tools"), return_assistant_tokens_mask=tagged)
    ids, counted = encode(ours, record)
    assert ids == expected["input_ids"]
    assert ids.count(0) == ("bos_token" in template)
    if tagged:
        assert counted == expected["assistant_masks"]
        untagged, _ = encoders(re.sub("(end)?generation %", lambda tag: "endif %" if tag[1] else "if true %", template))
        assert encode(untagged, record) == (ids, counted), "what each turn adds is what the tags mark"
    else:
        answers = "".join(m["content"] + "<|im_end|>" for m in record["messages"] if m["role"] == "assistant")
        learnt = theirs.decode([id_ for id_, on in zip(ids, counted, strict=True) if on])
        assert learnt.replace("\n", "") == answers.replace("\n", ""), "one token can join two line ends"


@pytest.mark.parametrize("style", TEMPLATES)
def test_a_prompt_has_the_same_ids_in_training_and_in_generation(encoders, style):
    ours, _ = encoders(TEMPLATES[style])
    ids, counted = encode(ours, {"instruction": "The first van is ", "output": "turquoise"})
    assert ours.chat_prompt([{"role": "user", "content": "The first van is "}]) == ids[: counted.index(1)]
    ids, counted = encode(ours, {"prompt": "The first van is ", "completion": "turquoise"})
    assert ours.prompt("The first van is ") == ids[: counted.index(1)]
    assert ours.tokenizer.decode(ids[counted.index(1) :]) == "turquoise"


def test_keywords_reach_the_template_from_the_job_and_from_a_record(tmp_path):
    tokenizer = make_tokenizer(tmp_path / "tokenizer", TEMPLATES["reasoning"])

    def shown(path, **data):
        return dataset_of(path, tmp_path, tokenizer=tokenizer, **data).describe(1)["data.train"]["examples"][0]

    assert "⟦<think>" in shown(FIELD_INPUTS / "reasoning.jsonl")
    assert "think" not in shown(FIELD_INPUTS / "reasoning.jsonl", chat_template_kwargs={"think": False})
    messages = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "!", "reasoning_content": "hm"}]
    record = {"messages": messages, "chat_template_kwargs": {"think": False}}
    assert "think" not in shown(write_records(tmp_path / "a.jsonl", [record]))


def test_what_a_template_does_not_know_or_leaves_out_is_named(tmp_path):
    tokenizer = make_tokenizer(tmp_path / "tokenizer", TEMPLATES["chatml"])
    messages = [{"role": "customer", "content": "?"}, {"role": "assistant", "content": "!"}]
    files = [write_records(tmp_path / "a.jsonl", [{"messages": messages}]), FIELD_INPUTS / "reasoning.jsonl"]
    stranger, reasoning = dataset_of(files, tmp_path, tokenizer=tokenizer).warnings
    assert "the role 'customer'" in stranger and "a.jsonl, line 1" in stranger
    assert "reasoning that the chat template leaves out" in reasoning


def test_an_answer_with_a_weight_of_zero_is_not_learnt(encoders):
    turns = [("user", "van"), ("assistant", "no"), ("user", "is"), ("assistant", "yes")]
    messages = [{"role": role, "content": text, "weight": int(text != "no")} for role, text in turns]
    ids, counted = encode((ours := encoders(TEMPLATES["gemma"])[0]), {"messages": messages})
    assert ours.tokenizer.decode([id_ for id_, on in zip(ids, counted, strict=True) if on]) == "yes"


def test_a_text_that_opens_with_the_bos_gets_no_second_one(tmp_path):
    records = [{"text": "<s>van"}, {"text": "van"}, {"prompt": "<s>van", "completion": " is"}]
    dataset = dataset_of(
        write_records(tmp_path / "a.jsonl", records), tmp_path, tokenizer=make_tokenizer(tmp_path / "t")
    )
    shown = [re.sub("[⟦⟧]", "", text) for text in dataset.describe(3)["data.train"]["examples"]]
    assert shown == ["<s>van</s>", "<s>van</s>", "<s>van is</s>"]


@pytest.mark.parametrize(
    "statement", ["messages.clear()", "dict.clear(messages[0])", "namespace(_hidden=1)", "messages.__class__.mro()"]
)
def test_a_template_is_held_to_the_limits_of_transformers_sandbox(encoders, statement):
    ours, theirs = encoders("{{ " + statement + " }}")
    with pytest.raises(jinja2.TemplateError):
        theirs.apply_chat_template([{"role": "user", "content": "?"}])
    with pytest.raises(InputError, match="does not fit the tokenizer's chat template"):
        ours.chat_prompt([{"role": "user", "content": "?"}])


def test_a_template_may_keep_values_in_a_namespace_or_a_dict(encoders):
    ours, _ = encoders(
        "{% set ns = namespace(a=dict(b=1)) %}{% set ns.c = dict.fromkeys('d', 2) %}{{ ns.a.b + ns.c.d }}"
    )
    assert ours.template.prompt([]) == "3"
