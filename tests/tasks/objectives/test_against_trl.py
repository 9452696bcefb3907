"""The second step's loss and gradients, against TRL's trainers on the same records and weights."""

from unittest import mock

import numpy as np
import pytest
import torch

from tests.support import objectives
from tests.support.hub import load_model, on, with_adapters
from tests.support.jobs import train
from tests.support.objectives import LORA, job_of

PLAIN = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": [], "disable_tqdm": True}


def trl_step(objective, settings, weights, sampled, folder):
    """Its loss, its gradients and its metrics."""
    import trl
    from datasets import Dataset
    from transformers import PreTrainedTokenizerFast

    path, rows = settings["model.pretrained"], objectives.records(objective)[4:]
    tokenizer, policy = PreTrainedTokenizerFast.from_pretrained(path), load_model(path)
    tokenizer.pad_token = tokenizer.eos_token
    if "lora.rank" in settings:  # TRL takes the adapters as it finds them for its reference.
        targets = [name.partition(".lora_A")[0] for name in weights if ".lora_A" in name]
        policy = with_adapters(policy, {name: np.zeros_like(array) for name, array in weights.items()}, targets)
    given = {"train_dataset": Dataset.from_list(rows), "processing_class": tokenizer}
    if objective == "grpo":
        rollout = {"prompt_ids": tokenizer(sampled["prompts"]).input_ids, "completion_ids": sampled["completion_ids"]}
        options = trl.GRPOConfig(folder, per_device_train_batch_size=12, num_generations=3, beta=0.3, **PLAIN)
        trainer = trl.GRPOTrainer(
            policy, objectives.vowels, options, **given, rollout_func=lambda *_: rollout | {"logprobs": None}
        )
    elif objective == "dpo":
        trainer = trl.DPOTrainer(policy, args=trl.DPOConfig(folder, **PLAIN), **given)
    else:
        options = trl.KTOConfig(folder, per_device_train_batch_size=4, **PLAIN)
        with mock.patch.object(Dataset, "shuffle", lambda rows, **_: rows):  # The order decides the mismatched pairs.
            trainer = trl.KTOTrainer(policy, args=options, **given)

    trained = {
        name.removeprefix("base_model.model.").replace(".default", ""): weight
        for name, weight in trainer.model.train().named_parameters()
        if weight.requires_grad
    }
    for name, weight in trained.items():
        weight.data.copy_(torch.tensor(weights[name]))
    trainer.current_gradient_accumulation_steps = 1
    if objective == "grpo":
        batch = trainer._generate_and_score_completions([row for row in rows for _ in range(3)])
    else:
        batch = trainer.data_collator(list(trainer.train_dataset))
    loss = trainer.compute_loss(trainer.model, batch)
    loss.backward()
    metrics = {name: values[0] for name, values in trainer._metrics["train"].items()}
    return loss.item(), {name: weight.grad.numpy() for name, weight in trained.items()}, metrics


METRICS = {
    "dpo": {
        "accuracy": "rewards/accuracies",
        "margin": "rewards/margins",
        "chosen_reward": "rewards/chosen",
        "rejected_reward": "rewards/rejected",
    },
    "kto": {"kl": "kl", "chosen_reward": "rewards/chosen", "rejected_reward": "rewards/rejected"},
    "grpo": {"reward": "reward", "kl": "kl", "completion_length": "completions/mean_length"},
}
CASES = {
    "built-in-lora": ("llama", LORA),
    "built-in-full": ("qwen2", {}),  # It has a sliding window.
    "splitter-lora": ("gemma2", LORA),
    "splitter-full": ("phi", {}),
    "mindspore": ("llama", LORA | on("mindspore")),
}
MARKS = dict.fromkeys(("built-in-full", "splitter-full", "mindspore"), pytest.mark.extended)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("objective", list(METRICS))
@pytest.mark.parametrize("case", [pytest.param(case, marks=MARKS.get(case, ())) for case in CASES])
def test_the_loss_and_the_gradients_are_trls(objective, case, model, calls, tmp_path):
    family, own = CASES[case]
    settings = job_of(objective, model(family), tmp_path) | own
    run = train(settings, tmp_path / "run")
    loss, gradients, metrics = trl_step(objective, settings, run.weights(1), calls and calls[1], tmp_path / "trl")

    assert run.losses[1] == pytest.approx(loss, abs=1e-5)
    ours = run.tensors("optimizer", 2)
    assert max(np.abs(gradient).max() for gradient in gradients.values()) > 1e-2
    for name, gradient in gradients.items():
        np.testing.assert_allclose(ours[f"m.{name}"], gradient, atol=1e-5, rtol=0, err_msg=name)
    for key, theirs in METRICS[objective].items():
        assert run.column(key)[1] == pytest.approx(metrics[theirs], abs=1e-4), key
