"""LoRA's dropout is peft's, with masks that depend on the seed, the step and the row alone."""

import json

import numpy as np
import pytest
import torch

from splitfl.core import seeds
from splitfl.engines.lora_dropout import LoraDropout
from splitfl.engines.torch.lora_dropout import drawn_on_device, keep_mask
from splitfl.runs.stored import StoredRun
from tests.support.hub import load_model, on, train_plainly, trained_weights, with_adapters
from tests.support.jobs import EOD, PARTIES, assert_close, assert_same_run, train

RATE = 0.25
LORA = {"lora.rank": 4, "lora.alpha": 12, "lora.dropout": RATE, "train.steps": 4}
LORA |= {"model.embedding_blocks": 1, "model.head_blocks": 1}
RECOMPUTED = {f"parties.{role}.recompute": True for role in PARTIES}


class KnownDropout(torch.nn.Module):
    """In place of peft's `nn.Dropout`. It is called once in each step, on the whole batch."""

    def __init__(self, path):
        super().__init__()
        self.path, self.step = path, 0

    def forward(self, x):
        self.step += 1
        key = 0, "lora dropout", self.step, self.path
        masks = [seeds.keep_mask(x.shape[1:], RATE, *key, row) for row in range(len(x))]
        return x * torch.tensor(np.stack(masks)) / (1 - RATE)


@pytest.mark.parametrize(
    ("name", "family", "more"),
    [
        ("torch", "llama", RECOMPUTED | {"lora.targets": ["q_proj", "v_proj", "down_proj"]}),
        pytest.param("torch", "gpt2", {"lora.targets": ["c_attn", "c_fc"]}, marks=pytest.mark.extended),
        ("torch", "gemma2", RECOMPUTED),
        pytest.param("mindspore", "llama", {}, marks=pytest.mark.slow),
        pytest.param("mindspore", "gpt2", RECOMPUTED, marks=pytest.mark.extended),
    ],
)
def test_split_micro_batches_train_as_peft_does_with_the_same_masks(pretrained, tmp_path, name, family, more):
    settings = pretrained(family) | on(name) | LORA | more | {"train.micro_batches": 2}
    run, start = train(settings, tmp_path / "run"), train(settings | {"train.steps": 0}, tmp_path / "start")
    model = with_adapters(
        load_model(settings["model.pretrained"]), start.weights(), more.get("lora.targets", "all-linear")
    )
    for path, module in list(model.base_model.model.named_modules()):
        if hasattr(module, "lora_dropout"):
            module.lora_dropout["default"] = KnownDropout(path)
    losses, norms = train_plainly(model, settings)
    assert run.losses == pytest.approx(losses, abs=1e-5)
    assert run.column("grad_norm") == pytest.approx(norms, rel=1e-4)
    assert_close(run.weights(), trained_weights(model))


@pytest.mark.extended
def test_documents_that_are_unpacked_draw_the_same_in_any_micro_batch(pretrained, tmp_path):
    settings = pretrained("mamba") | on("torch") | LORA | {"data.eod_id": EOD}
    whole, parts = (train(settings | {"train.micro_batches": count}, tmp_path / str(count)) for count in (1, 4))
    assert whole.column("grad_norm") == pytest.approx(parts.column("grad_norm"), rel=1e-4)


@pytest.mark.slow
def test_a_run_resumes_to_the_bit(pretrained, tmp_path):
    settings = pretrained("llama") | on("torch") | LORA | {"train.eval_every": 2}
    train(settings | {"train.steps": 2}, tmp_path / "resumed")
    assert_same_run(train(settings, tmp_path / "resumed"), train(settings, tmp_path / "straight"))


def test_evaluation_drops_nothing_and_the_adapter_states_the_rate(pretrained, tmp_path):
    from peft import AutoPeftModelForCausalLM

    from tests.models.test_pretrained import held_out_loss

    settings = pretrained("llama") | on("torch") | LORA
    run = train(settings, tmp_path / "run")
    StoredRun(run.path).export(tmp_path / "adapter", adapter=True)
    assert json.loads((tmp_path / "adapter" / "adapter_config.json").read_text())["lora_dropout"] == RATE
    model = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    assert held_out_loss(model, settings) == pytest.approx(run.lines("eval")[-1]["loss"], abs=1e-5)


@pytest.mark.parametrize("draw", [keep_mask, drawn_on_device])
def test_a_rows_mask_is_its_own_and_drops_at_the_rate(draw):
    def mask(rows, step=1, module="q_proj"):
        return draw(LoraDropout(RATE, 0, step, rows), module, torch.empty(len(rows), 50, 40))

    whole = mask(range(4))
    assert whole.float().mean() == pytest.approx(1 - RATE, abs=0.02)
    assert torch.equal(mask(range(2, 4)), whole[2:])
    others = whole.flip(0), mask(range(4), step=2), mask(range(4), module="v_proj")
    assert not any(torch.equal(other, whole) for other in others)
