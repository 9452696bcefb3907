"""The OpenAI API, through its official client."""

import itertools
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import jsonschema
import openai
import pytest
import torch

import splitfl
from splitfl.core import prometheus
from splitfl.engines.sequence import CacheIndex
from splitfl.inference import batcher, http
from splitfl.inference.generation import Generation
from splitfl.inference.session import Session
from splitfl.runs.stored import StoredRun
from tests.support.hub import job_for, load_model, make_model, on
from tests.support.jobs import train
from tests.support.processes import until
from tests.support.serving import KEY, served

TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}{{ 'a:' if add_generation_prompt }}{{ x }}"
)


@pytest.fixture(scope="module")
def run(job, tmp_path_factory):
    """It knows ASCII. The backbone is on the other engine."""
    folder = tmp_path_factory.mktemp("served")
    (folder / "chat.jinja").write_text(TEMPLATE)
    settings = job_for(job, make_model(folder / "model", "mistral", vocab_size=128, max_position_embeddings=64))
    settings |= on("torch", ["embedding", "head"]) | {
        "model.embedding_blocks": 1,
        "model.head_blocks": 1,
        "train.steps": 0,
    }
    settings |= {"data.tokenizer": "bytes", "data.chat_template": str(folder / "chat.jinja")}
    return splitfl.Run(train(settings, folder / "run").path)


@pytest.fixture(scope="module")
def client(run):
    with served(run.path) as client:
        yield client


@pytest.fixture(scope="module")
def exported(run):
    run.export(run.path.parent / "export")
    return load_model(run.path.parent / "export")


def complete(client, prompt, **options):
    return client.completions.create(**{"model": "run", "prompt": prompt, "max_tokens": 12, "temperature": 0} | options)


def test_completions_are_the_text_of_generate_streamed_or_not(client, run):
    assert [model.id for model in client.models.list()] == [client.models.retrieve("run").id] == ["run"]
    found, expected = (
        complete(client, "Hello", temperature=0.8, seed=4),
        run.generate("Hello", max_tokens=12, temperature=0.8, seed=4),
    )
    assert (found.choices[0].text, found.choices[0].finish_reason, found.usage.total_tokens) == (expected, "length", 17)
    *pieces, usage = complete(
        client, "Hello", temperature=0.8, seed=4, stream=True, stream_options={"include_usage": True}
    )
    assert [piece.choices[0].text for piece in pieces] == list(expected) and usage.usage == found.usage
    stopped = complete(
        client, "Hello", temperature=0.8, seed=4, stop=[expected[2] + "\0\0", expected[5:8]], stream=True
    )
    assert "".join(piece.choices[0].text for piece in stopped) == expected[:5]


def test_a_chat_has_a_system_prompt_and_several_turns(client, run):
    turns = [("system", "Be"), ("user", [{"type": "text", "text": "Hi"}]), ("assistant", "Yo"), ("user", "And")]
    asked = {
        "model": "run",
        "messages": [{"role": role, "content": text} for role, text in turns],
        "max_tokens": 8,
        "temperature": 0,
    }
    expected = run.generate("s:Be;u:Hi;a:Yo;u:And;a:", max_tokens=8)
    assert client.chat.completions.create(**asked).choices[0].message.content == expected
    deltas = [piece.choices[0].delta for piece in client.chat.completions.create(**asked, stream=True)]
    assert "".join(delta.content for delta in deltas) == expected and deltas[0].role == "assistant"


def chat(client, **options):
    asked = {"model": "run", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8, "temperature": 0}
    return client.chat.completions.create(**asked | options)


def logprobs_of(model, text):
    with torch.no_grad():
        return model(torch.tensor([list(text.encode())])).logits[0].log_softmax(-1)


def test_a_request_gives_the_chat_template_its_keywords(client, run):
    answer = chat(client, extra_body={"chat_template_kwargs": {"x": "So"}})
    assert answer.choices[0].message.content == run.generate("u:Hi;a:So", max_tokens=8)


def test_each_prompt_of_a_batch_has_n_choices_streamed_or_not(client):
    asked = {"prompt": ["Hello", list(b"Bye")], "n": 2, "temperature": 1, "seed": 5}
    answer, streamed = complete(client, **asked), [""] * 4
    for (choice,) in (piece.choices for piece in complete(client, **asked, stream=True)):
        streamed[choice.index] += choice.text
    assert [choice.text for choice in answer.choices] == streamed and len(set(streamed)) == 4
    assert streamed[::2] == [complete(client, one, temperature=1, seed=5).choices[0].text for one in ("Hello", "Bye")]
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (8, len("".join(streamed)))


@pytest.mark.parametrize(("run_length", "budget"), [(256, 1000), (4, 1000), (4, 20)])
def test_echoed_logprobs_are_those_of_the_export(client, exported, monkeypatch, run_length, budget):
    monkeypatch.setattr("splitfl.runtime.party.generation.MAX_RUN", run_length)
    monkeypatch.setattr("splitfl.runtime.party.generation.CACHE_BUDGET", budget)
    prompts = ["A", "Hello, my parcel", "Good day"]
    choices = complete(client, prompts, echo=True, logprobs=2, max_tokens=6).choices
    for prompt, choice in zip(prompts, choices, strict=True):
        found, expected = choice.logprobs, logprobs_of(exported, choice.text)[:-1]
        assert choice.text.startswith(prompt) and found.tokens == list(choice.text)
        assert found.text_offset == list(range(len(prompt) + 6)) and found.token_logprobs[0] is None
        own = [float(row[byte]) for row, byte in zip(expected, choice.text[1:].encode(), strict=True)]
        assert found.token_logprobs[1:] == pytest.approx(own, abs=1e-4)
        assert [list(top)[:2] for top in found.top_logprobs[1:]] == [list(map(chr, row.topk(2)[1])) for row in expected]


def test_the_token_that_ends_a_completion_has_a_logprob(client):
    """lm-evaluation-harness drops the last one, as that of the one token that it has asked for."""
    (choice,) = complete(client, "Hi", echo=True, logprobs=1, max_tokens=1, logit_bias={0: 100}).choices
    assert (choice.text, choice.finish_reason, choice.logprobs.tokens) == ("Hi", "stop", ["H", "i", "\0"])


def test_a_chats_logprobs_are_the_models_own_streamed_or_not(client, exported):
    asked = {"logprobs": True, "top_logprobs": 3, "temperature": 0.5, "seed": 1}
    (choice,) = chat(client, **asked).choices
    expected = logprobs_of(exported, "u:Hi;a:" + choice.message.content)[6:-1]
    for entry, row in zip(choice.logprobs.content, expected, strict=True):
        assert entry.logprob == pytest.approx(float(row[entry.bytes[0]]), abs=1e-4)
        assert [top.logprob for top in entry.top_logprobs] == pytest.approx(row.topk(3)[0].tolist(), abs=1e-4)
    pieces = chat(client, **asked, stream=True)
    assert [entry for piece in pieces for entry in piece.choices[0].logprobs.content] == choice.logprobs.content


def test_the_repetition_penalty_is_that_of_transformers(client, exported):
    ids = exported.generate(torch.tensor([list(b"Hello")]), max_new_tokens=30, do_sample=False, repetition_penalty=1.7)
    found = complete(client, "Hello", max_tokens=30, extra_body={"repetition_penalty": 1.7}).choices[0].text
    assert found == bytes(ids[0, 5:].tolist()).decode() != complete(client, "Hello", max_tokens=30).choices[0].text


@pytest.mark.parametrize(("frequency", "presence"), [(-0.4, 0), (0, -1.5), (-1, 2)])
def test_the_other_penalties_and_the_bias_follow_openais_formula(client, exported, frequency, presence):
    text, counts = "Hello", torch.zeros(128)
    for _ in range(20):
        scores = logprobs_of(exported, text)[-1] - frequency * counts - presence * (counts > 0)
        scores[[0, 65]] += torch.tensor([-100, 1.5])
        counts[scores.argmax()] += 1
        text += chr(scores.argmax())
    options = {"frequency_penalty": frequency, "presence_penalty": presence, "logit_bias": {0: -100, 65: 1.5}}
    assert complete(client, "Hello", max_tokens=20, echo=True, **options).choices[0].text == text


def json_of(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def test_an_untrained_model_keeps_to_a_schema(client):
    properties = {"a": {"type": "integer", "minimum": 3, "maximum": 40}, "b": {"$ref": "#/$defs/word"}}
    schema = {"type": "object", "properties": properties, "required": ["a", "b"], "additionalProperties": False}
    schema["$defs"] = {"word": {"type": "string", "pattern": "^[a-z]{2,4}$"}}
    choices = chat(client, response_format=json_of(schema), max_tokens=40, temperature=1, seed=0, n=4).choices
    for choice in choices:
        jsonschema.validate(json.loads(choice.message.content), schema)
    assert {choice.finish_reason for choice in choices} == {"stop"} and len({c.message.content for c in choices}) > 1


def test_json_mode_gives_an_object(client):
    (choice,) = chat(client, response_format={"type": "json_object"}, logit_bias={ord("}"): 100, 0: 100}).choices
    assert json.loads(choice.message.content) == {}


TOOL = {"type": "function", "function": {"name": "find"}}
CALL = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "find", "arguments": "{}"}}]}


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"tools": [TOOL]}, "chat template leaves out tools; tune the model with"),
        ({"messages": [CALL]}, "chat template leaves out tool calls"),
        ({"tools": [TOOL, TOOL]}, "the same name"),
        ({"tools": [TOOL | {"function": {"name": "f", "parameters": {"type": "string"}}}]}, 'the type "object"'),
        ({"tools": [{"type": "function", "function": {}}]}, "tools.function.name: is missing"),
        ({"tools": [TOOL | {"padding": "A" * 70_000}]}, "at most 65,536 bytes"),
        ({"tools": [TOOL | {"deep": json.loads("[" * 70 + "]" * 70)}]}, "nested at most 64 deep"),
        ({"tool_choice": "required"}, "there is no tool"),
        ({"tool_choice": {"type": "function", "function": {"name": "lose"}}, "tools": [TOOL]}, "that is in tools"),
        ({"functions": [TOOL["function"]]}, "functions is not offered here; give them as tools"),
        ({"messages": [{"role": "assistant", "function_call": TOOL["function"]}]}, "use tool_calls"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "reads only text"),
        ({"top_logprobs": 2}, "top_logprobs needs logprobs"),
        ({"reasoning_effort": "low"}, "chat_template_kwargs"),
        ({"extra_body": {"chat_template_kwargs": {"messages": []}}}, "messages cannot be set here"),
        ({"response_format": {"type": "json_schema"}}, "give a schema as"),
        ({"response_format": json_of({"type": "array", "uniqueItems": True})}, "cannot be enforced .*uniqueItems"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_refused(client, options, reason):
    with pytest.raises(openai.BadRequestError, match=reason):
        chat(client, **options)


def test_fields_that_ask_for_nothing_are_taken(client):
    idle = {"user": "a", "store": False, "tools": [], "functions": [], "tool_choice": "none", "seed": None}
    assert chat(client, **idle).choices == chat(client).choices


@pytest.mark.parametrize("prompt", ["A" * 64, "A" * 40_000, [65] * 64, ["A", "A" * 64]], ids=lambda one: len(one))
def test_an_overflow_has_the_code_that_agents_look_for(client, prompt):
    with pytest.raises(openai.BadRequestError) as refusal:
        complete(client, prompt, stream=True)
    assert refusal.value.code == "context_length_exceeded"


@pytest.fixture
def rounds(monkeypatch):
    """By each party's cache: how many texts each round has, and how many tokens are then kept."""
    seen, advance = {}, CacheIndex.advance

    def watched(index, runs, fresh):
        stay = advance(index, runs, fresh)
        seen[index] = [*seen.get(index, []), (sum(run.count > 0 for run in runs), len(index.places))]
        return stay

    monkeypatch.setattr(CacheIndex, "advance", watched)
    return seen


def change_requests(monkeypatch, change):
    """On their way to the head."""
    ask = Generation.ask

    def changed(generation, request):
        if not request.cancel:
            change(request)
        ask(generation, request)

    monkeypatch.setattr(Generation, "ask", changed)


@pytest.mark.parametrize(("budget", "together"), [(1000, 6), (45, 3)])
def test_requests_at_once_are_batched_and_each_gets_its_own_text(client, rounds, monkeypatch, budget, together):
    monkeypatch.setattr("splitfl.runtime.party.generation.CACHE_BUDGET", budget)
    asked = [("ABCDEFGH"[number:] * 2, 6 + 2 * number) for number in range(6)]
    alone = [complete(client, prompt, max_tokens=count).choices[0].text for prompt, count in asked]
    arrivals = itertools.count(1)

    def await_all(request):
        request.more_follow = next(arrivals) < len(asked)

    change_requests(monkeypatch, await_all)
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda one: complete(client, one[0], max_tokens=one[1]).choices[0].text, asked)) == alone
    counts, cached = zip(*itertools.chain(*rounds.values()), strict=True)
    assert max(counts) >= together and max(cached) <= budget and len(set(alone)) == 6


@pytest.mark.parametrize("stream", [True, False])
def test_a_request_joins_a_text_that_is_being_written_and_a_hang_up_frees_that(client, rounds, monkeypatch, stream):
    alone = complete(client, "Hello").choices[0].text

    def never_end(request):
        if request.prompt == "A":
            request.max_tokens, request.max_context = 2**32 - 1, 0

    def kept():
        return [own[-1][1] for own in list(rounds.values())]

    until(lambda: kept() == [0, 0, 0])
    change_requests(monkeypatch, never_end)
    with closing(HTTPConnection(client.base_url.host, client.base_url.port)) as connection:
        body = json.dumps({"prompt": "A", "temperature": 0, "stream": stream})
        connection.request("POST", "/v1/completions", body, {"Authorization": f"Bearer {KEY}"})
        until(lambda: all(kept()))
        assert complete(client, "Hello").choices[0].text == alone
        assert all(max(own)[0] == 2 for own in rounds.values())
    until(lambda: kept() == [0, 0, 0])


@pytest.mark.parametrize(
    ("options", "status", "reason"),
    [
        ({"max_tokens": 10**9}, 400, "max_tokens: .* 4096"),
        ({"prompt": "A" * 64}, 400, "has 64 tokens, and the limit is 63"),
        ({"prompt": "A" * 64, "stream": True}, 400, "the limit is 63"),
        ({"prompt": "A" * 600_000}, 413, "longer than the limit"),
        ({"n": 33}, 400, "n: should be at most 32"),
        ({"prompt": ["A"] * 11, "n": 3}, 400, "the prompts times n should be at most 32"),
        ({"prompt": [65, 128]}, 400, "outside the model's vocabulary"),
        ({"prompt": [65, "A"]}, 400, "prompt: should be a text, a list of token ids"),
        ({"logit_bias": {128: 1}}, 400, "only tokens from 0 to 127"),
        ({"logprobs": 21}, 400, "logprobs: should be at most 20"),
        ({"suffix": "B"}, 400, "suffix is not offered here; write"),
        ({"best_of": 2}, 400, "best_of is not offered"),
        ({"extra_body": {"min_p": 0.1}}, 400, "min_p: is not offered by this server"),
        ({"extra_headers": {"Authorization": "Bearer other"}}, 401, "API key"),
    ],
)
def test_what_is_past_a_limit_is_refused(client, options, status, reason):
    with pytest.raises(openai.APIStatusError, match=reason) as refusal:
        complete(client, **{"prompt": "A"} | options)
    assert refusal.value.status_code == status


def test_too_many_requests_and_bodies_that_are_no_request_are_refused(client, monkeypatch):
    for body in (b"[", b"[]", b"\xff", b'{"prompt": "\\ud800"}', b"[" * 100_000):
        with closing(HTTPConnection(client.base_url.host, client.base_url.port)) as connection:
            connection.request("POST", "/v1/completions", body, {"authorization": f"Bearer {KEY}"})
            assert connection.getresponse().status == 400
    monkeypatch.setattr(batcher, "MAX_TEXTS", 0)
    with pytest.raises(openai.RateLimitError):
        complete(client, "A")


def test_an_address_that_others_reach_needs_a_key(run):
    with pytest.raises(splitfl.InputError, match="set an API key"):
        http.serve(lambda: Session.of(StoredRun(run.path)), "0.0.0.0:8000", None, threading.Event())


def test_generation_takes_this_sites_device_and_not_the_providers(run):
    path = run.path / "backbone" / "config.yaml"
    saved, expected = path.read_text(), run.generate("A", max_tokens=3)
    path.write_text(saved.replace("device: cpu", "device: gpu").replace("precision: fp32", "precision: bf16"))
    try:
        assert run.generate("A", max_tokens=3) == expected
    finally:
        path.write_text(saved)


def test_requests_and_their_tokens_are_counted_for_prometheus(client):
    def counts():
        asked = [("request_seconds_count", {"result": "answered"}), ("generated_tokens_total", {"model": "run"})]
        return [prometheus.REGISTRY.get_sample_value(f"splitfl_{name}", labels) or 0 for name, labels in asked]

    (requests, tokens), answer = counts(), complete(client, "Hello")
    until(lambda: counts() == [requests + 1, tokens + answer.usage.completion_tokens], 5)
