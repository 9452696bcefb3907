"""Causal language models of architectures for which splitfl has no code."""

import functools
import json

import numpy as np
import pytest
import torch

import splitfl
from benchmarks import architectures
from splitfl.engines.torch.splitter.analysis import _analysis
from splitfl.job.load import build
from splitfl.job.resolved import resolve
from splitfl.planning import estimate
from splitfl.tasks.registry import load_task
from tests.support.columns import read_csv
from tests.support.hub import job_for, load_model
from tests.support.jobs import LENGTH, train
from tests.support.tasks import predicted

CHAIN = {"model.backbones": 2, "model.head_blocks": 1}
small_model = functools.cache(architectures.small_model)


@pytest.mark.parametrize(
    "name",
    [
        "gemma2",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("opt", "mixtral", "mamba")),
        *(pytest.param(name, marks=pytest.mark.extended) for name in ("gemma3_text", "phi3", "gpt_neox", "bloom")),
    ],
)
def test_a_chain_gives_the_whole_models_loss_gradient_and_text(name, tmp_path):
    settings = {"n_layer": 4} if name == "bloom" else {}  # Its default of two is too few for this chain.
    assert architectures.compare(architectures.small_model(name, **settings), tmp_path, CHAIN).failure is None


def test_the_loss_that_balances_experts_crosses_the_cuts(job, tmp_path):
    small_model("mixtral").save_pretrained(tmp_path / "model")
    settings = job_for(job, tmp_path / "model") | CHAIN | {"train.steps": 1, "data.eval": None}
    run = train(
        settings | {"model.options": {"output_router_logits": True, "router_aux_loss_coef": 0.5}}, tmp_path / "run"
    )
    model, ids = load_model(tmp_path / "model"), torch.from_numpy(np.load(job["data.train"])[: 4 * LENGTH + 1])
    output = model(ids[:-1].view(4, -1), output_router_logits=True)
    (loss := torch.nn.functional.cross_entropy(output.logits.flatten(0, 1), ids[1:]) + 0.5 * output.aux_loss).backward()
    assert run.losses == [pytest.approx(loss.item(), abs=1e-5)] and output.aux_loss > 1
    assert run.column("grad_norm") == [
        pytest.approx(float(torch.nn.utils.get_total_norm([w.grad for w in model.parameters()])), rel=1e-5)
    ]


def test_a_party_holds_its_own_slice_alone_and_the_plan_counts_it(job, tmp_path):
    (model := small_model("mixtral")).save_pretrained(tmp_path / "model", max_shard_size="200KB")
    config, shards = (
        build(job_for(job, tmp_path / "model")),
        json.loads((tmp_path / "model/model.safetensors.index.json").read_text()),
    )
    needed = {file for name, file in shards["weight_map"].items() if ".layers." in name}
    for file in set(shards["weight_map"].values()) - needed:
        (tmp_path / "model" / file).unlink()
    weights = dict(load_task(resolve(config, "backbone"), None).first_weights())
    assert weights.keys() == {name for name, _ in model.named_parameters() if ".layers." in name}
    assert all(np.array_equal(array, model.get_parameter(name).detach()) for name, array in weights.items())
    planned = estimate.estimate(estimate.resolved(config))
    assert planned.parties["backbone"].parameters == sum(array.size for array in weights.values())
    assert planned.bytes["backbone", "head"] == 4 * 4 * LENGTH * model.config.hidden_size


def test_a_split_that_differs_from_the_whole_model_is_refused_with_the_reason(job, tmp_path, monkeypatch):
    """Each block here reads what the one before it has left in the config, which no cut carries."""
    (model := small_model("mixtral")).save_pretrained(tmp_path / "model")
    kind = type(model.model.layers[0])

    def forward(self, hidden, *args, plain=kind.forward, **kwargs):
        config = self.self_attn.config
        result = plain(self, hidden + (config.left if self.self_attn.layer_idx else 0), *args, **kwargs)
        config.left = hidden.detach().clone()
        return result

    monkeypatch.setattr(kind, "forward", forward)
    _analysis.cache_clear()
    with pytest.raises(splitfl.InputError, match="cannot split mixtral: its loss differs from the whole model's"):
        load_task(resolve(build(job_for(job, tmp_path / "model") | CHAIN), "backbone-1"), None)
    _analysis.cache_clear()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"model_type": "next_year", "auto_map": {"AutoConfig": "mine.Config"}},
            "no architecture next_year.* runs no code",
        ),
        ({"model_type": "distilbert", "architectures": ["DistilBertForMaskedLM"]}, "set model.task to one of"),
        (
            {"model_type": "bert", "hidden_size": 24, "num_hidden_layers": 2, "vocab_size": 99},
            "no causal language model",
        ),
        ({"model_type": "gemma2", "quantization_config": {"bits": 4}}, "splitfl reads only bitsandbytes"),
    ],
)
def test_a_model_that_cannot_be_trained_is_refused_before_its_weights_are_read(job, tmp_path, settings, message):
    (tmp_path / "config.json").write_text(json.dumps(settings))
    with pytest.raises(splitfl.InputError, match=message):
        load_task(resolve(build(job_for(job, tmp_path)), "backbone"), None)


def test_predict_continues_each_prompt(pretrained, tmp_path):
    (tmp_path / "prompts.csv").write_text("id,prompt\nfirst,AB\nsecond,C\n")
    run = splitfl.train(
        pretrained("gpt2"),
        {"data.tokenizer": "bytes", "model.family": "transformers", "train.steps": 0},
        out=tmp_path / "run",
    )
    predicted(run.path, tmp_path / "prompts.csv", tmp_path / "out.csv")
    written = {row["id"]: row["prediction"].lstrip("'") for row in read_csv(tmp_path / "out.csv")}
    assert written == {"first": run.generate("AB", max_tokens=LENGTH), "second": run.generate("C", max_tokens=LENGTH)}
    assert written["first"] != written["second"]
