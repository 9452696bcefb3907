"""A peft adapter as `model.pretrained`: the model is the one that peft computes, or it is refused by name."""

import json
import shutil
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

import splitfl
from splitfl.core.errors import InputError
from splitfl.job.fingerprint import agree, job_fingerprint
from splitfl.job.load import build
from splitfl.job.resolved import resolve
from splitfl.runs.stored import StoredRun
from splitfl.tasks.registry import load_task
from tests.support import chats, tasks
from tests.support.adapters import edit_json, make_adapter
from tests.support.hub import load_model, mean_loss, on
from tests.support.jobs import PARTIES, VOCAB, train
from tests.support.text import TEMPLATES, make_tokenizer
from tests.support.unsplit import rows_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SETTINGS, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
TABLES = ["embed_tokens", "lm_head"]
# llama and gemma2 tie their tables. gemma2, phi and mixtral go through the splitter.
OPTIONS = {
    "plain": ("llama", {}),
    "rslora": ("qwen3", {"use_rslora": True}),
    "patterns": ("mistral", {"rank_pattern": {r"1\.mlp.up_proj": 5}, "alpha_pattern": {"q_proj": 1, "^model.*2.*": 9}}),
    "transposed": ("gpt2", {"use_dora": True, "bias": "all"}),
    "dora": ("mistral", {"use_dora": True, "target_modules": ["v_proj", *TABLES]}),
    "bias of B": ("qwen2", {"lora_bias": True, "bias": "lora_only", "target_modules": ["q_proj"]}),
    "tied embedding": ("llama", {"target_modules": ["embed_tokens"]}),
    "tied output": ("gpt2", {"target_modules": ["lm_head"]}),
    "tied copy": ("llama", {"modules_to_save": ["lm_head", "norm"]}),
    "kept tied": ("llama", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "copy kept tied": ("llama", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "tokens": ("llama", {"trainable_token_indices": [7, 3]}),
    "tokens by table": ("mistral", {"trainable_token_indices": {"embed_tokens": [1], "lm_head": [2, 5]}}),
    "split": ("phi", {"use_dora": True}),
    "split tied": ("gemma2", {"target_modules": ["embed_tokens", "q_proj"]}),
    "split tied copy": ("gemma2", {"modules_to_save": ["embed_tokens"]}),
    "split tokens": ("gemma2", {"trainable_token_indices": [7, 3]}),
}


@pytest.fixture(autouse=True)
def _own_assets(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "assets"))


def starting_from(settings, folder):
    return settings | on("torch") | {"model.pretrained": str(folder)}


def adapter_for(settings, folder, **options):
    return make_adapter(folder, load_model(settings["model.pretrained"]), **options)


def first_weights(settings):
    config = build(settings)
    loaded = [load_task(resolve(config, name), None) for name in PARTIES]
    return loaded[-1], {name: value for task in loaded for name, value in task.first_weights().items()}


def assert_starts_as(expected, settings):
    """A model of transformers with the parties' first weights gives the logits of `expected`."""
    task, weights = first_weights(settings)
    config = transformers.AutoConfig.from_pretrained(expected.config.name_or_path)
    config.vocab_size, config.tie_word_embeddings = task.model.vocab_size, "lm_head.weight" not in weights
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.load_state_dict({name: torch.tensor(value) for name, value in weights.items()}, strict=False)
    ids = torch.arange(config.vocab_size)[[1, 2, 3, 5, 7, -1, -2, 9]][None]
    with torch.no_grad():
        torch.testing.assert_close(model(ids).logits, expected(ids).logits, atol=2e-4, rtol=0)


def held_out_loss(model, settings):
    with torch.no_grad():
        return pytest.approx(mean_loss(model, rows_of(np.load(settings["data.eval"]))).item(), abs=2e-5)


@pytest.mark.parametrize(("family", "options"), OPTIONS.values(), ids=OPTIONS)
def test_the_first_weights_compute_what_peft_computes(pretrained, tmp_path, family, options):
    expected = adapter_for(pretrained(family), tmp_path / "adapter", **options)
    assert_starts_as(expected, starting_from(pretrained(family), tmp_path / "adapter"))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("mistral", {"modules_to_save": TABLES}),
        ("llama", {"modules_to_save": ["lm_head"]}),
        ("llama", {"target_modules": ["embed_tokens"]}),
        ("gemma2", {"trainable_token_indices": [VOCAB]}),
        ("llama", {"trainable_token_indices": [VOCAB + 1, VOCAB], "saving": {"save_embedding_layers": False}}),
    ],
)
def test_an_adapter_brings_the_rows_of_its_new_tokens(pretrained, tmp_path, family, options):
    model = load_model(pretrained(family)["model.pretrained"])
    model.resize_token_embeddings(VOCAB + 2, mean_resizing=False)
    expected = make_adapter(tmp_path / "adapter", model, **options)
    assert_starts_as(expected, starting_from(pretrained(family), tmp_path / "adapter"))


@pytest.mark.parametrize(
    ("engine", "is_beside"),
    [("torch", False), ("torch", True), pytest.param("mindspore", False, marks=pytest.mark.slow)],
)
def test_a_run_starts_at_the_loss_that_transformers_gives_for_the_folder(pretrained, tmp_path, engine, is_beside):
    settings, folder = pretrained("llama"), tmp_path / "adapter"
    adapter_for(settings, folder)
    if is_beside:
        shutil.copytree(settings["model.pretrained"], folder, dirs_exist_ok=True)
        edit_json(folder / SETTINGS, base_model_name_or_path="/nowhere")
    run = train(starting_from(settings, folder) | on(engine) | {"train.steps": 1}, tmp_path / "run")
    assert run.lines("eval")[0]["loss"] == held_out_loss(load_model(folder), settings)
    assert run.lines("eval")[0]["loss"] != held_out_loss(load_model(settings["model.pretrained"]), settings)


def test_an_adapter_on_the_hub_takes_the_base_that_it_names_and_not_the_weights_beside_it(
    pretrained, tmp_path, monkeypatch
):
    settings, folder, asked = pretrained("llama"), tmp_path / "adapter", set()
    expected = adapter_for(settings, folder)
    edit_json(folder / SETTINGS, base_model_name_or_path="acme/base", revision="v1")
    peft.PeftModel.from_pretrained(load_model(settings["model.pretrained"]), folder).merge_and_unload().save_pretrained(
        folder
    )

    def download(name, revision, **_):
        asked.add((name, revision))
        return {"acme/tuned": folder, "acme/base": settings["model.pretrained"]}[name]

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert_starts_as(expected, starting_from(settings, "acme/tuned") | {"model.revision": "v2"})
    assert asked == {("acme/tuned", "v2"), ("acme/base", "v1")}


@pytest.mark.parametrize(
    "case",
    ["patterns"]
    + [
        pytest.param(case, marks=pytest.mark.slow)
        for case in ("tied embedding", "bias of B", "tokens", "split tied copy")
    ],
)
def test_both_exports_of_a_run_from_an_adapter_give_the_trained_model(pretrained, tmp_path, case):
    family, options = OPTIONS[case]
    adapter_for(pretrained(family), tmp_path / "first", **options)
    settings = starting_from(pretrained(family), tmp_path / "first") | {"train.steps": 2}
    run = train(settings | {"lora.rank": 3, "lora.alpha": 7, "lora.targets": ["q_proj", "v_proj"]}, tmp_path / "run")
    stored, loss = StoredRun(run.path), run.lines("eval")[-1]["loss"]
    stored.export(tmp_path / "merged")
    stored.export(tmp_path / "second", adapter=True)
    second = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "second")
    assert loss == held_out_loss(load_model(tmp_path / "merged"), settings)
    assert loss == held_out_loss(second, settings)
    assert_starts_as(second, starting_from(settings, tmp_path / "second"))

    edit_json(tmp_path / "first" / SETTINGS, lora_alpha=1, alpha_pattern={})
    with pytest.raises(InputError, match="no longer holds the adapter that this run started from"):
        stored.export(tmp_path / "second", adapter=True)


def test_dora_and_a_new_adapter_are_not_exported_as_one(pretrained, tmp_path):
    adapter_for(pretrained("llama"), tmp_path / "first", use_dora=True)
    settings = starting_from(pretrained("llama"), tmp_path / "first") | {"train.steps": 1, "lora.rank": 2}
    with pytest.raises(InputError, match=r"uses DoRA.*export without --adapter"):
        StoredRun(train(settings, tmp_path / "run").path).export(tmp_path / "second", adapter=True)


PEFT_TASKS = {
    "text-classification": {"task_type": "SEQ_CLS"},
    "token-classification": {"task_type": "TOKEN_CLS", "target_modules": ["query", "dense"]},
    "seq2seq": {"task_type": "SEQ_2_SEQ_LM"},
    "image-classification": {"modules_to_save": ["classifier"], "target_modules": ["projection", "q_proj"]},
    "detection": {"modules_to_save": ["class_labels_classifier"], "target_modules": ["q_proj", "convolution"]},
}


@pytest.mark.parametrize(
    "task", ["text-classification", *(pytest.param(task, marks=pytest.mark.slow) for task in list(PEFT_TASKS)[1:])]
)
def test_each_task_starts_from_an_adapter_and_from_its_own_exported_one(tmp_path, task):
    settings = tasks.make_job(tmp_path, task) | {"lora.rank": 2, "train.steps": 1}
    plain = tasks.Plain(tmp_path / "model", task)
    plain.model = make_adapter(tmp_path / "first", plain.model, **PEFT_TASKS[task])
    run = train(settings | {"model.pretrained": str(tmp_path / "first")}, tmp_path / "run")
    first, *_, last = run.lines("eval")
    expected = plain.evaluation_loss(Path(settings["data.eval"]), settings["train.batch_size"])
    assert first["loss"] == pytest.approx(expected, rel=1e-4)

    StoredRun(run.path).export(tmp_path / "second", adapter=True)
    again = train(settings | {"model.pretrained": str(tmp_path / "second")}, tmp_path / "again")
    assert again.lines("eval")[0]["loss"] == pytest.approx(last["loss"], rel=1e-4)
    plain.model = peft.PeftModel.from_pretrained(
        tasks.Plain(tmp_path / "model", task).model, tmp_path / "second"
    ).eval()
    expected = plain.evaluation_loss(Path(settings["data.eval"]), settings["train.batch_size"])
    assert last["loss"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_an_exported_classifier_brings_its_task_and_its_classes_to_a_base_that_has_neither(tmp_path):
    settings = tasks.make_job(tmp_path, "text-classification") | {"lora.rank": 2, "train.steps": 1}
    transformers.AutoModel.from_pretrained(tmp_path / "model").save_pretrained(tmp_path / "model")
    edit_json(tmp_path / "model" / "config.json", id2label=dict(enumerate("abc")), label2id=None)
    run = train(settings | {"model.task": "text-classification"}, tmp_path / "run")
    StoredRun(run.path).export(tmp_path / "adapter", adapter=True)
    again = train(settings | {"model.pretrained": str(tmp_path / "adapter")}, tmp_path / "again")
    assert again.lines("eval")[0]["loss"] == pytest.approx(run.lines("eval")[-1]["loss"], rel=1e-4)


def test_the_adapters_chat_template_wins_and_the_base_gives_what_it_lacks(tmp_path):
    base = chats.base_model(tmp_path / "base", "llama")
    adapter_for(base, tmp_path / "adapter")
    config = build(chats.JOB | {"model.pretrained": str(tmp_path / "adapter"), "data.train": str(chats.CHAT)})

    def template():
        return load_task(resolve(config, "head"), tmp_path).dataset.tokenizer.chat_templates["default"]

    assert template() == TEMPLATES["chatml"]
    (tmp_path / "adapter" / "chat_template.jinja").write_text("a " + TEMPLATES["chatml"])
    assert template() == "a " + TEMPLATES["chatml"]
    shutil.rmtree(tmp_path / "adapter")
    adapter_for(base, tmp_path / "adapter")
    make_tokenizer(tmp_path / "adapter", "b " + TEMPLATES["chatml"])
    assert template() == "b " + TEMPLATES["chatml"]


@pytest.fixture(scope="module")
def saved_adapter(pretrained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    adapter_for(pretrained("llama"), folder)
    return folder


@pytest.fixture
def folder(saved_adapter, tmp_path):
    return shutil.copytree(saved_adapter, tmp_path / "adapter")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type IA3"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights = pissa"),
        ({"layer_replication": [[0, 2], [1, 3]]}, "sets layer_replication"),
        ({"alora_invocation_tokens": [4]}, "sets alora_invocation_tokens"),
        ({"target_parameters": ["mlp.experts.down_proj"]}, "sets target_parameters"),
        ({"an_option_of_a_later_peft": True}, "sets an_option_of_a_later_peft"),
        ({"r": 4}, "the rank 4, which its tensors do not have"),
        ({"base_model_name_or_path": None}, "names no base"),
        ({"base_model_name_or_path": "/gone/base"}, f"the base in .*{SETTINGS}: /gone/base is not a folder"),
    ],
)
def test_a_setting_that_is_not_applied_is_refused_by_name(pretrained, folder, change, message):
    edit_json(folder / SETTINGS, **change)
    with pytest.raises(InputError, match=message):
        first_weights(starting_from(pretrained("llama"), folder))


@pytest.mark.parametrize("name", ["model.layers.0.mlp.up_proj.lora_E", "model.layers.0.mlp.up_proj.lora_B.bias"])
def test_a_tensor_that_is_not_applied_is_refused_by_name(pretrained, folder, name):
    save_file(load_file(folder / WEIGHTS) | {f"base_model.model.{name}": np.ones(48, np.float32)}, folder / WEIGHTS)
    with pytest.raises(InputError, match=f"{name}, for which this llama has no place"):
        first_weights(starting_from(pretrained("llama"), folder))


def test_a_pickled_adapter_is_refused_though_its_base_is_beside_it(pretrained, folder):
    shutil.copytree(pretrained("llama")["model.pretrained"], folder, dirs_exist_ok=True)
    (folder / WEIGHTS).rename(folder / "adapter_model.bin")
    with pytest.raises(InputError, match="never reads a pickle"):
        first_weights(starting_from(pretrained("llama"), folder))


def with_tensor(settings, tmp_path, name, value):
    folder = shutil.copytree(settings["model.pretrained"], tmp_path / "model")
    save_file({name: value}, folder / "more.safetensors")
    index = folder / "model.safetensors.index.json"
    edit_json(index, weight_map=json.loads(index.read_text())["weight_map"] | {name: "more.safetensors"})
    return starting_from(settings, folder)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize(
    ("name", "message"),
    [("lm_head.weight", "differ .* ties them"), ("model.layers.0.mlp.up_proj.lora_A.weight", "belongs to an adapter")],
)
def test_a_checkpoint_whose_own_tensors_would_be_lost_is_refused(pretrained, tmp_path, family, name, message):
    with pytest.raises(InputError, match=message):
        first_weights(with_tensor(pretrained(family), tmp_path, name, np.ones((VOCAB, 32), np.float32)))


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_other_tensors_that_no_party_loads_are_named(pretrained, tmp_path, family):
    head, _ = first_weights(with_tensor(pretrained(family), tmp_path, "v_head.weight", np.ones(2, np.float32)))
    assert any(note.endswith("are not loaded: v_head.weight.") for note in head.notes)


@pytest.mark.parametrize("holder", ["backbone", "head"])
def test_parties_of_which_one_has_the_adapter_do_not_agree_on_the_job(pretrained, folder, holder):
    def fingerprint(name):
        settings = starting_from(pretrained("llama"), folder) if name == holder else pretrained("llama")
        return job_fingerprint(load_task(resolve(build(settings), name), None).config, resolved=True)

    with pytest.raises(InputError, match=r"the jobs differ: model\.adapter_digest"):
        agree({name: fingerprint(name) for name in ("backbone", "head")})


def test_a_run_that_began_when_adapters_were_ignored_keeps_its_weights(pretrained, tmp_path):
    model = shutil.copytree(pretrained("llama")["model.pretrained"], tmp_path / "model")
    settings = starting_from(pretrained("llama"), model) | {"lora.rank": 2, "train.steps": 2}
    straight, run = train(settings, tmp_path / "straight"), train(settings | {"train.steps": 1}, tmp_path / "run")
    for path in run.path.rglob("config.yaml"):
        path.write_text(path.read_text().replace("  adapter_digest: null\n", ""))
    adapter_for(settings, model, modules_to_save=["lm_head"])
    (run.path / "backbone" / "frozen.safetensors").unlink()
    splitfl.train(settings, out=run.path)
    assert run.losses == pytest.approx(straight.losses, abs=1e-6)
    with pytest.raises(InputError, match="export without --adapter"):
        StoredRun(run.path).export(tmp_path / "adapter", adapter=True)
