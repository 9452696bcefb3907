"""Frozen matrices in int8 and nf4, and models that were published so."""

import json

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

from splitfl.core.errors import InputError, SplitflError
from splitfl.engines.stage import MicroBatch
from splitfl.engines.torch import quantised
from splitfl.job.load import build
from splitfl.launch import verify
from splitfl.planning import estimate, starter
from splitfl.runs.stored import StoredRun
from tests.models.test_every_feature import (
    ENDS,
    KERNELS,
    LORA,
    WIDTH,
    assert_trains_as,
    at_every_party,
    hidden_states,
    plain_lora,
)
from tests.support.hub import job_for, load_model, make_model, mean_loss, on, train_plainly
from tests.support.jobs import train
from tests.support.ranks import Spread
from tests.support.stages import stage_of
from tests.support.unsplit import rows_of

slow, extended = pytest.mark.slow, pytest.mark.extended
CASES = [
    ("gpt2", "fused", "int8"),
    ("llama", "fused", "nf4"),
    ("mixtral", "transformers", "nf4"),
    pytest.param("gpt2", "transformers", "int8", marks=slow),
    pytest.param("mamba", "transformers", "int8", marks=extended),
]
on_cases = pytest.mark.parametrize(("family", "kernels", "kind"), CASES)


@pytest.fixture
def settings(family, kernels, kind, pretrained):
    own = LORA | at_every_party("frozen_precision", kind) | {"train.steps": 3}
    return pretrained(family) | KERNELS[kernels] | ENDS | own


def with_rounded_matrices(model, kind):
    for name, weight in model.named_parameters():
        is_in_block = ".layers." in name or ".h." in name
        is_matrix = weight.ndim > 1 and not name.endswith(("mlp.gate.weight", "conv1d.weight", "A_log"))
        if is_in_block and is_matrix and not weight.requires_grad:
            weight.copy_(torch.from_numpy(quantised.as_held(weight.numpy(), kind)))
    return model


@on_cases
def test_a_run_trains_as_peft_does_on_the_rounded_matrices_and_exports_that_model(
    settings, kind, tmp_path, monkeypatch
):
    monkeypatch.setattr(quantised, "has_int8_matmul", lambda: False)
    model, run = with_rounded_matrices(plain_lora(settings), kind), train(settings, tmp_path / "run")
    assert_trains_as(model, settings, run)
    StoredRun(run.path).export(tmp_path / "model")
    rows = rows_of(np.load(settings["data.train"]))[:4]
    assert mean_loss(load_model(tmp_path / "model"), rows).item() == pytest.approx(mean_loss(model, rows).item(), 1e-5)


@pytest.mark.parametrize(("family", "kernels", "kind"), [("gpt2", "fused", "int8"), ("llama", "fused", "int8")])
@pytest.mark.skipif(not quantised.has_int8_matmul(), reason="this CPU has no VNNI")
def test_gradients_in_whole_numbers_are_close_to_the_exact_ones(settings, tmp_path):
    run = train(settings, tmp_path)
    losses, norms = train_plainly(with_rounded_matrices(plain_lora(settings), "int8"), settings)
    assert run.losses == pytest.approx(losses, rel=2e-3) and run.column("grad_norm") == pytest.approx(norms, rel=0.02)


@pytest.mark.parametrize(("kind", "error"), [("int8", 0.01), ("nf4", 0.12)])
def test_rounding_changes_a_matrix_little_and_keeps_its_zeros(kind, error):
    matrix = np.random.default_rng(0).standard_normal((70, 100), np.float32)
    matrix[3] = matrix[:, 5] = 0
    held = quantised.as_held(matrix, kind)
    assert 0 < np.linalg.norm(held - matrix) < error * np.linalg.norm(matrix) and not held[matrix == 0].any()


@pytest.mark.parametrize("value", [np.inf, np.nan])
def test_an_overflow_is_not_rounded_away(value):
    gradient = torch.ones(2, 8)
    gradient[1, 3] = value
    assert quantised.Int8(torch.ones(8, 8)).multiply(gradient, False).isfinite().all(1).tolist() == [True, False]


@on_cases
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_forward_keeps_no_wide_copy_of_a_matrix(settings, precision):
    backbone, sizes = stage_of(settings | at_every_party("precision", precision), "backbone"), []

    def keep(tensor):
        if type(tensor) is torch.Tensor:
            sizes.append(tensor.numel())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        backbone.forward(MicroBatch(1, 0, range(1), True), hidden_states(1, 1))
    assert 0 < max(sizes) <= WIDTH * WIDTH // 2


def test_the_plan_counts_their_bits(pretrained):
    def state(kind):
        job = pretrained("llama") | on("torch") | LORA | at_every_party("frozen_precision", kind)
        return estimate.estimate(estimate.resolved(build(job))).parties["backbone"].state

    model = load_model(pretrained("llama")["model.pretrained"])
    numbers = sum(weight.numel() for weight in model.model.layers.parameters() if weight.ndim > 1)
    assert [state("fp32") - state(kind) for kind in ("int8", "nf4")] == [numbers * 3, numbers * (4 - 4.5 / 8)]


@pytest.mark.parametrize("blocks", [0, 1])
def test_verify_passes_if_only_the_backbone_is_quantised(pretrained, tmp_path, caplog, blocks):
    own = {"parties.backbone.frozen_precision": "nf4", "model.embedding_blocks": blocks}
    comparison = verify.compare(build(pretrained("llama") | on("torch") | LORA | own), 2, tmp_path)
    assert not comparison.beyond(verify.TOLERANCES["fp32"])
    assert ("verifying without it" in caplog.text) == bool(blocks)


@pytest.mark.parametrize(("first", "second"), [("nf4", None), ("nf4", "int8"), ("bf16", "int8")])
def test_a_run_continues_only_with_its_own_quantisation(pretrained, tmp_path, first, second):
    def go_on(kind, steps):
        own = {"parties.backbone.frozen_precision": kind, "train.steps": steps, "data.eval": None}
        return train(pretrained("llama") | on("torch") | LORA | own, tmp_path)

    go_on(first, 1)
    with pytest.raises(SplitflError, match=f"started with parties.backbone.frozen_precision {first}; restore"):
        go_on(second, 2)
    assert len(go_on(first, 2).losses) == 2


def test_mindspore_refuses_them(pretrained):
    with pytest.raises(InputError, match=r"parties.backbone.frozen_precision: int8 needs engine: torch"):
        stage_of(pretrained("llama") | LORA | {"parties.backbone.frozen_precision": "int8"})


@slow
@pytest.mark.parametrize(("family", "kernels", "kind"), [CASES[1], pytest.param(*CASES[2], marks=extended)])
def test_two_ranks_train_as_the_whole_model_does(settings, kind, shell, ports, tmp_path):
    run = Spread(shell, ports, tmp_path).train(settings, tmp_path / "run", is_direct=False)
    assert_trains_as(with_rounded_matrices(plain_lora(settings), kind), settings, run)


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """From the options of bitsandbytes, to a folder that transformers has saved and the model that it stands for."""
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    def publish(family, **options):
        folder = tmp_path_factory.mktemp("published")
        model = AutoModelForCausalLM.from_pretrained(
            make_model(folder / "plain", family), quantization_config=BitsAndBytesConfig(**options), dtype=torch.float32
        )
        model.save_pretrained(folder / "model")
        return folder / "model", model.dequantize(torch.float32)

    return publish


NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", NF4 | {"bnb_4bit_use_double_quant": True}),
        ("llama", {"load_in_8bit": True}),
        ("gpt2", NF4),
        pytest.param("phi", {"load_in_4bit": True}, marks=slow),
    ],
)
def test_a_published_model_exports_as_transformers_dequantises_it(job, published, family, options, tmp_path):
    folder, expected = published(family, **options)
    run = train(job_for(job, folder) | on("torch") | {"train.steps": 0, "data.eval": None}, tmp_path / "run")
    StoredRun(run.path).export(tmp_path / "model")
    assert "quantization_config" not in json.loads((tmp_path / "model" / "config.json").read_text())
    rows = rows_of(np.load(job["data.train"]))[:4]
    losses = [mean_loss(model, rows).item() for model in (load_model(tmp_path / "model"), expected)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


@pytest.mark.parametrize("is_fast", [True, False])
def test_init_keeps_the_published_bits_and_picks_the_faster_precision(job, published, monkeypatch, is_fast):
    monkeypatch.setattr("torch.cpu.get_capabilities", lambda: {"avx512_bf16": is_fast})
    given = {"data.eod_id": None, "data.seq_length": 16, "parties.head.precision": "fp32"}
    config = starter.write_job(str(published("llama", **NF4)[0]), [job["data.train"]], None, given).config
    assert config.parties.backbone.frozen_precision == "nf4"
    assert (config.parties.backbone.precision, config.parties.head.precision) == ("bf16" if is_fast else "fp32", "fp32")


def test_scales_that_do_not_fit_are_refused(job, published):
    folder, _ = published("llama", **NF4)
    tensors = load_file(folder / "model.safetensors")
    save_file({n: a[:1] if n.endswith(".absmax") else a for n, a in tensors.items()}, folder / "model.safetensors")
    with pytest.raises(InputError, match="are missing or do not fit it"):
        stage_of(job_for(job, folder) | on("torch"))


def test_another_method_is_refused_by_name(job, tmp_path):
    make_model(tmp_path, "llama", quantization_config={"quant_method": "gptq"})
    with pytest.raises(InputError, match="quantised with gptq, and splitfl reads only bitsandbytes'"):
        stage_of(job_for(job, tmp_path))
