"""The gate tests again wherever a run goes past what was tested. Most audits here are stand-ins that take no time."""

import math

import numpy as np
import pytest

from examples import customers
from splitfl.core.errors import InputError
from splitfl.job.load import build
from splitfl.launch import consent, gate
from splitfl.privacy.audit import run as auditing
from splitfl.reporting import gate_record
from tests.support.hub import on
from tests.support.jobs import Run, assert_identical, tiny_job, train
from tests.support.taps import Tap

NOISE = {"privacy.activations": {"clip": 1, "noise": 0.5}}
REMOTE = {"parties.backbone.address": "gpu.example:7401"}


class Auditor:
    """Recovers everything from the weights of `leaks_from` on, and a tenth before."""

    def __init__(self):
        self.leaks_from, self.steps, self.sendings = math.inf, [], []

    def __call__(self, config, run, step, planned, sendings):
        self.steps.append(step)
        self.sendings.append(sendings)
        return {
            "step": step,
            "recovered": 1.0 if step >= self.leaks_from else 0.1,
            "unit": "tokens",
            "epochs": sendings,
        }


@pytest.fixture
def auditor(monkeypatch):
    monkeypatch.setattr(auditing, "audit_for_gate", found := Auditor())
    monkeypatch.setattr(gate, "SECOND_TEST", 2)
    return found


@pytest.fixture
def job(tmp_path):
    return tiny_job(tmp_path) | on("torch") | {"privacy.max_recovered": 0.4, "train.steps": 3}


def sent_steps(tap):
    return {frame.step for frame in tap.frames("backbone", "embedding") if frame.HasField("activations")}


def test_a_run_is_tested_at_doubling_steps_and_at_its_last(job, auditor, tmp_path):
    for _ in range(2):
        train(job | {"train.steps": 5}, tmp_path / "run")
        assert auditor.steps == [0, 2, 4, 5]


def test_a_run_that_fails_stops_at_its_checkpoint_and_stays_stopped(job, auditor, tmp_path):
    auditor.leaks_from, tap, again = 1, Tap(), Tap()
    with pytest.raises(InputError, match=r"recovers 100\.0% .* stops at its checkpoint of step 2"):
        train(job, tmp_path / "run", network=tap)
    assert max(sent_steps(tap)) == 2
    with pytest.raises(InputError, match="stops at its checkpoint of step 2"):
        train(job, tmp_path / "run", network=again)
    assert not sent_steps(again) and auditor.steps == [0, 2]


def test_a_refusal_for_want_of_an_attack_on_gradients_is_tested_again(job, auditor, tmp_path, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(auditing, "audit_for_gate", lambda *given: auditor(*given) | {"unattacked_text": True})
        with pytest.raises(InputError, match="this model's gradients carry its text"):
            train(job, tmp_path / "run")
    assert len(train(job, tmp_path / "run").losses) == 3


@pytest.mark.slow
def test_a_real_audit_between_two_steps_leaves_the_result_as_it_was(job, tmp_path, monkeypatch):
    monkeypatch.setattr(gate, "SECOND_TEST", 2)
    job |= {"data.tokenizer": "bytes", "model.vocab_size": None, "data.eod_id": None, "model.dropout": 0.1}
    gated = train(job | {"privacy.max_recovered": 1}, tmp_path / "run")
    assert [test.step for test in gate_record.read(gated.path / "head").tests] == [0, 2, 3]
    assert_identical(gated.weights(), train(job | {"privacy.max_recovered": None}, tmp_path / "plain").weights())


def test_a_run_that_stops_early_is_tested_at_its_last_step(job, auditor, tmp_path):
    job |= {"train.steps": 12, "train.eval_every": 1, "train.early_stopping": 1, "optimizer.lr": 0}
    assert len(train(job, tmp_path / "run").losses) == 1
    assert auditor.steps == [0, 1]


def test_a_finished_run_gets_a_limit_by_the_same_command(job, auditor, tmp_path):
    train(job | {"privacy.max_recovered": None}, tmp_path / "run")
    assert not gate.has_passed(build(job), tmp_path / "run" / "head", 3)
    train(job, tmp_path / "run")
    assert [gate.has_passed(build(job), tmp_path / "run" / "head", step) for step in (2, 3)] == [False, True]


def test_a_run_whose_last_weights_fail_cannot_be_extended(job, auditor, tmp_path):
    auditor.leaks_from, tap = 1, Tap()
    for steps, network in (1, None), (3, tap):
        with pytest.raises(InputError, match="stops at its checkpoint of step 1"):
            train(job | {"train.steps": steps}, tmp_path / "run", network=network)
    assert not sent_steps(tap)


@pytest.mark.parametrize("before", [{"privacy.max_recovered": None}, {"wire.activations": "fp16"}])
def test_a_new_limit_or_another_codec_is_tested_before_the_next_step(job, auditor, tmp_path, before):
    train(job | before | {"train.steps": 1}, tmp_path / "run")
    auditor.leaks_from, tap = 1, Tap()
    with pytest.raises(InputError, match="stops at its checkpoint of step 1"):
        train(job, tmp_path / "run", network=tap)
    assert not sent_steps(tap)
    assert not gate.has_passed(build(job), tmp_path / "run" / "head", 1)


@pytest.mark.slow
def test_each_evaluation_counts_as_another_look_at_the_noisy_held_out_rows(job, auditor, tmp_path, monkeypatch):
    monkeypatch.setattr(gate, "SECOND_TEST", 16)
    run = train(job | NOISE | {"train.steps": 7, "train.eval_every": 1}, tmp_path / "run")
    assert len(run.lines("eval")) == 8
    assert list(zip(auditor.steps, auditor.sendings, strict=True)) == [(0, 2), (1, 4), (3, 8), (7, 8)]


def test_each_of_many_owners_is_tested_in_its_own_folder(job, auditor, tmp_path):
    job |= {f"owners.{owner}.train": job["data.train"] for owner in ("north", "south")}
    train(job | {"data.train": None, "data.eval": None}, tmp_path / "run")
    for owner in "north", "south":
        tests = gate_record.read(tmp_path / "run" / f"{owner}-head").tests
        assert [(test.step, test.until) for test in tests] == [(0, 2), (2, 3), (3, 3)]


def test_a_limit_stands_in_for_trust_only_at_a_checkpoint_that_has_passed(job, auditor, tmp_path):
    def begin(step, changes):
        config = build(job | REMOTE | changes)
        consent.CheckpointGate(config, ["embedding", "head"], "inference", tmp_path / "run").begin(step)

    auditor.leaks_from = 4
    with pytest.raises(InputError, match="step 4"):
        train(job | {"train.steps": 4}, tmp_path / "run")
    begin(2, {})
    begin(1, {})
    begin(4, {"privacy.trust": ["provider"]})
    for step, changes in (4, {}), (3, {}), (2, {"privacy.max_recovered": 0.05}), (2, {"wire.activations": "fp16"}):
        with pytest.raises(InputError, match=f"no audit in training has met privacy.max_recovered .* step {step}"):
            begin(step, changes)


@pytest.mark.slow
def test_an_extension_whose_epochs_would_average_the_noise_away_is_refused(tmp_path):
    customers.write(tmp_path / "bank.csv", customers.tables(256)[0], np.arange(256))
    job = on("torch") | {"model.family": "tabular", "data.train": str(tmp_path / "bank.csv"), "data.id": "customer"}
    job |= {"data.labels": "default", "train.batch_size": 256, "train.steps": 2, "data.eval_fraction": None}
    job |= {"privacy.activations": {"clip": 1, "noise": 1}, "privacy.max_recovered": 0.4}
    assert len(train(job, tmp_path / "run").losses) == 2
    with pytest.raises(InputError, match=r"recovers [5-9]\d\.\d% of the columns.* checkpoint of step 2"):
        train(job | {"train.steps": 2000}, tmp_path / "run", network=(tap := Tap()))
    assert not sent_steps(tap) and len(Run(tmp_path / "run").losses) == 2
    assert gate.has_passed(build(job), tmp_path / "run" / "head", 2)
