"""The audit and the gate treat a model that transformers builds as they treat a built-in one."""

import pytest

from splitfl.core.errors import InputError
from splitfl.engines.torch.splitter import analysis, check
from splitfl.privacy.audit.run import audit
from tests.support.audits import EFFORT, GRADIENTS, job_on
from tests.support.hub import make_model
from tests.support.jobs import train

pytestmark = pytest.mark.slow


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
