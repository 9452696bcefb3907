"""The user's own loss, and the user's rewards."""

import pytest
import torch

from splitfl.core.errors import InputError, PeerError
from splitfl.data.text.tokenizer import Piece, open_tokenizer
from tests.support import objectives
from tests.support.hub import load_model, on
from tests.support.jobs import assert_close, train
from tests.support.objectives import LORA, MODULE, job_of
from tests.support.text import write_records


@pytest.mark.parametrize("function", ["own_dpo", "own_dpo_of_logits"])
@pytest.mark.parametrize(
    ("family", "own"),
    [("llama", {}), ("gemma2", LORA), pytest.param("llama", on("mindspore"), marks=pytest.mark.slow)],
    ids=["built-in", "splitter", "mindspore"],
)
def test_dpo_written_as_an_own_loss_trains_as_dpo_does(function, family, own, model, tmp_path):
    settings = job_of("dpo", model(family), tmp_path) | own | {"train.beta": 0.2}
    built_in = train(settings | on("torch"), tmp_path / "built-in")
    run = train(settings | {"train.objective": f"{MODULE}:{function}"}, tmp_path / "own")
    assert run.losses == pytest.approx(built_in.losses, abs=1e-5)
    assert run.column("grad_norm") == pytest.approx(built_in.column("grad_norm"), rel=1e-4)
    assert_close(run.weights(), built_in.weights())
    if function == "own_dpo":
        assert [own["gap"] for own in run.column("own")] == pytest.approx(built_in.column("margin"), abs=1e-5)


@pytest.mark.slow
def test_dpo_on_mindspore_is_dpo_on_torch(model, tmp_path):
    settings = job_of("dpo", model("llama"), tmp_path)
    ours, theirs = (train(settings | on(engine), tmp_path / engine) for engine in ("mindspore", "torch"))
    assert ours.losses == pytest.approx(theirs.losses, abs=1e-5)
    assert_close(ours.weights(), theirs.weights())


def weighted(batch, logprobs):
    return -logprobs.sum(1) * logprobs.new_tensor(batch.columns["Weight"])


def test_an_own_loss_is_given_the_records_columns(model, tmp_path):
    def loss_with(weight):
        rows = [{"prompt": row["prompt"], "completion": "12", "Weight": weight} for row in objectives.records("dpo")]
        settings = job_of("dpo", model("llama"), tmp_path) | {"train.objective": f"{__name__}:weighted"}
        settings["data.train"] = str(write_records(tmp_path / f"{weight}.jsonl", rows))
        return train(settings | {"train.steps": 1}, tmp_path / str(weight)).losses[0]

    assert loss_with(3) == pytest.approx(3 * loss_with(1))


def test_a_reward_gets_chats_and_columns_as_in_trl(model, calls, tmp_path):
    rows = [{"prompt": [{"role": "user", "content": str(number)}], "Answer": number} for number in range(4)]
    settings = job_of("grpo", model("llama"), tmp_path) | {"train.steps": 1}
    run = train(settings | {"data.train": str(write_records(tmp_path / "chats.jsonl", rows))}, tmp_path / "run")
    (call,) = calls
    assert call["prompts"] == [row["prompt"] for row in rows for _ in range(3)]
    assert call["Answer"] == [number for number in range(4) for _ in range(3)]
    assert [[message["role"] for message in answer] for answer in call["completions"]] == [["assistant"]] * 12
    assert run.column("tokens") == [sum(map(len, call["completion_ids"]))]
    assert run.column("own") == [{"rewards/vowels": run.column("reward")[0]}]


async def for_some(completions, log_metric):
    log_metric("judged", 4)
    return [None if number % 3 else 10 for number in range(len(completions))]


def test_rewards_are_added_and_none_counts_for_nothing(model, tmp_path):
    settings = job_of("grpo", model("llama"), tmp_path) | {"train.steps": 1}
    run = train(settings | {"train.rewards": [f"{MODULE}:vowels", f"{__name__}:for_some"]}, tmp_path / "run")
    (own,) = run.column("own")
    assert (own["rewards/for_some"], own["judged"]) == (10, 4)
    assert run.column("reward")[0] == pytest.approx(own["rewards/vowels"] + 10 / 3)


def test_a_run_is_not_continued_with_other_rewards(model, tmp_path):
    settings = job_of("grpo", model("llama"), tmp_path)
    train(settings | {"train.steps": 1}, tmp_path / "run")
    with pytest.raises(InputError, match=r"started with another train\.rewards"):
        train(settings | {"train.rewards": f"{__name__}:for_some"}, tmp_path / "run")


def broken(completions, **_):
    return 1 / 0


def too_few(completions, **_):
    return [1]


def constant(batch, logprobs):
    return 1.0


def by_token(batch, logprobs):
    return logprobs


@pytest.mark.parametrize(
    ("objective", "changes", "message"),
    [
        ("grpo", {"train.rewards": f"{__name__}:broken"}, r"broken failed in .*functions.py, line \d+: ZeroDivision"),
        ("grpo", {"train.rewards": f"{__name__}:too_few"}, "for each of its 12 completions"),
        ("grpo", {"train.rewards": []}, "GRPO needs a reward function"),
        ("dpo", {"train.objective": f"{__name__}:constant"}, "should return a torch tensor"),
        ("dpo", {"train.objective": f"{__name__}:by_token"}, "a loss for each of its 2 examples"),
        ("dpo", {"train.objective": f"{__name__}:too_few"}, r"a function of \(batch, logprobs\)"),
        ("dpo", {"privacy.dp": 8}, "privacy.dp covers only"),
        ("kto", {"train.objective": "dpo"}, 'needs a "chosen" and a "rejected"'),
        ("grpo", {"train.objective": "kto", "train.rewards": []}, 'needs a "prompt", a "completion" and a "label"'),
    ],
)
def test_a_mistake_ends_the_run_with_its_cause(objective, changes, message, model, tmp_path):
    with pytest.raises((InputError, PeerError), match=message):
        train(job_of(objective, model("llama"), tmp_path) | changes, tmp_path / "run")


@pytest.mark.parametrize("family", ["mistral", "gemma2"])
def test_answers_are_the_models_own_in_any_number_of_waves(family, model, calls, monkeypatch, tmp_path):
    """In an evaluation they are the likeliest ones, which transformers can check."""
    settings = job_of("grpo", model(family), tmp_path) | {"train.steps": 1}
    settings["data.eval"] = str(write_records(tmp_path / "held-out.jsonl", objectives.records("grpo", 3, seed=1)))
    train(settings, tmp_path / "together")
    monkeypatch.setattr("splitfl.runtime.party.objective_flow.CACHE_BUDGET", 40)
    monkeypatch.setattr("splitfl.runtime.party.objective_flow.MAX_RUN", 5)
    train(settings, tmp_path / "apart")
    evaluated, sampled, _, evaluated_apart, sampled_apart, _ = (call["completion_ids"] for call in calls)
    assert (evaluated_apart, sampled_apart) == (evaluated, sampled)
    assert len(set(map(tuple, sampled))) > 6

    plain, tokenizer = load_model(settings["model.pretrained"]), open_tokenizer(settings["model.pretrained"], None)
    for prompt, answer in zip(calls[0]["prompts"], evaluated, strict=True):
        ids = [0, *tokenizer.encode([Piece("", prompt, "")])[0], *answer]
        assert plain(torch.tensor([ids[:-1]])).logits[0, -len(answer) :].argmax(-1).tolist() == answer
