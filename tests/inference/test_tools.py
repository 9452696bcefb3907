"""An agent's loop through the official client, on a tiny model that was tuned for it under a mask."""

import json

import jsonschema
import openai
import pydantic
import pytest
import tokenizers

from splitfl.privacy.masking import TABLE
from splitfl.runtime.party.decoding import Decoder
from tests.support.hub import make_model, on
from tests.support.jobs import train
from tests.support.serving import TOOL_TEMPLATES, served
from tests.support.text import write_records

pytestmark = pytest.mark.slow

EMAIL, OTHER_EMAIL = "ines@example.org", "tariq@example.net"


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


TOOLS = [tool("find_order", email={"type": "string"}), tool("track", order={"type": "integer"})]


def asks(text):
    return {"role": "user", "content": text}


def calls(*made):
    functions = [{"name": name, "arguments": json.dumps(arguments)} for name, arguments in made]
    return {"role": "assistant", "tool_calls": [{"type": "function", "function": one} for one in functions]}


LOOP = [
    asks(f"Where is the parcel of {EMAIL} now?"),
    calls(("find_order", {"email": EMAIL})),
    {"role": "tool", "content": "7"},
    calls(("track", {"order": 7})),
    {"role": "tool", "content": "Leeds"},
    {"role": "assistant", "content": "It is in Leeds."},
]
BOTH = [asks("Track 1 and 2."), calls(("track", {"order": 1}), ("track", {"order": 2}))]
GREETING = [asks("Hello"), {"role": "assistant", "content": "Good day."}]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder, chats = tmp_path_factory.mktemp("agent"), [LOOP, BOTH, GREETING]
    base = make_model(folder / "base", "qwen3", vocab_size=400, hidden_size=64, max_position_embeddings=256)
    tokenizer, specials = (
        tokenizers.ByteLevelBPETokenizer(),
        ["<|im_end|>", "<|im_start|>", "<tool_call>", "</tool_call>"],
    )
    texts = [json.dumps(chats).replace("\\", ""), "system tools " * 9]
    tokenizer.train_from_iterator(texts, 400, min_frequency=1, special_tokens=specials, show_progress=False)
    tokenizer.save(str(base / "tokenizer.json"))
    settings = {"eos_token": "<|im_end|>", "chat_template": TOOL_TEMPLATES["hermes"]}
    (base / "tokenizer_config.json").write_text(json.dumps(settings))
    data = write_records(folder / "chats.jsonl", [{"messages": chat, "tools": TOOLS} for chat in chats])
    (table := folder / "run" / "head" / TABLE).parent.mkdir(parents=True)
    table.write_text(json.dumps({"format_version": 1, "secret": "5e" * 32}) + "\n")
    job = on("torch") | {"model.pretrained": str(base), "data.train": str(data), "data.eval_fraction": None}
    job |= {
        "privacy.mask.detect": ["email", "password"],
        "privacy.mask.model": None,
        "data.seq_length": 192,
        "lora.rank": 0,
    }
    job |= {"train.batch_size": 3, "train.micro_batches": 1, "train.steps": 60, "train.checkpoint_every": 0}
    job |= {"optimizer.lr": 1e-2, "optimizer.warmup_steps": 0, "optimizer.decay_steps": 120}
    return train(job, folder / "run")


@pytest.fixture(scope="module")
def client(run):
    with served(run.path) as client:
        yield client


def asked(messages, **options):
    return {"model": "run", "messages": messages, "tools": TOOLS, "temperature": 0, "max_tokens": 90} | options


def whole(client, messages, **options):
    return client.chat.completions.create(**asked(messages, **options)).choices[0]


def streamed(client, messages, **options):
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in client.chat.completions.create(**asked(messages, **options), stream=True):
        state.handle_chunk(chunk)
    return state.get_final_completion().choices[0]


def made(choice):
    return [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or []]


@pytest.fixture
def read_by_the_model(run, monkeypatch):
    """Gives the text of all the tokens that have gone round the parties."""
    seen, go_round = [], Decoder.go_round
    monkeypatch.setattr(Decoder, "go_round", lambda self, runs, ids: seen.extend(ids) or go_round(self, runs, ids))
    return lambda: tokenizer_of(run).decode(seen)


def tokenizer_of(run):
    return tokenizers.Tokenizer.from_file(str(run.path.parent / "base" / "tokenizer.json"))


@pytest.mark.parametrize("ask", [whole, streamed])
def test_the_client_completes_a_loop_of_tool_calls(client, read_by_the_model, ask):
    functions = {"find_order": lambda email: {EMAIL: "7"}[email], "track": lambda order: {7: "Leeds"}[order]}
    messages = LOOP[:1]
    while (choice := ask(client, messages)).finish_reason == "tool_calls":
        assert not choice.message.content
        messages.append(choice.message)
        for call, (name, arguments) in zip(choice.message.tool_calls, made(choice), strict=True):
            messages.append({"role": "tool", "tool_call_id": call.id, "content": functions[name](**arguments)})
    assert (len(messages), choice.message.content, choice.finish_reason) == (5, "It is in Leeds.", "stop")
    assert "@" in read_by_the_model() and EMAIL not in read_by_the_model()


@pytest.mark.parametrize("ask", [whole, streamed])
def test_parallel_calls_have_their_own_ids_and_can_be_turned_off(client, ask):
    choice = ask(client, BOTH[:1])
    assert made(choice) == [("track", {"order": 1}), ("track", {"order": 2})]
    assert len({call.id for call in choice.message.tool_calls}) == 2
    assert made(ask(client, BOTH[:1], parallel_tool_calls=False)) == [("track", {"order": 1})]


SMALL = [tool("find_order", email={"enum": [OTHER_EMAIL]}), tool("track", order={"enum": [3, 4]})]


def test_a_call_is_made_only_if_it_is_required(client):
    assert whole(client, GREETING[:1]).message.content == "Good day."
    choice = whole(client, GREETING[:1], tools=SMALL, tool_choice="required", parallel_tool_calls=False)
    assert choice.finish_reason == "tool_calls"
    assert made(choice) in (
        [("find_order", {"email": OTHER_EMAIL})],
        [("track", {"order": 3})],
        [("track", {"order": 4})],
    )


def test_a_named_tool_is_called_and_the_model_writes_its_listed_value_masked(client, read_by_the_model):
    choice = whole(client, BOTH[:1], tools=SMALL, tool_choice={"type": "function", "function": {"name": "find_order"}})
    assert made(choice) == [("find_order", {"email": OTHER_EMAIL})]
    assert "@" in read_by_the_model() and OTHER_EMAIL not in read_by_the_model()


def test_a_tool_that_takes_a_password_can_be_required(client):
    tools = [tool("log_in", password={"type": "null"}, email={"type": "null"})]
    choice = whole(client, GREETING[:1], tools=tools, tool_choice="required", parallel_tool_calls=False)
    assert made(choice) == [("log_in", {"password": None, "email": None})]


def test_with_no_choice_of_tool_the_model_is_shown_none(client, read_by_the_model):
    assert not whole(client, BOTH[:1], tool_choice="none", max_tokens=20).message.tool_calls
    assert read_by_the_model().startswith("user\nTrack")


def test_a_strict_tool_gets_arguments_of_its_schema_and_text_stays_free(client):
    strict = [TOOLS[0], SMALL[1] | {"function": SMALL[1]["function"] | {"strict": True}}]
    assert whole(client, GREETING[:1], tools=strict).message.content == "Good day."
    name, arguments = made(whole(client, BOTH[:1], tools=strict, parallel_tool_calls=False))[0]
    assert name == "track"
    jsonschema.validate(arguments, SMALL[1]["function"]["parameters"])


def test_the_client_parses_an_answer_into_its_class_with_the_real_values(client, read_by_the_model):
    class Contact(pydantic.BaseModel):
        email: str = pydantic.Field(json_schema_extra={"const": OTHER_EMAIL})
        is_urgent: bool

    answer = client.chat.completions.parse(model="run", messages=GREETING[:1], response_format=Contact)
    assert answer.choices[0].message.parsed.email == OTHER_EMAIL and OTHER_EMAIL not in read_by_the_model()


def test_a_listed_value_is_masked_if_only_the_chat_shows_it_to_be_secret(client, read_by_the_model):
    schema = {"type": "json_schema", "json_schema": {"schema": {"const": "tr0ub4dor"}}}
    choice = whole(client, [asks("My password is tr0ub4dor")], tools=[], response_format=schema)
    assert choice.message.content == '"tr0ub4dor"' and "tr0ub4dor" not in read_by_the_model()


def test_a_model_may_call_a_tool_in_place_of_its_json_answer(client):
    schema = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "boolean"}}}
    assert made(whole(client, BOTH[:1], response_format=schema))[0] == ("track", {"order": 1})


def test_no_field_of_a_chat_carries_an_identifier_past_the_mask(client, read_by_the_model):
    history = [asks("Hi"), calls(("track", {"to": f'"{OTHER_EMAIL}"'})), {"role": "tool", "content": OTHER_EMAIL}]
    whole(client, history, max_tokens=1)
    assert read_by_the_model().count("@") == 2 and OTHER_EMAIL not in read_by_the_model()


def test_a_result_with_half_of_a_surrogate_pair_is_masked(client, read_by_the_model):
    whole(client, [{"role": "tool", "content": json.dumps(["\ud800", OTHER_EMAIL])}], max_tokens=1)
    assert "@" in read_by_the_model() and OTHER_EMAIL not in read_by_the_model()


def test_a_prompt_of_tokens_is_masked_and_echoed_as_it_came(client, run, read_by_the_model):
    ids = tokenizer_of(run).encode(f"Write to {OTHER_EMAIL} now").ids
    answer = client.completions.create(model="run", prompt=ids, max_tokens=0, echo=True)
    assert answer.choices[0].text == f"Write to {OTHER_EMAIL} now"
    assert "@" in read_by_the_model() and OTHER_EMAIL not in read_by_the_model()


def test_a_prompt_that_the_mask_changes_is_not_scored(client, run):
    before = (run.path / "head" / TABLE).read_bytes()
    with pytest.raises(openai.BadRequestError, match="does not score the prompt's own tokens"):
        client.completions.create(model="run", prompt="To new@example.com", echo=True, logprobs=1)
    assert (run.path / "head" / TABLE).read_bytes() == before


@pytest.mark.parametrize(
    "schema",
    [{"type": "string", "pattern": r"^kim@example\.com$"}, {"type": "object", "required": ["kim@example.com"]}],
)
def test_a_schema_that_would_force_an_identifier_is_refused(client, run, schema):
    before = (run.path / "head" / TABLE).read_bytes()
    with pytest.raises(openai.BadRequestError, match="holds an identifier that privacy"):
        whole(client, GREETING[:1], response_format={"type": "json_schema", "json_schema": {"schema": schema}})
    assert (run.path / "head" / TABLE).read_bytes() == before
