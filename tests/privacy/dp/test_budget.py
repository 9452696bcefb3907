"""What a run spends, across crashes, replays and extensions, and who enforces it."""

import json
import shutil

import pytest

from splitfl.core.errors import InputError, SplitflError
from splitfl.launch.training import Options
from splitfl.privacy.dp.accounting import Plan
from splitfl.privacy.dp.ledger import Ledger
from splitfl.runtime.scheduler.budget import BudgetRequests
from tests.privacy.dp.support import OWNERS, fixed_noise, ledger, table_job, with_secrets
from tests.support.faults import Fault
from tests.support.jobs import assert_identical, train
from tests.support.owners import only

PLAN = Plan(epsilon=1.0, delta=1e-5, rate=0.1, steps=3, noise=1.0)


@pytest.fixture(autouse=True)
def quick_accountant(monkeypatch):
    fixed_noise(monkeypatch, 1)


def test_a_ledger_charges_a_batch_once_and_no_more_than_its_plan(tmp_path):
    first = Ledger(tmp_path)
    assert [first.spend(PLAN, batch, 0) for batch in "abab"] == [True] * 4 and first.spent == 2
    with (tmp_path / "dp-ledger.jsonl").open("a") as file:
        file.write('{"spent": 3, "ba')
    second = Ledger(tmp_path)
    assert [second.spend(PLAN, batch, 0) for batch in "cda"] == [True, False, True]
    assert (Ledger(tmp_path).spent, Ledger(tmp_path).plan) == (3, PLAN)


def test_a_damaged_ledger_is_refused(tmp_path):
    (tmp_path / "dp-ledger.jsonl").write_text("nonsense\n")
    with pytest.raises(InputError, match=r"dp-ledger\.jsonl is damaged"):
        Ledger(tmp_path)


@pytest.mark.parametrize(
    ("victim", "moment"),
    [
        ("head", ("head", "scheduler", "vote", 4, 1)),
        pytest.param("backbone", ("backbone", "embedding", "record_norms", 3, 1), marks=pytest.mark.slow),
        pytest.param("embedding", ("head", "embedding", "draw", 3, 1), marks=pytest.mark.slow),
        pytest.param("scheduler", ("scheduler", "disk", "manifest", 4, 1), marks=pytest.mark.slow),
    ],
)
def test_a_killed_run_ends_with_the_same_weights_and_spends_nothing_twice(victim, moment, tmp_path, monkeypatch):
    job = table_job(tmp_path) | {"train.checkpoint_every": 2}
    calm = train(job, with_secrets(tmp_path / "calm", "embedding", "head"))
    fault = Fault(monkeypatch, victim, moment)
    killed = fault.train(job, with_secrets(tmp_path / "killed", "embedding", "head"))
    assert fault.fired and ledger(killed) == ledger(calm) and len(ledger(calm)) == 4
    assert_identical(killed.weights(), calm.weights())


@pytest.mark.slow
def test_owners_replay_a_sum_exactly(tmp_path, monkeypatch):
    job = table_job(tmp_path, owners=OWNERS) | {"train.checkpoint_every": 2, "model.backbones": 0}
    heads = [f"{owner}-head" for owner in OWNERS]
    calm = train(job, with_secrets(tmp_path / "calm", *heads))
    fault = Fault(monkeypatch, "north-head", ("north-head", "scheduler", "vote", 4, 1))
    killed = fault.train(job, with_secrets(tmp_path / "killed", *heads))
    assert fault.fired and ledger(killed, "east-head") == ledger(calm, "east-head")
    assert_identical(killed.weights(), calm.weights())


def test_an_extended_run_stops_when_its_budget_is_spent(tmp_path, capsys, caplog):
    job = table_job(tmp_path) | {"data.eval_fraction": 0.2}
    first = train(job, tmp_path / "run").weights()
    run = train(job | {"train.steps": 9}, tmp_path / "run", options=Options(show=True))
    assert "The budget of privacy.dp is spent, so the run ends at step 4 of 9" in caplog.text
    assert run.column("epsilon") == [0.01, 0.02, 0.03, 0.04] and run.column("step", "eval") == [0, 4]
    assert_identical(run.weights(), first)


def fall_back(run, step):
    for later in run.committed[run.committed.index(step) + 1 :]:
        for party in run.parties:
            shutil.rmtree(run.checkpoint(party, later))


@pytest.mark.slow
def test_a_replay_from_other_weights_is_a_new_batch_and_is_charged(tmp_path, monkeypatch):
    """With the same noise, the difference of the two gradients would have none."""
    job = table_job(tmp_path) | {"train.steps": 6, "train.eval_every": 5, "data.eval_fraction": 0.2}
    fault = Fault(monkeypatch, "nobody", None)
    fault.after_record = lambda manager, record: record.step == 3 and manager.control.stop.set()
    fall_back(fault.train(job, tmp_path / "run"), 1)
    run = train(job | {"optimizer.warmup_steps": 5}, tmp_path / "run")
    # Step 2 starts from the same weights. Its update has another learning rate, so step 3 is drawn anew.
    assert run.committed[-1] == 5 and len(ledger(run)) == 6 and run.column("step", "eval") == [0, 5]


@pytest.mark.slow
def test_a_replay_with_other_owners_is_charged(tmp_path, monkeypatch):
    job = table_job(tmp_path, owners=OWNERS) | {"train.steps": 6, "model.backbones": 0}
    fault = Fault(monkeypatch, "nobody", None)
    fault.after_record = lambda manager, record: record.step == 3 and manager.control.stop.set()
    fall_back(fault.train(job, tmp_path / "run"), 1)
    run = train(only(job, "east", "north"), tmp_path / "run")
    assert run.committed[-1] == 4 and len({entry["batch"] for entry in ledger(run, "east-head")}) == 6


@pytest.mark.slow
def test_a_checkpoint_stands_in_for_a_lost_ledger(tmp_path):
    job = table_job(tmp_path)
    (train(job, tmp_path / "run").path / "head" / "dp-ledger.jsonl").unlink()
    assert train(job | {"train.steps": 9}, tmp_path / "run").committed[-1] == 4


@pytest.mark.slow
def test_an_owner_refuses_a_step_beyond_its_budget_whatever_the_scheduler_does(tmp_path, monkeypatch):
    job, ask = table_job(tmp_path), BudgetRequests.allows_step
    run = train(job, tmp_path / "run")
    monkeypatch.setattr(BudgetRequests, "allows_step", lambda *arguments: ask(*arguments) or True)
    with pytest.raises(SplitflError, match=r"budget of privacy\.dp has not covered"):
        train(job | {"train.steps": 9}, tmp_path / "run")
    assert run.committed[-1] == 4


@pytest.mark.slow
@pytest.mark.parametrize("is_stored_without_the_key", [False, True])
def test_dp_cannot_be_switched_on_in_a_run_that_has_begun(is_stored_without_the_key, tmp_path):
    job = table_job(tmp_path)
    path = train(job | {"privacy.dp": None}, tmp_path / "run").path / "manifest.json"
    if is_stored_without_the_key:
        manifest = json.loads(path.read_text())
        del manifest["job"]["privacy.dp"]
        path.write_text(json.dumps(manifest))
    with pytest.raises(SplitflError, match=r"started with privacy\.dp = null"):
        train(job | {"train.steps": 9}, tmp_path / "run")


@pytest.mark.slow
def test_an_owner_refuses_to_go_on_without_dp_even_if_the_scheduler_would(tmp_path):
    job = table_job(tmp_path)
    path = train(job, tmp_path / "run").path / "manifest.json"
    with pytest.raises(SplitflError, match=r"started with privacy\.dp = \{"):
        train(job | {"privacy.dp": None}, tmp_path / "run")
    manifest = json.loads(path.read_text())
    path.write_text(json.dumps(manifest | {"job": manifest["job"] | {"privacy.dp": "null"}}))
    with pytest.raises(SplitflError, match=r"started with privacy\.dp; restore that"):
        train(job | {"privacy.dp": None}, tmp_path / "run")
