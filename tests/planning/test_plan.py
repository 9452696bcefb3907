import json

import pytest

from splitfl.job.load import build
from splitfl.planning import estimate
from tests.support.commands import command
from tests.support.hub import load_model, on
from tests.support.jobs import train, write_job

LLAMA_8B = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
LLAMA_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256, "max_position_embeddings": 8192}


def plan(folder, settings, *options):
    return json.loads(command("plan", "-c", write_job(folder / "job.yaml", settings), "--json", *options))


@pytest.mark.parametrize(
    "change",
    [
        {"train.micro_batches": 3, "wire.activations": "q4", "wire.gradients": "q8", "model.backbones": 2},
        {"lora.rank": 2, "optimizer.type": "sgd", "wire.activations": "min_max:3"},
    ],
)
def test_the_bytes_and_the_checkpoints_are_those_of_the_run(job, tmp_path, change):
    found, run = (
        plan(tmp_path, settings := job | on("torch") | change | {"train.steps": 2}),
        train(settings, tmp_path / "run"),
    )
    assert found["bytes_per_step"] == sum(
        size for link, size in run.column("bytes")[-1].items() if link.count("backbone") == 1
    )
    assert found["checkpoint_bytes"] == {
        name: sum(
            array.nbytes for kind in ("weights", "optimizer") for array in run.tensors(kind, roles=[name]).values()
        )
        for name in run.parties
    }


@pytest.mark.parametrize("engine", ["mindspore", "torch"])
def test_frozen_weights_count_as_bf16_only_on_an_engine_that_holds_them_so(pretrained, engine):
    settings = pretrained("llama") | on(engine) | {"lora.rank": 2, "parties.backbone.frozen_precision": "bf16"}
    model = load_model(settings["model.pretrained"])
    halved = (2,) if engine == "torch" else ()
    held = sum(weight.numel() * (2 if weight.ndim in halved else 4) for weight in model.model.layers.parameters())
    assert estimate.estimate(estimate.resolved(build(settings))).parties["backbone"].frozen == held


def test_a_large_model_is_planned_from_its_config_alone_and_the_advice_makes_it_fit(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    settings = {"model.pretrained": str(tmp_path), "data.seq_length": 1024, "train.batch_size": 8}
    settings["train.micro_batches"] = 1
    found = plan(tmp_path, settings, "--memory=24GiB", "--link=100mbit,20ms", "--tflops=100")
    assert sum(found["parameters"].values()) == 8_030_261_248 and found["limited_by"].startswith("the link")
    assert found["seconds_per_step"] > 8 * found["bytes_per_step"] / 1e8 > 0.7 * found["seconds_per_step"]
    advice = next(line for line in found["advice"] if line.startswith("The backbone"))
    options = advice.removesuffix(".").partition("it fits with ")[2].split()
    assert (
        max(size for name, size in plan(tmp_path, settings, *options)["memory"].items() if "backbone" in name)
        < 24 << 30
    )
