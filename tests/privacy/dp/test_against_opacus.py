"""With the noise off, a step's gradient is the one that Opacus makes of the same records. So is the epsilon."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers

from splitfl.engines.torch.row_gradients import MODEL_TYPES, RowGradients
from splitfl.job.dp import Dp
from splitfl.job.load import build
from splitfl.job.resolved import resolve
from splitfl.privacy.dp import accounting
from splitfl.tasks.registry import open_dataset
from tests.privacy.dp.support import PLAIN, fixed_noise, gradients, table_job, tap_samples, with_secrets, write_lines
from tests.support import hub
from tests.support.jobs import train
from tests.support.releases import RELEASE_2

opacus = pytest.importorskip("opacus")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

WORDS = ["the", "a", "good", "bad", "film", "was", "is", "very", "not", "it"]
TEXTS = [" ".join(WORDS[(n * step) % 10] for step in range(1, 3 + n % 5)) + " a" * (n // 10) for n in range(24)]
TOKENIZER = RELEASE_2 / "text-classification" / "model"


def clipped_by_opacus(model, losses_of, clip, batch_size):
    """Also checks that the clip norm is one that some records exceed."""
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    wrapped = opacus.GradSampleModule(model.train(), loss_reduction="sum")
    optimizer = opacus.optimizers.DPOptimizer(
        torch.optim.SGD(weights.values(), lr=0),
        noise_multiplier=0,
        max_grad_norm=clip,
        expected_batch_size=batch_size,
    )
    losses_of(wrapped).sum().backward()
    assert sum(weight.grad_sample.flatten(1).square().sum(1) for weight in weights.values()).max() > clip**2
    optimizer.pre_step()
    plain = {name.removeprefix("base_model.model.").replace(".default", ""): w for name, w in weights.items()}
    return {name: weight.grad.numpy() for name, weight in plain.items()}


def assert_equal(ours, theirs, is_relative=True):
    assert ours.keys() == theirs.keys()
    ours, theirs = (np.concatenate([one[name].ravel() for name in sorted(one)]) for one in (ours, theirs))
    assert np.linalg.norm(ours - theirs) <= 1e-5 * (min(1, np.linalg.norm(theirs)) if is_relative else 1)


def second_step(monkeypatch, job, folder):
    """The weights before it, its records and its gradient. At the first, many weights have none."""
    fixed_noise(monkeypatch, 0)
    drawn = tap_samples(monkeypatch)
    for party in ("embedding", "head"):
        (folder / party).mkdir(parents=True)
        (folder / party / "secret").write_bytes(bytes(32))
    run = train(job | {"train.steps": 2}, folder)
    assert all(
        np.array_equal(ours, theirs) for ours, theirs in zip(drawn["embedding"], drawn["head"][::2], strict=True)
    )
    return run.weights(1), drawn["embedding"][1], gradients(run, 2)


@pytest.mark.parametrize(("engine", "backbones"), [("torch", 1), ("torch", 0), ("mindspore", 1)])
def test_a_table(engine, backbones, tmp_path, monkeypatch):
    job = table_job(tmp_path) | hub.on(engine) | {"model.backbones": backbones, "privacy.dp.clip": 0.72}
    weights, places, ours = second_step(monkeypatch, job, tmp_path / "run")
    inputs, labels = (
        next(iter(open_dataset(resolve(build(job), name), tmp_path, None).batch_of(places, 0).arrays.values()))
        for name in ("embedding", "head")
    )
    layers = {"embedding.dense": "0", "backbone.layers.0": "2", "head.dense": "4"}
    first, second, third = (torch.nn.Linear(*weights[f"{name}.weight"].shape[::-1]) for name in layers)
    model = torch.nn.Sequential(first, torch.nn.Tanh(), second, torch.nn.ReLU(), third)
    names = {f"{at}.{kind}": f"{name}.{kind}" for name, at in layers.items() for kind in ("weight", "bias")}
    model.load_state_dict({key: torch.tensor(weights[name]) for key, name in names.items()})

    def losses(model):
        return F.cross_entropy(model(torch.tensor(inputs)), torch.tensor(labels), reduction="none")

    theirs = {names[key]: one for key, one in clipped_by_opacus(model, losses, 0.72, 20).items()}
    assert_equal(ours, theirs, is_relative=engine == "torch")  # Another framework's kernels round otherwise.


def language_job(folder, family, **changes):
    model = hub.make_model(folder / "model", family, vocab_size=258, pad_token_id=None)
    records = write_lines(folder / "texts.jsonl", [{"text": text} for text in TEXTS])
    job = PLAIN | hub.on("torch") | {"model.pretrained": str(model), "data.tokenizer": "bytes", "data.train": records}
    job |= {"data.seq_length": 32, "train.batch_size": 6, "model.embedding_blocks": 1, "model.head_blocks": 1}
    return job | {"privacy.dp.epsilon": 8} | changes


def token_losses(job, folder, places):
    """Each record by itself, padded on the right."""
    batch = open_dataset(resolve(build(job), "head"), folder, None).batch_of(places, 0)
    assert not batch.starts[:, 1:].any()
    ids, labels, counted = (torch.tensor(array).long() for array in (batch.inputs, batch.labels, batch.counted))
    return lambda model: (F.cross_entropy(model(ids).logits.mT, labels, reduction="none") * counted).sum(1)


@pytest.mark.parametrize(("family", "backbones"), [("llama", 1), ("llama", 0), ("phi", 1)])
def test_a_language_model_with_lora(family, backbones, tmp_path, monkeypatch):
    job = language_job(tmp_path, family) | {"lora.rank": 4, "lora.alpha": 12, "model.backbones": backbones}
    weights, places, ours = second_step(monkeypatch, job, tmp_path / "run")
    model = hub.with_adapters(hub.load_model(tmp_path / "model"), weights)
    assert_equal(ours, clipped_by_opacus(model, token_losses(job, tmp_path, places), 1.0, 6))


def test_a_tied_table_and_a_chain_are_under_the_same_norm(tmp_path, monkeypatch):
    """Opacus has no rule for this model's norms, so each record has a backward of its own."""
    job = language_job(tmp_path, "llama") | {"model.backbones": 2, "model.head_blocks": 0}
    weights, places, ours = second_step(monkeypatch, job, tmp_path / "run")
    model = hub.load_model(tmp_path / "model")
    model.load_state_dict({name: torch.tensor(array) for name, array in weights.items()}, strict=False)
    theirs = dict.fromkeys(weights, 0)
    for place in places:
        model.zero_grad()
        token_losses(job, tmp_path, place[None])(model).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        theirs = {name: theirs[name] + weight.grad.numpy() / 6 for name, weight in model.named_parameters()}
    assert_equal(ours, theirs)


def classifier_job(folder, model_type):
    sizes = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 24}
    rest = {"embedding_size": 8, "hidden_dim": 24, "max_position_embeddings": 40, "initializer_range": 0.2}
    dropouts = ("hidden_dropout_prob", "attention_probs_dropout_prob", "dropout", "attention_dropout")
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    settings = sizes | rest | dict.fromkeys((*dropouts, "seq_classif_dropout"), 0.0)
    settings |= {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **settings)
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    records = write_lines(folder / "texts.jsonl", [{"text": text, "label": n % 2} for n, text in enumerate(TEXTS)])
    job = PLAIN | {"model.pretrained": str(folder / "model"), "model.task": "text-classification"}
    job |= {"data.train": records, "model.classes": [0, 1], "train.batch_size": 8, "train.micro_batches": 2}
    return job | {"model.embedding_blocks": 1, "model.head_blocks": 1, "privacy.dp.epsilon": 8}


@pytest.mark.parametrize(("model_type", "rank"), [("bert", 4), *((name, 0) for name in MODEL_TYPES)])
def test_a_classifier_with_many_records_to_a_micro_batch(model_type, rank, tmp_path, monkeypatch):
    job, counts, add = classifier_job(tmp_path, model_type), [], RowGradients.add
    monkeypatch.setattr(RowGradients, "add", lambda self, factors: (counts.append(len(factors)), add(self, factors)))
    weights, places, ours = second_step(monkeypatch, job | {"lora.rank": rank, "lora.alpha": 12}, tmp_path / "run")
    assert max(counts) == 4
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "model")
    model.load_state_dict({name: torch.tensor(array) for name, array in weights.items()}, strict=False)
    if rank:
        adapters = {name: array for name, array in weights.items() if "lora_" in name}
        model = hub.with_adapters(model, adapters, sorted({name.partition(".lora_")[0] for name in adapters}))
        for name, weight in model.named_parameters():
            weight.requires_grad |= name.removeprefix("base_model.model.") in weights
    dataset = open_dataset(resolve(build(job), "head"), tmp_path, None)
    examples = [dataset.examples_of["data.train"][place] for place in places]
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    inputs = dict(tokenizer([example.content[0] for example in examples], padding=True, return_tensors="pt"))
    if "roberta" not in model_type:  # Opacus needs them for each row.
        inputs["position_ids"] = torch.arange(inputs["input_ids"].shape[1]).repeat(len(places), 1)
    labels = torch.tensor([int(example.labels[0]) for example in examples])

    def losses(model):
        return F.cross_entropy(model(**inputs).logits, labels, reduction="none")

    assert_equal(ours, clipped_by_opacus(model, losses, 1.0, 8))


def test_under_loras_dropout_many_records_at_once_give_what_one_at_a_time_does(tmp_path, monkeypatch):
    job = classifier_job(tmp_path, "bert") | {"lora.rank": 4, "lora.dropout": 0.5}
    fixed_noise(monkeypatch, 0)

    def first_gradient(name):
        return gradients(train(job | {"train.steps": 1}, with_secrets(tmp_path / name, "embedding", "head")))

    together = first_gradient("together")
    monkeypatch.setattr("splitfl.engines.torch.row_gradients.of", lambda *_: None)
    assert_equal(together, first_gradient("apart"))


@pytest.mark.parametrize(("epsilon", "records", "size", "steps"), [(8, 10_003, 400, 150), (1, 24_000, 4096, 160)])
def test_the_epsilon_is_that_of_opacus_s_accountant(epsilon, records, size, steps):
    plan = accounting.plan(Dp(epsilon=epsilon), records, size, steps)
    assert plan.delta <= 0.1 / records and 0.99 * epsilon < plan.epsilon_after(steps) <= epsilon
    for taken in (steps // 10, steps):
        theirs = opacus.accountants.PRVAccountant()
        theirs.history = [(plan.noise, size / records, taken)]
        assert plan.epsilon_after(taken) == pytest.approx(theirs.get_epsilon(plan.delta, eps_error=0.005), abs=0.01)
