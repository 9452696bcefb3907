"""Each feature, on the same GPT-2 and Llama through both kinds of kernel and on a Gemma, against plain transformers."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import splitfl
from splitfl.core.errors import InputError
from splitfl.core.tensors import HIDDEN, IDS, LABELS, STARTS, WEIGHTS
from splitfl.engines.sequence import Run
from splitfl.engines.stage import MicroBatch
from splitfl.job.load import build
from splitfl.launch import cores
from splitfl.planning import estimate
from splitfl.privacy.audit.run import audit
from splitfl.reporting import gate_record
from splitfl.reporting.findings import LOWER_BOUND
from tests.support import chats
from tests.support.audits import DEAFENING, EFFORT, GRADIENTS, job_on
from tests.support.hub import load_model, on, train_plainly, trained_weights, with_adapters
from tests.support.jobs import LENGTH, PARTIES, VOCAB, assert_close, train
from tests.support.ranks import Spread
from tests.support.stages import stage_of, task_of
from tests.support.taps import Tap
from tests.support.text import dataset_of

MODELS = ["gpt2-fused", "gpt2-transformers", "llama-fused", "llama-transformers", "gemma2-transformers"]
ONE_OF_EACH = ["llama-fused", "gemma2-transformers"]
KERNELS = {
    "fused": on("torch"),
    "transformers": on("torch") | {"model.family": "transformers"},
    "mindspore": on("mindspore"),
}
LORA = {"lora.rank": 4, "lora.alpha": 12}
ENDS = {"model.embedding_blocks": 1, "model.head_blocks": 1}
WIDTH, CHUNK = 32, 24


def on_models(*others, in_ci=MODELS):
    """`others` are those that a feature has to treat in a way of their own. They are slow."""
    cases = [
        pytest.param(*name.split("-"), id=name, marks=() if name in in_ci else pytest.mark.extended) for name in MODELS
    ]
    for name in others:
        family, _, kernels = name.partition("-")
        cases.append(pytest.param(family, kernels or "transformers", id=name, marks=pytest.mark.slow))
    return pytest.mark.parametrize(("family", "kernels"), cases)


@pytest.fixture
def settings(family, kernels, pretrained, monkeypatch):
    """A batch's loss always takes several chunks."""
    monkeypatch.setattr("splitfl.engines.stage.LOSS_TOKENS", {"cpu": CHUNK})
    return pretrained(family) | KERNELS[kernels] | ENDS | {"train.steps": 3}


def at_every_party(key, value):
    return {f"parties.{role}.{key}": value for role in PARTIES}


def hidden_states(rows, length):
    hidden = np.random.default_rng(0).standard_normal((rows, length, WIDTH), np.float32)
    return {HIDDEN: hidden, STARTS: np.zeros((rows, length), np.uint8)}


def plain_lora(settings):
    """The whole model under peft, with the adapters that the job starts from."""
    first = {name: a for role in PARTIES for name, a in task_of(settings, role).first_weights().items()}
    adapters = {name: array for name, array in first.items() if ".lora_" in name}
    targets = [name.partition(".lora_A")[0] for name in adapters if ".lora_A" in name]
    return with_adapters(load_model(settings["model.pretrained"]), adapters, targets)


def rounded(model):
    """Its frozen matrices keep their type, and take the values that they have in bf16."""
    for weight in model.parameters():
        if weight.ndim > 1 and not weight.requires_grad:
            weight.copy_(weight.bfloat16())
    return model


def assert_trains_as(model, settings, run):
    losses, norms = train_plainly(model, settings)
    assert run.losses == pytest.approx(losses, abs=1e-5)
    assert run.column("grad_norm") == pytest.approx(norms, rel=1e-4)
    # Phi's keys have a bias, whose gradient is in part rounding noise.
    ours, theirs = (
        {name: array for name, array in weights.items() if not name.endswith("k_proj.bias")}
        for weights in (run.weights(), trained_weights(model))
    )
    assert_close(ours, theirs)


@on_models("cohere", "phi", "mamba", "llama-mindspore")
def test_the_chunked_loss_trains_as_the_whole_one(settings, tmp_path):
    assert_trains_as(load_model(settings["model.pretrained"]), settings, train(settings, tmp_path))


@on_models()
def test_a_run_says_once_which_kernels_it_uses(settings, family, kernels, tmp_path, caplog):
    caplog.set_level("INFO", "splitfl")
    train(settings | {"train.steps": 0}, tmp_path)
    whose = "splitfl's own" if kernels == "fused" else "transformers'"
    assert [line for line in caplog.messages if "kernels" in line] == [f"{family} runs on {whose} kernels."]


@on_models()
def test_parties_on_one_machine_share_its_cores_by_their_matrices(settings, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(cores, "available", lambda: list(range(1000)))
    monkeypatch.setattr("os.sched_setaffinity", lambda *_: None, raising=False)
    settings |= {"train.micro_batches": 2, **at_every_party("threads", None)}
    model = load_model(settings["model.pretrained"])
    block = sum(weight.numel() for name, weight in model.named_parameters() if ".0." in name and weight.ndim > 1)
    work = np.array([block, (model.config.num_hidden_layers - 2) * block, block + VOCAB * WIDTH])
    threads = [cores.take_share(task_of(settings, role), PARTIES).local.threads for role in PARTIES]
    assert threads == pytest.approx(1000 * work / work.sum(), abs=1.5)


class Shapes(TorchDispatchMode):
    """Of all the tensors that are computed."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs)
        if type(result) is torch.Tensor and not operator.is_view:
            self.seen.add(result.shape)
        return result


@on_models("cohere", "phi", "mamba")
def test_the_head_never_holds_more_logits_than_a_chunks(settings):
    head = stage_of(settings | {"model.head_blocks": 0}, "head")
    ids = np.ones((4, LENGTH), np.int32)
    inputs = hidden_states(4, LENGTH) | {IDS: ids, LABELS: ids, WEIGHTS: ids.astype(np.float32)}
    with Shapes() as shapes:
        head.forward(MicroBatch(1, 0, range(4), True), inputs)
        head.backward(0, {})
    assert max(shape.numel() for shape in shapes.seen if shape[-1:] == (VOCAB,)) == CHUNK * VOCAB


@on_models("mixtral", "mamba")
def test_frozen_weights_in_bf16_train_as_rounded_ones_do_in_fp32(settings, tmp_path):
    settings |= LORA | at_every_party("frozen_precision", "bf16") | {"parties.backbone.recompute": True}
    assert_trains_as(rounded(plain_lora(settings)), settings, train(settings, tmp_path))


@on_models("mixtral", "mamba")
@pytest.mark.parametrize("key", ["frozen_precision", "precision"])
def test_frozen_weights_in_bf16_take_the_memory_that_is_planned(settings, key):
    settings |= LORA | at_every_party(key, "bf16")
    planned = estimate.estimate(estimate.resolved(build(settings)))
    for role in PARTIES:
        frozen = [weight for weight in stage_of(settings, role).network.parameters() if not weight.requires_grad]
        assert all((weight.dtype == torch.bfloat16) == (weight.ndim > 1) for weight in frozen)
        assert sum(weight.nbytes for weight in frozen) == planned.parties[role].frozen


@on_models("mixtral")
def test_a_forward_keeps_no_fp32_copy_of_a_frozen_weight(settings):
    """What it keeps for one token is smaller than the matrices are."""
    backbone, sizes = stage_of(settings | LORA | at_every_party("frozen_precision", "bf16"), "backbone"), []

    def keep(tensor):
        if type(tensor) is torch.Tensor and tensor.dtype == torch.float32:
            sizes.append(tensor.numel())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        backbone.forward(MicroBatch(1, 0, range(1), True), hidden_states(1, 1))
    assert 0 < max(sizes) <= WIDTH * WIDTH // 2


@pytest.mark.slow
@on_models("mixtral", "mamba")
def test_mixed_precision_trains_nearly_as_fp32_does(settings, tmp_path):
    settings |= LORA
    losses = train(settings | at_every_party("precision", "bf16"), tmp_path).losses
    assert losses == pytest.approx(train_plainly(plain_lora(settings), settings)[0], rel=0.01)


@pytest.mark.slow
@on_models("mistral-fused", "mistral", "phi", "llama-mindspore", in_ci=ONE_OF_EACH)
def test_under_lora_an_added_tokens_rows_are_trained_as_peft_would_and_exported(family, kernels, tmp_path):
    from peft import AutoPeftModelForCausalLM

    base = chats.base_model(tmp_path / "base", family)
    job = chats.JOB | base | chats.with_added_token(base, tmp_path / "tokenizer") | KERNELS[kernels]
    job |= {"optimizer.type": "sgd", "optimizer.lr": 1.0, "optimizer.clip_norm": None, "train.steps": 1}
    train(job, tmp_path / "run")
    (run := splitfl.Run(tmp_path / "run")).export(tmp_path / "export")

    plain, exported = load_model(tmp_path / "base"), load_model(tmp_path / "export")
    added = plain.config.vocab_size
    plain.resize_token_embeddings(added + 1)
    tables = [
        (getattr(plain, get)().weight, getattr(exported, get)().weight)
        for get in ("get_input_embeddings", "get_output_embeddings")
    ]
    if plain.lm_head.bias is not None:
        tables.append((plain.lm_head.bias, exported.lm_head.bias))
    for table, _ in tables:
        table.data[added] = table.data[:added].mean(0)
    batch = dataset_of(chats.CHAT, tmp_path, tokenizer=tmp_path / "tokenizer", seq_length=64).training_batch(1)
    assert added in batch.inputs and batch.starts[:2].sum() == 2
    logits = plain(torch.tensor(batch.inputs).long()).logits[torch.tensor(batch.counted)]
    torch.nn.functional.cross_entropy(logits, torch.tensor(batch.labels[batch.counted]).long()).backward()
    for before, after in tables:
        assert torch.equal(after[:added], before[:added])
        assert (before - after)[added].detach().numpy() == pytest.approx(before.grad[added].numpy(), rel=1e-3, abs=1e-6)
        assert before.grad[added].norm() > 1e-4

    run.export(tmp_path / "adapter", adapter=True)
    adapted, ids = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter"), torch.tensor([[0, added, 20]])
    assert np.allclose(adapted(ids).logits.detach(), exported(ids).logits.detach(), atol=1e-4)
    assert run.evaluate()["loss"] == pytest.approx(run.evaluations[-1]["loss"])


# Texts join, pause, end and start again. Together they are longer than the model's 32 positions.
ROUNDS = [
    [Run(1, 0, 9)],
    [Run(1, 9, 1), Run(2, 0, 8), Run(3, 0, 11)],
    [Run(3, 11, 1), Run(2, 8, 4)],
    [Run(1, 10, 1), Run(3, 12, 1), Run(4, 0, 7)],
    [Run(3, 0, 0)],
    [Run(4, 7, 1), Run(1, 0, 4)],
    [Run(1, 4, 1), Run(4, 8, 1)],
]


def decode(stages, model, ids, runs, fresh):
    """One round through the three parties."""
    flowing = {HIDDEN: model.get_input_embeddings().weight.detach().numpy()[ids][None], IDS: ids[None]}
    for stage in stages:
        inputs = flowing if len(ids) else {HIDDEN: np.empty((1, 0, WIDTH), np.float32)}
        flowing = stage.extend(inputs, runs, fresh)
    return flowing[HIDDEN]


@on_models("mixtral", "mamba", "phi3")
def test_texts_that_are_decoded_together_get_the_logits_that_each_has_alone(settings):
    model, stages = load_model(settings["model.pretrained"]), [stage_of(settings, role) for role in PARTIES]
    texts = np.random.default_rng(0).integers(13, VOCAB, (5, LENGTH))
    decode(stages, model, texts[0], [Run(2, 0, LENGTH)], True)
    for runs in ROUNDS:
        ids = np.concatenate([texts[run.text, run.past : run.past + run.count] for run in runs])
        found = decode(stages, model, ids, runs, runs is ROUNDS[0])
        for run, logits in zip([run for run in runs if run.count], found, strict=True):
            # Phi-3's frequencies change at 12 tokens, and its cache keeps what the earlier ones gave.
            if model.config.model_type != "phi3" or run.past + run.count <= 12:
                alone = model(torch.from_numpy(texts[None, run.text, : run.past + run.count])).logits[0, -1]
                assert logits == pytest.approx(alone.detach().numpy(), abs=1e-4)


@on_models("mixtral")
def test_texts_that_are_decoded_together_share_each_matmul(settings):
    backbone = stage_of(settings, "backbone")
    with Shapes() as shapes:
        backbone.extend({HIDDEN: hidden_states(1, 7 + 11)[HIDDEN]}, [Run(1, 0, 7), Run(2, 0, 11)], True)
    assert not any({7, 11} & set(shape) for shape in shapes.seen)


@pytest.mark.slow
@on_models(in_ci=ONE_OF_EACH)
def test_the_gradients_give_the_text_away_where_the_activations_do_not(family, kernels, tmp_path):
    run = train(job_on(family, tmp_path) | KERNELS[kernels] | {"privacy.activations": DEAFENING}, tmp_path / "run")
    findings = audit(run.path, "last", EFFORT)
    assert findings["attacks"][GRADIENTS] > 0.8 > 0.3 > findings["attacks"]["trained inverter"]
    assert findings["note"] == LOWER_BOUND and not findings.get("unattacked_text")


@pytest.mark.slow
@on_models(in_ci=ONE_OF_EACH)
def test_the_gate_passes_a_job_only_once_both_cuts_are_defended(family, kernels, tmp_path):
    job, tap = job_on(family, tmp_path) | KERNELS[kernels] | {"privacy.max_recovered": 0.4}, Tap()
    for defences in ({"privacy.gradients": DEAFENING}, {"privacy.activations": DEAFENING}):
        with pytest.raises(InputError, match=r"the audit recovers [\d.]+% of the tokens.* the job is refused"):
            train(job | defences, tmp_path / "run", network=tap)
    assert tap.traffic == []
    run = train(job | {"privacy.activations": DEAFENING, "privacy.gradients": DEAFENING}, tmp_path / "run")
    assert [(test.step, test.passed) for test in gate_record.read(run.path / "head").tests] == [(0, True), (1, True)]


@pytest.mark.slow
@on_models(in_ci=ONE_OF_EACH)
def test_two_ranks_train_as_the_whole_model_does(settings, shell, ports, tmp_path):
    settings |= LORA | at_every_party("frozen_precision", "bf16")
    settings |= {"train.batch_size": 7, "train.micro_batches": 2, "parties.backbone.recompute": True}
    run = Spread(shell, ports, tmp_path).train(settings, tmp_path / "run", is_direct=False)
    assert_trains_as(rounded(plain_lora(settings)), settings, run)


@on_models("mixtral", "mamba")
def test_the_plan_has_the_models_parameters_and_the_runs_bytes(settings, tmp_path):
    settings |= {"train.steps": 1, "train.micro_batches": 2, "wire.activations": "q8", "data.eval": None}
    planned, run = estimate.estimate(estimate.resolved(build(settings))), train(settings, tmp_path)
    assert sum(party.parameters for party in planned.parties.values()) == (
        load_model(settings["model.pretrained"]).num_parameters()
    )
    (sent,) = run.column("bytes")
    assert planned.bytes == {tuple(link.split(">")): size for link, size in sent.items() if "backbone" in link}
    for role in PARTIES:
        stored = [array for kind in ("weights", "optimizer") for array in run.tensors(kind, roles=[role]).values()]
        assert planned.parties[role].checkpoint == sum(array.nbytes for array in stored)
