"""What training teaches as a tool call is read back as that call, and is what a forced call may be."""

import json

import numpy as np
import pytest
import tokenizers

from splitfl.core.errors import InputError
from splitfl.data.text.call_syntax import Call, CallReader, syntaxes
from splitfl.data.text.chat_template import ChatTemplate
from splitfl.data.text.records import Chat
from splitfl.data.text.spellings import Spellings
from splitfl.data.text.tokenizer import Piece, open_tokenizer
from splitfl.runtime.party import grammars
from tests.support.serving import TOOL_TEMPLATES
from tests.support.text import TEMPLATES

ENDS = ["</s>", "<|im_end|>", "<|eot_id|>"]
CALLS = [Call("find", {"what": 'a "}" in 漢字', "deep": {"in": [1, None]}}), Call("find_all", {})]
NAMES = [call.name for call in CALLS]
TOOLS = [{"type": "function", "function": {"name": name}} for name in NAMES]
FORMS = [(name, {}) for name in TOOL_TEMPLATES] + [("hermes", {"think": True})]


@pytest.fixture(scope="module", params=["bytes", "pieces"])
def tokenizer(request, tmp_path_factory):
    """Byte-level, or SentencePiece with its space before a text. The marks of calls are special tokens."""
    specials = ["<s>", *ENDS, "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]"]
    if request.param == "bytes":
        made = tokenizers.ByteLevelBPETokenizer()
        made.train_from_iterator([json.dumps(TOOLS), *TOOL_TEMPLATES.values()], 400, show_progress=False)
    else:
        pieces = [f"<0x{byte:02X}>" for byte in range(256)] + ["▁", "[", "{", '"', "▁[", '{"']
        vocabulary = {piece: id_ for id_, piece in enumerate(pieces)}
        made = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("▁", "["), ("{", '"')], byte_fallback=True))
        made.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        steps = tokenizers.decoders
        made.decoder = steps.Sequence(
            [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)]
        )
    made.add_special_tokens(specials)
    folder = tmp_path_factory.mktemp("tokenizer")
    made.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"}))
    return open_tokenizer(str(folder / "tokenizer.json"))


def template_of(tokenizer, source):
    tokenizer.chat_templates = {"default": source}
    return ChatTemplate(tokenizer)


def learnt(template, calls, keywords, content=""):
    """What the loss counts of an answer with those calls, without the token that ends it."""
    written = [{"id": "a1b2c3d4e", "function": {"name": name, "arguments": json.dumps(given)}} for name, given in calls]
    messages = [{"role": "user", "content": "Go."}, {"role": "assistant", "content": content, "tool_calls": written}]
    text, [(start, stop)] = template.render(Chat(messages, 0, keywords | {"tools": TOOLS}, ""), print, str)
    return next(text[start:stop].removesuffix(end) for end in ENDS if text[:stop].endswith(end))


def read(template, text, keywords=None):
    """A character at a time."""
    reader = CallReader(syntaxes(template, keywords or {}, ENDS), NAMES)
    shown = "".join(map(reader.add, text))
    rest, calls = reader.finish()
    return shown + rest, calls


def fits(tokenizer, sources, text):
    spellings = Spellings(tokenizer, tokenizer.vocab_size)
    constraint = grammars.Constraint(sources, spellings, [tokenizer.eod_id], [])
    (ids,) = tokenizer.encode([Piece("", "<s>" + text, "")])
    for token in [*ids[1:], tokenizer.eod_id]:
        if not np.isfinite(constraint.applied_to(np.zeros(tokenizer.vocab_size))[token]):
            return False
        if token != tokenizer.eod_id:
            constraint.add(token)
    return True


@pytest.mark.parametrize(("name", "keywords"), FORMS)
def test_the_calls_of_a_training_example_are_read_back(tokenizer, name, keywords):
    template, calls = template_of(tokenizer, TOOL_TEMPLATES[name]), CALLS[:1] if name == "llama3" else CALLS
    assert read(template, learnt(template, calls, keywords), keywords) == ("", calls)


@pytest.mark.parametrize(("name", "keywords"), FORMS)
def test_the_grammars_take_a_training_example_and_no_other_tool(tokenizer, name, keywords):
    template, calls = template_of(tokenizer, TOOL_TEMPLATES[name]), CALLS[:1] if name == "llama3" else CALLS
    syntax, text = syntaxes(template, keywords, ENDS)[0], learnt(template, calls, keywords)
    tools = dict.fromkeys(NAMES, grammars.Arguments({"type": "object"}, True))
    forced, free = [grammars.for_calls(syntax, tools, False)], grammars.for_text_or_calls(syntax, tools, False)
    for answer, expected in {
        text: [True, True],
        "Hi {": [False, True],
        text.replace("find", "lose"): [False] * 2,
    }.items():
        assert [fits(tokenizer, sources, answer) for sources in (forced, free)] == expected


def test_the_text_before_a_call_is_content(tokenizer):
    template = template_of(tokenizer, TOOL_TEMPLATES["hermes"])
    assert read(template, learnt(template, CALLS, {}, "I will < look.")) == ("I will < look.", CALLS)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", '<tool_call>{"name":"find_all","arguments":{}}</tool_call>\n'),
        ("mistral", '[TOOL_CALLS][{"name": "find_all", "arguments": {}}]'),
        ("mistral", '[TOOL_CALLS] [{"arguments": {}, "name": "find_all", "id": "abcdefghi"}]'),
    ],
)
def test_a_call_may_have_other_spaces_another_order_and_no_id(tokenizer, name, text):
    assert read(template_of(tokenizer, TOOL_TEMPLATES[name]), text) == ("", CALLS[1:])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", 'So <tool_call>\n{"name": "find", "arguments": {"what": '),
        ("hermes", '<tool_call>\n{"name": "unknown", "arguments": {}}\n</tool_call> '),
        ("llama3", '{"name": "Ines", "age": 30}'),
        ("llama3", 'Write {"name": "find", "parameters": {}}'),
    ],
)
def test_what_only_looks_like_a_call_stays_text(tokenizer, name, text):
    assert read(template_of(tokenizer, TOOL_TEMPLATES[name]), text) == (text, [])


def test_a_template_without_calls_in_json_is_refused(tokenizer):
    as_tags = TOOL_TEMPLATES["hermes"].replace("arguments | tojson", "arguments | items | map('join', '=') | join")
    for source in (TEMPLATES["chatml"], as_tags):
        with pytest.raises(InputError, match="does not write tool calls with a name and JSON arguments"):
            syntaxes(template_of(tokenizer, source), {}, ENDS)
