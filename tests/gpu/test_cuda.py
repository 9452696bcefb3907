"""What only a real GPU shows: CUDA's kernels and graphs, and its memory."""

import gc
import ipaddress
import itertools
import json
import os
import re
import signal
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import splitfl
from splitfl.core.errors import RunError
from splitfl.engines.stage import MicroBatch, Update
from splitfl.engines.torch import gpu, gpu_attention
from splitfl.engines.torch.fused import kernels
from splitfl.engines.torch.fused.language import LanguageModel
from splitfl.job.load import load
from splitfl.job.schema import PartyConfig
from tests.gpu.jobs import LORA, language_model, on_gpu
from tests.support.hub import on
from tests.support.jobs import PARTIES, Run, assert_identical, assert_same_run, learnable_ids, train, write_job
from tests.support.processes import advance, child, until
from tests.support.service import Provider
from tests.support.stages import stage_of

pytestmark = pytest.mark.cuda
LONG = 4096
WIDE = {"hidden_size": 512, "num_attention_heads": 8, "head_dim": 64, "max_position_embeddings": LONG}


def random(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def with_gradients(function, inputs, device, dtype):
    leaves = [x.to(device, dtype).requires_grad_() for x in inputs]
    y = function(*leaves)
    gradients = torch.autograd.grad(y, leaves, random(*y.shape).to(y))
    return [x.detach().cpu().double() for x in (y, *gradients)]


def assert_near(ours, theirs, dtype):
    for found, expected in zip(ours, theirs, strict=True):
        assert (found - expected).norm() <= (1e-5 if dtype == torch.float32 else 1e-2) * expected.norm()


def long_job(family, folder, eod_id=None):
    np.save(folder / "long.npy", learnable_ids(8 * LONG + 1))
    settings = {"data.train": str(folder / "long.npy"), "data.eval": None, "data.seq_length": LONG}
    return language_model(family, folder, **WIDE) | on("torch") | settings | {"data.eod_id": eod_id}


@pytest.mark.parametrize(("dtype", "window"), [(torch.bfloat16, 0), (torch.float16, 9)])
def test_attention_keeps_documents_apart_in_one_call(dtype, window):
    gpu.configure(PartyConfig())
    bounds = [0, 1, 130, 131, 300, 300, 300]
    documents, distances = torch.bucketize(torch.arange(300), torch.tensor(bounds), right=True), torch.arange(300)
    distances = distances[:, None] - distances
    mask = (documents[:, None] == documents) & (distances >= 0) & (distances < (window or 300))

    def plainly(*inputs):
        return F.scaled_dot_product_attention(*(x.transpose(0, 1) for x in inputs), mask, enable_gqa=True).transpose(
            0, 1
        )

    def ours(*inputs):
        return gpu_attention.attend_within_documents(*inputs, torch.tensor(bounds).int().cuda(), 300, window)

    inputs = random(300, 6, 32), random(300, 2, 32), random(300, 2, 32).flip(0)
    assert_near(
        with_gradients(ours, inputs, "cuda", dtype), with_gradients(plainly, inputs, "cpu", torch.float64), dtype
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_fused_kernels_agree_with_plain_arithmetic(dtype):
    angles = random(2, 5, 1, 8).repeat(1, 1, 1, 2)

    def rotated(x):
        return x * angles.cos() + torch.cat([-x[..., 8:], x[..., :8]], -1) * angles.sin()

    def our_rotated(x):
        return kernels.rotate(x, angles.cos().cuda(), angles.sin().cuda())

    x = random(2, 5, 3, 16)
    pairs = (kernels.swiglu, lambda gate, up: F.silu(gate) * up, [9 * x, x.flip(0)]), (our_rotated, rotated, [x])
    for ours, plainly, inputs in pairs:
        expected = with_gradients(plainly, inputs, "cpu", torch.float64)
        assert_near(with_gradients(ours, inputs, "cuda", dtype), expected, dtype)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("eod_id", [None, 6])
@pytest.mark.parametrize("family", ["llama", "gemma"])
def test_no_layer_holds_all_its_attention_scores(tmp_path, family, eod_id, precision):
    job = long_job(family, tmp_path, eod_id) | on_gpu(precision) | {"train.batch_size": 1, "train.steps": 1}
    train(job, tmp_path / "warm")  # Libraries allocate their workspaces.
    torch.cuda.memory._record_memory_history(context=None)
    try:
        train(job, tmp_path / "run")
        (events, *_) = torch.cuda.memory._snapshot()["device_traces"]
    finally:
        torch.cuda.memory._record_memory_history(None)
    largest = max(event["size"] for event in events if event["action"] == "alloc")
    assert 2**20 < largest < 2 * WIDE["num_attention_heads"] * LONG**2


@pytest.mark.parametrize("eod_id", [None, 6])
@pytest.mark.parametrize("family", ["llama", "gemma"])
def test_long_rows_replay_to_the_bit(tmp_path, family, eod_id):
    job = long_job(family, tmp_path, eod_id) | on_gpu("bf16") | {"train.steps": 2, "train.micro_batches": 2}
    assert_same_run(train(job, tmp_path / "first"), train(job, tmp_path / "second"))


@pytest.mark.parametrize("adapters", [{}, LORA])
def test_graphs_give_the_bits_of_the_kernels_that_they_stand_for(job, monkeypatch, adapters):
    settings = job | on("torch") | on_gpu("bf16") | {"model.family": "llama", "model.embedding_blocks": 1} | adapters
    hidden = random(8, 4, 16, 32).numpy()

    def results():
        stage, found = stage_of(settings), {}
        for step in (1, 2, 3):
            for index in range(3):
                starts = (np.arange(64).reshape(4, 16) % (2 + 3 * index + step) == 0).astype(np.uint8)
                micro = MicroBatch(step, index, range(4), True)
                found[f"forward {step} {index}"] = stage.forward(micro, {"hidden": hidden[index], "starts": starts})[
                    "hidden"
                ]
            for index in (1, 0) if step == 2 else (1, 0, 2):
                found[f"backward {step} {index}"] = stage.backward(index, {"hidden": hidden[4 + index]})["hidden"]
                stage.backward_weights()
            if step == 2:
                stage.discard()
            else:
                stage.apply(Update(step, 1e-2, dict.fromkeys(PARTIES, 1.0)))
        return found | dict(stage.state()[0]) | dict(stage.state()[1])

    replays, replay = itertools.count(), torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: (next(replays), replay(graph)))
    replayed = results()
    monkeypatch.setattr(LanguageModel, "_can_replay", lambda *_: False)
    assert_identical(replayed, results())
    assert next(replays) == 9 + 8


def test_no_kernel_needs_a_c_compiler():
    """From 2.13 on, PyTorch would have Triton compile this product, which a piece of one token leads to."""
    gpu.configure(PartyConfig())
    column = torch.ones(4, 64, 1, device="cuda")
    assert torch.bmm(column, column.mT).sum() == 4 * 64 * 64
    assert "torch._native.ops.bmm_outer_product.triton_kernels" not in sys.modules


UNORDERED = {
    "adaptive pooling": lambda x: F.adaptive_avg_pool2d(x, 5) + F.adaptive_max_pool2d(x, 5),
    "pooling in three dimensions": lambda x: F.avg_pool3d(x, 2, 1) + F.max_pool3d(x, 2, 1),
    "resizing": lambda x: F.interpolate(x, (20, 20), mode="bicubic") + F.interpolate(x, (20, 20), mode="bilinear"),
    "sampling a grid": lambda x: F.grid_sample(x, random(4, 9, 9, 2).to(x).tanh(), align_corners=False),
    "reflecting": lambda x: F.pad(x[0], (2, 2), "reflect"),
    "a loss for each pixel": lambda x: F.cross_entropy(x, torch.ones(4, 12, 12, dtype=torch.long, device=x.device)),
    "a running sum": lambda x: x.flatten().cumsum(0),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", UNORDERED)
def test_an_operator_without_a_deterministic_kernel_still_replays(name, dtype):
    gpu.configure(PartyConfig())
    inputs = [random(4, 3, 12, 12, dtype=torch.bfloat16)]
    first, second = (with_gradients(UNORDERED[name], inputs, "cuda", dtype) for _ in range(2))
    assert all(map(torch.equal, first, second))
    if dtype == torch.float32:
        assert_near(first, with_gradients(UNORDERED[name], inputs, "cpu", torch.float64), dtype)


def test_a_killed_process_on_the_gpu_comes_back_with_the_same_bits(tmp_path, shell):
    job = language_model("llama", tmp_path) | on("torch") | on_gpu("bf16") | LORA | {"data.eval": None}
    job |= {"train.micro_batches": 2, "train.checkpoint_every": 5, "train.steps": 10**6, "data.eval_fraction": None}
    run = Run(tmp_path / "run")
    launcher = shell.start("launch", "-c", write_job(tmp_path / "job.yaml", job), "--out", run.path)
    advance(run)
    victim = child(launcher, "backbone")
    victim.kill()
    until(lambda: not victim.is_running())
    advance(run)
    launcher.popen.send_signal(signal.SIGINT)
    assert "restart 1 of 10" in launcher.wait()
    straight = Run(tmp_path / "straight")
    shell.run("simulate", "-c", tmp_path / "job.yaml", f"--set=train.steps={run.committed[-1]}", "--out", straight.path)
    assert run.losses == straight.losses
    assert_identical(run.weights(), straight.weights())


def test_a_job_that_runs_out_of_memory_trains_with_the_settings_that_it_is_told(tmp_path):
    job = language_model("llama", tmp_path, intermediate_size=4096, num_hidden_layers=8, **WIDE) | on("torch")
    np.save(tmp_path / "long.npy", learnable_ids(8 * LONG + 1))
    job |= {"data.train": str(tmp_path / "long.npy"), "data.eval": None, "data.seq_length": LONG} | LORA
    job |= {"parties.backbone.device": "gpu", "parties.backbone.precision": "bf16", "train.batch_size": 8}
    job |= {"train.steps": 1, "model.embedding_blocks": 0, "model.head_blocks": 0}
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((2 << 30) / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(RunError, match=r"backbone ran out of memory .* has 2\.0+ GiB") as caught:
            train(job, tmp_path / "run")
        advice = dict(re.findall(r"--set (\S+)=(\S+)", str(caught.value)))
        del caught
        gc.collect()
        assert advice and len(train(job | advice, tmp_path / "run").losses) == 1
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_a_rank_computes_as_a_whole_stage_does_and_nccl_listens_on_loopback(job, shell, ports):
    settings = job | on("torch") | on_gpu("bf16") | {"model.family": "llama"}
    host, port = ports.take().split(":")
    launcher = [f"--master-addr={host}", f"--master-port={port}", "-m", "tests.gpu.one_rank", json.dumps(settings)]
    env = {"PYTHONPATH": os.pathsep.join(sys.path)}
    output = shell.run(*launcher, module="torch.distributed.run", env=env)
    found = json.loads(output.partition("found:")[2].splitlines()[0])
    assert found["norms"][1] == pytest.approx(found["norms"][0], rel=0.02)
    assert len(found["hosts"]) > 1 and all(ipaddress.ip_address(host).is_loopback for host in found["hosts"])


def test_a_provider_trains_and_serves_a_tenants_job_on_its_gpu_in_bf16(tmp_path, ports):
    job = language_model("llama", tmp_path) | on("torch") | LORA | {"data.tokenizer": "bytes"}
    left_open = {"origins.pending": ["parties.backbone.precision"]}
    with Provider(tmp_path, ports, models=[job["model.pretrained"]], devices=["gpu:0"]).running() as provider:
        run = provider.train("acme", job | left_open, tmp_path / "run")
        assert splitfl.Run(run.path).generate("HELLO", max_tokens=4)
    backbone = load([provider.out / "jobs" / "acme" / "job" / "backbone" / "config.yaml"]).party("backbone")
    assert (backbone.device, backbone.precision) == ("gpu", "bf16")
    assert run.losses == pytest.approx(train(job, tmp_path / "cpu").losses, rel=0.01)
