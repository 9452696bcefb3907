"""The audit and the gate treat a model that transformers builds as they treat a built-in one."""

from pydoc_data.topics import topics

import pytest

from splitfl.core.errors import InputError
from splitfl.engines.torch.splitter import analysis, check
from splitfl.privacy.audit.run import audit
from splitfl.privacy.audit.subject import Effort
from splitfl.reporting import gate_record
from splitfl.reporting.findings import LOWER_BOUND
from tests.support.hub import make_model, on
from tests.support.jobs import train
from tests.support.taps import Tap

pytestmark = pytest.mark.slow

GRADIENTS = "labels from the head's gradient"
DEAFENING = {"clip": 1, "noise": 1000}
EFFORT = Effort(tokens=512, canaries=0)


def job_on(family, folder, **changes):
    (folder / "own.txt").write_text(" ".join(topics["assignment"].split()))
    job = {"model.pretrained": str(make_model(folder / "model", family, vocab_size=272, **changes))}
    job |= {"model.embedding_blocks": 0, "model.head_blocks": 1}
    job |= {"data.train": str(folder / "own.txt"), "data.tokenizer": "bytes", "data.eval_fraction": None}
    return (
        job | on("torch") | {"data.seq_length": 32, "train.batch_size": 24, "train.micro_batches": 1, "train.steps": 1}
    )


def test_a_gemmas_gradients_give_its_text_away_where_its_activations_do_not(tmp_path):
    run = train(job_on("gemma2", tmp_path) | {"privacy.activations": DEAFENING}, tmp_path / "run")
    findings = audit(run.path, "last", EFFORT)
    assert findings["attacks"][GRADIENTS] > 0.8 > 0.3 > findings["attacks"]["trained inverter"]
    assert findings["note"] == LOWER_BOUND and not findings.get("unattacked_text")


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_each_attack_is_as_strong_through_either_kind_of_kernel(family, tmp_path):
    job = job_on(family, tmp_path) | {"wire.activations": "min_max:2"}
    fused = audit(train(job, tmp_path / "fused").path, "last", EFFORT)
    general = audit(train(job | {"model.family": "transformers"}, tmp_path / "general").path, "last", EFFORT)
    assert general["attacks"] == pytest.approx(fused["attacks"], abs=0.02)


@pytest.mark.parametrize(
    ("family", "options"), [("mixtral", {"output_router_logits": True}), ("mamba", {}), ("phi", {})]
)
def test_both_cuts_are_read_whatever_the_architecture(family, options, tmp_path):
    run = train(job_on(family, tmp_path, **options) | {"model.embedding_blocks": 1}, tmp_path / "run")
    attacks = audit(run.path, "last", EFFORT)["attacks"]
    assert attacks[GRADIENTS] > 0.5 and attacks["trained inverter"] > 0.5


def test_a_head_whose_loss_cannot_be_chunked_is_attacked_as_strongly(tmp_path, monkeypatch, request):
    def refuse(_):
        raise check.Differs

    run = train(job_on("gemma2", tmp_path), tmp_path / "run")
    chunked = audit(run.path, "last", EFFORT)
    monkeypatch.setattr(check.Trial, "_check_chunks", refuse)
    analysis._analysis.cache_clear()
    request.addfinalizer(analysis._analysis.cache_clear)
    assert audit(run.path, "last", EFFORT)["attacks"] == pytest.approx(chunked["attacks"], abs=0.02)


def test_a_public_model_of_another_shape_is_refused(tmp_path):
    run = train(job_on("gemma2", tmp_path), tmp_path / "run")
    other = make_model(tmp_path / "other", "gemma2", vocab_size=272, intermediate_size=40)
    with pytest.raises(InputError, match="the public model is not of this run's shape"):
        audit(run.path, "last", EFFORT, str(other))


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_the_gate_passes_a_job_only_once_both_cuts_are_defended(family, tmp_path):
    job, tap = job_on(family, tmp_path) | {"privacy.max_recovered": 0.4}, Tap()
    for defences in ({"privacy.gradients": DEAFENING}, {"privacy.activations": DEAFENING}):
        with pytest.raises(InputError, match=r"the audit recovers [\d.]+% of the tokens.* the job is refused"):
            train(job | defences, tmp_path / "run", network=tap)
    assert tap.traffic == []
    run = train(job | {"privacy.activations": DEAFENING, "privacy.gradients": DEAFENING}, tmp_path / "run")
    assert [(test.step, test.passed) for test in gate_record.read(run.path / "head").tests] == [(0, True), (1, True)]
