"""Speculative decoding and shared prefixes give the text that comes without them, in fewer rounds or tokens."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from splitfl.core.errors import InputError
from splitfl.data.text.tokenizer import open_tokenizer
from splitfl.engines.sequence import CacheIndex, Run, common_length
from splitfl.engines.torch.draft_model import DraftModel
from splitfl.inference.generation import Generation
from splitfl.inference.session import Session
from splitfl.job.load import override
from splitfl.job.resolved import Mode
from splitfl.runs.stored import StoredRun
from splitfl.runtime.party import drafts
from splitfl.runtime.party.decoding import Decoder
from splitfl.transport.wire import splitfl_pb2 as pb
from tests.support.hub import OTHER_SHAPES, ROTARY, job_for, make_model, on
from tests.support.jobs import train

PLAIN = {"generation.drafts": "none", "generation.prefix_cache": False}
START = "ABCDEFGHIJKLMNOPQRST"


@pytest.fixture(scope="module")
def runs(job, tmp_path_factory):
    made = {}

    def run_of(family, **settings):
        if (key := (family, str(settings))) not in made:
            folder = tmp_path_factory.mktemp(family)
            model = make_model(folder / "model", family, max_position_embeddings=64)
            own = {"data.tokenizer": "bytes", "train.steps": 0, "model.embedding_blocks": 1, "data.eval": None}
            made[key] = train(job_for(job, model) | on("torch") | own | settings, folder / "run").path
        return made[key]

    return run_of


@pytest.fixture
def rounds(monkeypatch):
    """The runs of each."""
    seen, go_round = [], Decoder.go_round

    def watched(decoder, runs, ids):
        seen.append([run for run in runs if run.count])
        return go_round(decoder, runs, ids)

    monkeypatch.setattr(Decoder, "go_round", watched)
    return seen


def written(run, batches, settings, **options):
    """For each prompt of each batch in turn: its tokens' spellings and log-probabilities."""

    def ask(_, mailbox, step):
        generation, found = Generation(mailbox, step), []
        for prompts in batches:
            fields = {"max_tokens": 16, "top_p": 1, "logprobs": 0} | options
            own = [[] for _ in prompts]
            for piece in generation.pieces([pb.Generate(prompt=prompt, **fields) for prompt in prompts]):
                own[piece.text_id] += [(token.spelling, token.logprob) for token in piece.tokens]
            found += own
        return found

    stored = StoredRun(run)
    return Session.of(stored, override(stored.config(), settings))._run(Mode.SERVE, ask)


def assert_same(ours, theirs):
    for one, other in zip(ours, theirs, strict=True):
        assert [spelling for spelling, _ in one] == [spelling for spelling, _ in other]
        assert [logprob for _, logprob in one] == pytest.approx([logprob for _, logprob in other], abs=1e-4)


ENGINES = [("mistral", "torch"), ("gemma2", "torch"), pytest.param("mistral", "mindspore", marks=pytest.mark.slow)]


@pytest.mark.parametrize(("family", "engine"), ENGINES)
@pytest.mark.parametrize("temperature", [0, 1])
def test_drafts_that_go_wrong_after_two_tokens_change_nothing_but_the_rounds(
    runs, rounds, monkeypatch, family, engine, temperature
):
    run, prompts = runs(family), [["AB", "C"]]
    expected = written(run, prompts, PLAIN | on(engine), temperature=temperature)
    texts = {ord(one[0]): [*one.encode(), *(s[0] for s, _ in own)] for one, own in zip(*prompts, expected, strict=True)}

    def half_right(context, limit):
        coming = texts[context[0]][len(context) :]
        return [*coming[:2], *((token + 1) % 90 for token in coming[2:5])][:limit]

    monkeypatch.setattr(drafts, "looked_up", half_right)
    rounds.clear()
    assert_same(written(run, prompts, on(engine), temperature=temperature), expected)
    assert len(list(filter(None, rounds))) == 6


@pytest.mark.parametrize(("family", "engine"), ENGINES)
def test_a_shared_prefix_is_read_once_within_a_batch_and_after_it(runs, rounds, family, engine):
    batches = [[START + "12", START + "345", "9" + START], [START + "1777"]]
    expected = written(runs(family), batches, PLAIN | on(engine), max_tokens=4)
    rounds.clear()
    settings = on(engine) | {"generation.drafts": False, "generation.prefix_cache": True}
    assert_same(written(runs(family), batches, settings, max_tokens=4), expected)
    assert [run.count for own in rounds for run in own if run.count > 1] == [22, 21, 3, 3]


def test_by_default_only_the_texts_of_one_request_share_a_prefix(runs, rounds):
    def ask(_, mailbox, step):
        generation, ended = Generation(mailbox, step), set()
        for number, (more_follow, tokens) in enumerate([(True, 30), (False, 30), (False, 1), (False, 1)]):
            fields = {"text_id": number, "more_follow": more_follow, "max_tokens": tokens, "top_p": 1}
            generation.ask(pb.Generate(prompt=START + "12", **fields))
            while number >= 2 and len(ended) <= number:
                if (piece := generation.poll()) and piece.last:
                    ended.add(piece.text_id)

    stored = StoredRun(runs("mistral"))
    Session.of(stored, stored.config(pairs=["generation.drafts=none"]))._run(Mode.SERVE, ask)
    assert [run.count for own in rounds for run in own if run.count > 1] == [22, 22, 22]


def test_a_text_that_outgrows_the_context_is_as_without_drafts(runs):
    batches = [[START * 3, START * 2]]
    assert_same(*(written(runs("mistral"), batches, settings, max_tokens=40) for settings in ({}, PLAIN)))


@pytest.mark.filterwarnings("error:.*past_key_values")
def test_a_draft_model_that_is_the_model_itself_is_always_right(runs, rounds, tmp_path, monkeypatch):
    monkeypatch.setattr("splitfl.engines.torch.draft_model._SURE", 0)
    run = runs("mistral")
    StoredRun(run).export(tmp_path / "model")
    expected = written(run, [["AB"]], PLAIN)
    rounds.clear()
    assert_same(written(run, [["AB"]], {"generation.drafts": str(tmp_path / "model")}), expected)
    assert [run.count for own in rounds for run in own] == [2, 7, 7, 1]


def test_a_draft_model_that_is_not_there_is_named(runs, tmp_path):
    with pytest.raises(InputError, match=r"generation\.drafts"):
        Session.of(
            StoredRun(runs("mistral")), StoredRun(runs("mistral")).config(pairs=[f"generation.drafts={tmp_path}"])
        ).generate([pb.Generate(prompt="A", max_tokens=1, top_p=1)])


@pytest.mark.parametrize("family", ["mamba", "lfm2"])
def test_a_draft_model_with_a_recurrent_state_is_refused(tmp_path, monkeypatch, family):
    monkeypatch.setitem(OTHER_SHAPES, "lfm2", ROTARY | {"layer_types": ["conv", "full_attention", "conv"]})
    with pytest.raises(InputError, match=r"generation\.drafts: .* has a recurrent state"):
        DraftModel(str(make_model(tmp_path, family)), open_tokenizer("bytes"))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mistral", {"privacy.activations": {"clip": 1e3, "noise": 1e-9}}),
        pytest.param("mamba", {}, marks=pytest.mark.slow),
    ],
)
def test_under_noise_or_with_a_recurrent_state_every_token_crosses_once(runs, rounds, monkeypatch, family, settings):
    monkeypatch.setattr(drafts, "looked_up", lambda *_: [65])
    written(runs(family, **settings), [[START], [START]], {}, max_tokens=3)
    assert [run.count for own in rounds for run in own] == [20, 1, 1] * 2


@pytest.mark.parametrize(
    ("context", "draft"), [("a", ""), ("abc", ""), ("abca", "b"), ("abcdefgxbzab", "cdef"), ("ab1ab2ab", "2ab")]
)
def test_a_draft_follows_the_longest_and_then_the_latest_match(context, draft):
    assert bytes(drafts.looked_up(list(context.encode()), 9)).decode() == draft


@given(st.lists(st.integers(0, 1), max_size=6), st.lists(st.integers(0, 1), max_size=6))
def test_the_common_length_is_that_of_the_longest_equal_start(first, second):
    shorter = min(len(first), len(second))
    assert common_length(first, second) == max(n for n in range(shorter + 1) if first[:n] == second[:n])


@given(st.data())
def test_a_token_sees_its_own_text_whatever_is_dropped_and_shared(data):
    index, texts, cache, made = CacheIndex(), {}, np.empty(0, int), 0
    for _ in range(5):
        runs, before = [], dict(texts)
        for text in data.draw(st.lists(st.integers(1, 3), unique=True, min_size=1)):
            prefix = data.draw(st.integers(0, 3))
            start = before.get(prefix or text, [])
            run = Run(text, data.draw(st.integers(0, len(start))), data.draw(st.integers(0, 3)), prefix=prefix)
            texts[text] = start[: run.past] + list(range(made, made := made + run.count))
            runs.append(run)
        stay = index.advance(runs, False)
        new = [token for run in runs for token in texts[run.text][run.past :]]
        cache = np.array([*(cache if stay is None else cache[stay]), *new], int)
        assert set(cache) == {token for own in texts.values() for token in own}
        if new:
            expected = [texts[run.text][: run.past + n + 1] for run in runs for n in range(run.count)]
            assert [cache[row].tolist() for row in index.visible()[0, 0]] == expected
