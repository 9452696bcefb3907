"""An objective in every shape of federation, and through failures."""

import numpy as np
import pytest

import splitfl
from splitfl.engines.torch.stage import LanguageStage
from splitfl.job.load import build
from splitfl.launch import verify
from tests.support import objectives
from tests.support.faults import Fault
from tests.support.jobs import PARTIES, assert_close, assert_identical, assert_same_run, train
from tests.support.objectives import LORA, MODULE, job_of
from tests.support.taps import Tap
from tests.support.text import write_records

OBJECTIVES = ["dpo", "kto", "grpo"]


def with_owners(objective, settings, folder):
    """The last one's second batch is short."""
    settings = {key: value for key, value in settings.items() if key != "data.train"}
    for seed, (owner, count) in enumerate({"east": 8, "north": 9, "south": 5}.items()):
        data = write_records(folder / f"{owner}.jsonl", objectives.records(objective, count, seed))
        settings[f"owners.{owner}.train"] = str(data)
    return settings


@pytest.mark.parametrize(("objective", "backbones"), [("dpo", 1), ("kto", 0), ("grpo", 1)])
def test_many_owners_train_as_the_unsplit_model_does(objective, backbones, model, tmp_path):
    settings = with_owners(objective, job_of(objective, model("llama"), tmp_path), tmp_path) | LORA
    comparison = verify.compare(build(settings | {"model.backbones": backbones}), 2, tmp_path / "run")
    assert comparison.beyond(1e-4) == []


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_the_cuts_and_the_micro_batches_change_nothing(objective, model, tmp_path):
    settings = job_of(objective, model("llama"), tmp_path) | {"data.eval_fraction": 0.25}
    one = train(settings | {"train.micro_batches": 1}, tmp_path / "one")
    chain = {"train.micro_batches": 3, "model.backbones": 2, "model.embedding_blocks": 0}
    other = train(settings | chain, tmp_path / "other")
    assert other.losses == pytest.approx(one.losses, abs=1e-5)
    assert other.column("loss", "eval") == pytest.approx(one.column("loss", "eval"), abs=1e-5)
    assert_close(other.weights(), one.weights())


@pytest.mark.parametrize(
    ("victim", "moment"),
    [
        ("backbone", ("embedding", "backbone", "extend", 2, 4)),
        ("head", ("head", "embedding", "extend", 2, 3)),
        ("embedding", ("embedding", "backbone", "activations", 2, 8)),
    ],
)
def test_a_run_that_is_killed_while_it_samples_ends_with_the_same_bits(victim, moment, model, monkeypatch, tmp_path):
    settings = job_of("grpo", model("llama"), tmp_path) | LORA | {"train.steps": 3, "lora.dropout": 0.1}
    settings |= {"wire.activations": "q8", "wire.gradients": "q8", "optimizer.type": "adamw"}
    undisturbed, fault = train(settings, tmp_path / "undisturbed"), Fault(monkeypatch, victim, moment)
    assert_same_run(fault.train(settings, tmp_path / "killed"), undisturbed)
    assert fault.starts[victim] == 2


@pytest.mark.parametrize(("objective", "method"), [("grpo", "extend"), ("dpo", "forward")])
def test_an_overflow_in_sampling_or_in_the_reference_skips_the_step_for_all(
    objective, method, model, monkeypatch, tmp_path
):
    sound, updates = getattr(LanguageStage, method), []

    def overflowing(stage, *arguments):
        outputs = sound(stage, *arguments)
        is_due = updates.count("backbone") == 1 and "spoiled" not in updates
        if stage._spec.party.name == "backbone" and is_due:
            updates.append("spoiled")
            return {name: np.full_like(array, np.inf) for name, array in outputs.items()}
        return outputs

    apply = LanguageStage.apply
    monkeypatch.setattr(LanguageStage, method, overflowing)
    monkeypatch.setattr(
        LanguageStage, "apply", lambda one, update: updates.append(one._spec.party.name) or apply(one, update)
    )
    run = train(job_of(objective, model("llama"), tmp_path) | {"train.steps": 3}, tmp_path / "run")
    assert run.column("skipped") == [False, True, False]
    assert_identical(run.weights(2), run.weights(1))


def test_under_lora_the_reference_takes_only_the_adapters_room(model, tmp_path):
    run = train(job_of("dpo", model("llama"), tmp_path) | LORA, tmp_path / "run")
    references = [name for name in run.tensors("optimizer") if name.startswith("reference.")]
    assert references and all(".lora_" in name for name in references)


def test_the_reference_gets_the_models_noise(model, tmp_path):
    noise = {"privacy.activations.clip": 1, "privacy.activations.noise": 0.3, "train.steps": 1}
    assert train(job_of("dpo", model("llama"), tmp_path) | LORA | noise, tmp_path / "run").column("margin") == [0]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_grpo_runs_in_16_bits(precision, model, tmp_path):
    settings = job_of("grpo", model("llama"), tmp_path) | LORA | {"train.steps": 1}
    settings |= {f"parties.{role}.precision": precision for role in PARTIES}
    assert train(settings, tmp_path / "run").column("grad_norm")[0] > 0


def test_a_stored_run_evaluates_against_its_reference(model, tmp_path):
    run = train(job_of("dpo", model("llama"), tmp_path) | {"data.eval_fraction": 0.25}, tmp_path / "run")
    first, last = run.lines("eval")
    assert first["loss"] == pytest.approx(np.log(2)) and last["margin"] != 0
    assert splitfl.Run(run.path).evaluate() == last


def test_the_provider_hears_of_no_function_and_no_masked_value(model, calls, monkeypatch, tmp_path):
    prompts = [{"prompt": f"{number} ann@example.org"} for number in range(4)]
    settings = job_of("grpo", model("llama"), tmp_path) | {"privacy.mask.detect": ["email"], "train.steps": 1}
    settings["data.train"], tap = str(write_records(tmp_path / "mail.jsonl", prompts)), Tap()
    monkeypatch.setattr("splitfl.launch.training.MemoryNetwork", lambda: tap)
    train(settings, tmp_path / "masked")
    masked = tap.payloads("backbone", "embedding", "activations")[0]
    assert calls[0]["prompts"][0] == "0 ann@example.org"
    assert not any(b"vowels" in data for data in tap.sent("backbone"))
    tap.traffic.clear()
    train({key: value for key, value in settings.items() if "mask" not in key}, tmp_path / "plain")
    assert tap.payloads("backbone", "embedding", "activations")[0] != masked


def test_a_coordinator_is_not_told_the_names_of_the_users_functions(model, monkeypatch, tmp_path):
    settings, tap = with_owners("dpo", job_of("dpo", model("llama"), tmp_path), tmp_path), Tap()
    monkeypatch.setattr("splitfl.launch.training.MemoryNetwork", lambda: tap)
    train(settings | {"train.objective": f"{MODULE}:own_dpo", "train.beta": 0.1, "train.steps": 1}, tmp_path / "run")
    told = b"".join(tap.sent("scheduler") + tap.sent("backbone"))
    assert b'"custom"' in told and b"own_dpo" not in told and b"own.gap" not in told
