"""The OpenAI API, through its official client."""

import itertools
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import openai
import pytest

import splitfl
from splitfl.core import prometheus
from splitfl.engines.sequence import CacheIndex
from splitfl.inference import batcher, http
from splitfl.inference.generation import Generation
from splitfl.inference.session import Session
from splitfl.runs.stored import StoredRun
from tests.support.hub import job_for, make_model, on
from tests.support.jobs import train
from tests.support.processes import Ports, until

KEY = "sesame"
TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}{{ 'a:' if add_generation_prompt }}"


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
    stored, stop = StoredRun(run.path), threading.Event()
    with Ports() as ports, ThreadPoolExecutor(1) as pool:
        serving = pool.submit(http.serve, lambda: Session.of(stored), address := ports.take(), KEY, stop)
        client = openai.OpenAI(
            base_url=f"http://{address}/v1",
            api_key=KEY,
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )

        def is_up():
            try:
                return client.models.list()
            except openai.APIConnectionError:
                return serving.done()

        until(is_up)
        yield client
        stop.set()
        serving.result()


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
        ({"n": 2}, 400, "n: "),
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
