"""Models in the Hugging Face layout: split training against plain transformers, and back out again."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

from splitfl.core.errors import InputError
from splitfl.inference.session import Session
from splitfl.job.resolved import resolve
from splitfl.runs.stored import StoredRun
from tests.support.hub import (
    SHAPES,
    job_for,
    load_model,
    make_model,
    mean_loss,
    on,
    train_plainly,
    trained_weights,
    with_adapters,
)
from tests.support.jobs import PARTIES, Run, assert_close, assert_same_run, snapshot, train
from tests.support.unsplit import rows_of

LORA = {"lora.rank": 4, "lora.alpha": 12}
ENDS = {"model.embedding_blocks": 1, "model.head_blocks": 1}
CASES = [("torch", family) for family in SHAPES] + [("mindspore", "llama")]
CASES += [pytest.param("mindspore", family, marks=pytest.mark.slow) for family in ("gpt2", "qwen3")]
CASES += [pytest.param("mindspore", family, marks=pytest.mark.extended) for family in ("mistral", "qwen2")]


def held_out_loss(model, settings):
    with torch.no_grad():
        return mean_loss(model, rows_of(np.load(settings["data.eval"]))).item()


@pytest.mark.parametrize("tuning", [{}, LORA | ENDS], ids=["full", "lora"])
@pytest.mark.parametrize(("name", "family"), CASES)
def test_twenty_split_steps_equal_plain_transformers_and_the_export_loads_there(
    pretrained, tmp_path, name, family, tuning
):
    settings = pretrained(family) | on(name) | tuning | {"train.steps": 20}
    run = train(settings, tmp_path / "run")
    model = load_model(settings["model.pretrained"])
    if tuning:
        model = with_adapters(model, train(settings | {"train.steps": 0}, tmp_path / "start").weights())
    losses, norms = train_plainly(model, settings)
    assert run.losses == pytest.approx(losses, abs=1e-4)
    assert run.column("grad_norm") == pytest.approx(norms, rel=1e-4)
    assert_close(run.weights(), trained_weights(model))

    StoredRun(run.path).export(tmp_path / "merged")
    assert held_out_loss(load_model(tmp_path / "merged"), settings) == pytest.approx(
        run.lines("eval")[-1]["loss"], abs=1e-5
    )


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_an_adapter_loads_in_peft_from_folders_gathered_anywhere(pretrained, tmp_path, family):
    settings = (
        pretrained(family) | on("torch") | LORA | {"lora.parties": "backbone", "train.frozen": ["embedding", "head"]}
    )
    run = train(settings | ENDS, tmp_path / "run")
    other = shutil.copytree(settings["model.pretrained"], tmp_path / "another model")
    train(settings | ENDS | {"model.pretrained": str(other), "train.steps": 7}, run.path)
    shutil.rmtree(other)
    expected = run.lines("eval")[-1]["loss"]
    assert run.column("bytes")[0].keys() == {"embedding>backbone", "backbone>head", "head>backbone", "head>embedding"}
    shutil.move(run.path / "backbone", tmp_path / "from the provider")
    with pytest.raises(InputError, match="name it with --backbone"):
        StoredRun(run.path)
    StoredRun(run.path, elsewhere={"backbone": [tmp_path / "from the provider"]}).export(
        tmp_path / "adapter", adapter=True
    )
    from peft import AutoPeftModelForCausalLM

    model = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    assert held_out_loss(model, settings) == pytest.approx(expected, abs=1e-5) != run.lines("eval")[0]["loss"]


@pytest.mark.parametrize(
    ("frozen", "family"), [(["backbone"], "llama"), (["embedding"], "gpt2"), (["embedding", "backbone"], "mistral")]
)
def test_a_frozen_party_is_not_trained_and_is_stored_once(pretrained, tmp_path, frozen, family):
    settings = pretrained(family) | on("torch") | ENDS | {"train.frozen": frozen, "train.checkpoint_every": 2}
    run = train(settings, tmp_path / "run")
    assert run.weights(roles=frozen) == run.tensors("optimizer", roles=frozen) == {}
    fixed = {name for path in run.path.glob("*/frozen.safetensors") for name in load_file(path)}
    model = load_model(settings["model.pretrained"])
    for name, weight in model.named_parameters():
        weight.requires_grad_(name not in fixed)
    assert run.losses == pytest.approx(train_plainly(model, settings)[0], abs=1e-4)
    assert_close(run.weights(), trained_weights(model))


def test_lost_frozen_weights_are_made_again_but_never_from_another_model(job, pretrained, tmp_path):
    settings = pretrained("llama") | on("torch") | LORA
    train(settings | {"train.steps": 3, "train.eval_every": 3}, tmp_path / "run")
    (tmp_path / "run" / "backbone" / "frozen.safetensors").write_bytes(b"")
    other = shutil.copytree(settings["model.pretrained"], tmp_path / "other")
    for shard in other.glob("*.safetensors"):
        save_file({name: 2 * array for name, array in load_file(shard).items()}, shard)
    with pytest.raises(Exception, match="the backbone has lost its checkpoints"):
        train(settings | {"model.pretrained": str(other)}, tmp_path / "run")
    settings |= {"train.eval_every": 3}
    assert_same_run(train(settings, tmp_path / "run"), train(settings, tmp_path / "straight"))


def test_a_run_needs_its_base_model_no_more_to_be_evaluated(job, tmp_path):
    settings = job_for(job, make_model(tmp_path / "base", "gpt2", tie_word_embeddings=False)) | on("torch") | LORA
    run = train(settings, tmp_path / "run")
    shutil.rmtree(tmp_path / "base")
    stored = StoredRun(run.path)
    assert Session.of(stored).evaluate().loss == run.lines("eval")[-1]["loss"]


def test_an_export_replaces_an_export_and_no_other_model(pretrained, tmp_path):
    settings = pretrained("llama") | on("torch") | {"train.steps": 1}
    stored = StoredRun(train(settings, tmp_path / "run").path)
    base = shutil.copytree(settings["model.pretrained"], tmp_path / "base")
    before = snapshot(base)
    with pytest.raises(InputError, match="already holds another model"):
        stored.export(base)
    assert snapshot(base) == before
    assert stored.export(tmp_path / "model") == stored.export(tmp_path / "model")
    with pytest.raises(InputError, match="which an adapter cannot hold"):
        stored.export(tmp_path / "adapter", adapter=True)


def test_a_party_opens_only_the_shards_of_its_slice(pretrained, tmp_path):
    from splitfl.job.load import build
    from splitfl.tasks.registry import load_task

    folder = shutil.copytree(pretrained("mistral")["model.pretrained"], tmp_path / "model")
    places = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    middle = {file for name, file in places.items() if ".layers." in name}
    middle -= {file for name, file in places.items() if ".layers." not in name}
    assert middle
    for file in middle:
        (folder / file).unlink()
    config = build(pretrained("mistral") | {"model.pretrained": str(folder)})
    assert [
        len(dict(load_task(resolve(config, role), tmp_path).first_weights())) for role in ("embedding", "head")
    ] == [1, 2]
    with pytest.raises(InputError, match=r"has no model-.*safetensors"):
        load_task(resolve(config, "backbone"), tmp_path)


def test_a_family_with_an_option_that_its_twin_lacks_goes_to_transformers(job, tmp_path):
    folder = make_model(
        tmp_path / "model", "mistral", hidden_act="mish", rope_parameters={"rope_type": "yarn", "factor": 4.0}
    )
    settings = job_for(job, folder) | {"train.steps": 2}
    assert train(settings, tmp_path / "run").losses == pytest.approx(
        train_plainly(load_model(folder), settings)[0], abs=1e-5
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"quantization_config": {"bits": 4}}, "splitfl reads only bitsandbytes"),
        ({"num_hidden_layers": 4}, r"lacks the parameter model.layers.3"),
        ({"intermediate_size": 40}, r"gate_proj.weight .* has the shape \(48, 32\), not \(40, 32\)"),
    ],
)
def test_a_model_that_cannot_be_computed_is_refused_by_name(pretrained, tmp_path, change, message):
    folder = shutil.copytree(pretrained("llama")["model.pretrained"], tmp_path / "model")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | change))
    with pytest.raises(InputError, match=message):
        train(pretrained("llama") | on("torch") | {"model.pretrained": str(folder)}, tmp_path / "run")
    assert Run(tmp_path / "run").committed == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lora.rank": 2, "lora.targets": "c_attn"}, "llama has no c_attn, only q_proj, k_proj"),
        ({"train.frozen": list(PARTIES)}, "nothing to train"),
        ({"model.sliding_window": 4}, "model.sliding_window does not apply to llama"),
        ({"data.train": None}, "has no tokenizer.json; set data.tokenizer"),
    ],
)
def test_a_job_that_does_not_fit_the_model_is_refused(pretrained, tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        train(pretrained("llama") | on("torch") | change, tmp_path)


def test_a_model_saved_in_bf16_trains_with_both_frameworks_in_one_process(pretrained, tmp_path):
    settings = pretrained("llama") | ENDS | on("torch") | on("mindspore", ["backbone"]) | LORA | {"train.steps": 1}
    load_model(settings["model.pretrained"]).bfloat16().save_pretrained(tmp_path / "narrow")
    run = train(settings | {"model.pretrained": str(tmp_path / "narrow")}, tmp_path / "run")
    first, last = run.lines("eval")
    assert first["loss"] == pytest.approx(held_out_loss(load_model(tmp_path / "narrow"), settings), abs=1e-5)
    stored = StoredRun(run.path)
    assert Session.of(stored).evaluate().loss == last["loss"]
