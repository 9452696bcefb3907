"""Chooses the audit that fits a job, for `splitfl audit` and for the gate."""

import importlib.util
import logging
from pathlib import Path
from typing import Any

from splitfl.core import outputs
from splitfl.core.errors import InputError, RunError
from splitfl.core.tensors import Lazy
from splitfl.job import sums
from splitfl.job.load import build, override
from splitfl.job.names import PROVIDER
from splitfl.job.resolved import Mode, resolve
from splitfl.job.schema import CAUSAL_LM, Config
from splitfl.job.topology import topology_of
from splitfl.privacy.audit.subject import Effort, NoAttack, Subject
from splitfl.privacy.secret import Secret
from splitfl.reporting.findings import FILE, GIVEN_THE_LAYERS, KIND, LOWER_BOUND, NO_PROVIDER, write
from splitfl.reporting.gate_record import defences_of
from splitfl.runs.checkpoints import migrations
from splitfl.runs.checkpoints.record import Damaged
from splitfl.runs.checkpoints.store import Store
from splitfl.runs.stored import StoredRun, reading
from splitfl.tasks.registry import load_task, task_of

log = logging.getLogger(__name__)


def require() -> None:
    if not all(map(importlib.util.find_spec, ("torch", "transformers", "dp_accounting", "faker"))):
        raise InputError("the audit is not installed; run: pip install 'splitfl[audit]'")


def audit(
    run: Path, which: str, effort: Effort, public_model: str | None = None, owner: str | None = None
) -> dict[str, Any]:
    """Writes the findings to the run's folder, or to the owner's head's, and returns them."""
    stored = StoredRun(run, which, optional_sites=[PROVIDER], owner=owner)
    owners = stored.topology.row_owners
    if len(owners) > 1:
        raise InputError(f"an audit is of one owner's data; add --owner {' or '.join(owners):.400}")
    path = (stored.head_folder if owners else run) / FILE
    outputs.guard(path, KIND)
    job, step = stored.job(), stored.commit.step
    whole = build(migrations.saved_settings(stored.head_folder))
    if not (stored.topology.has_provider or sums.has_sums(whole)):
        raise InputError("this run has no provider and no sums among owners, so it sends nothing to attack")
    findings: dict[str, Any] = {"step": step, "recovered": None, "provider": False, "note": NO_PROVIDER}
    if stored.topology.has_provider:
        findings = _of_the_cuts(stored, effort, public_model)
    if sums.has_sums(whole):
        findings["sums"] = _of_the_sums(stored, effort, sums.owners_in_a_sum(whole))
    findings["defences"] = defences_of(job)
    write(path, findings)
    return findings


def _of_the_cuts(stored: StoredRun, effort: Effort, public_model: str | None) -> dict[str, Any]:
    job, run, (route,) = stored.job(), stored.run, stored.topology.routes
    if _is_language_model(job):
        public, weights = public_model or job.model.pretrained, stored.weights(averaged=False)
        if not job.provider:
            for name in stored.remote:
                log.warning("The %s's folder is not in %s, so its first weights stand in for it.", name, run)
    else:
        public, weights = None, stored.weights(averaged=False, parties=(route.names[0], route.last))
    config = override(reading(job, stored.head_folder), {"model.pretrained": public, "privacy.warmup_steps": 0})
    step, data_state = stored.commit.step, Store(stored.head_folder).data_state()
    return _attack(Subject(config, run, weights, data_state, step, step), effort)


def _of_the_sums(stored: StoredRun, effort: Effort, owners: int) -> dict[str, Any]:
    """A backbone whose folder is not here has its first weights."""
    from splitfl.privacy.audit.sums.attack import attack  # It needs the extra.

    job, step = stored.job(), stored.commit.step
    weights = stored.weights(averaged=False, parties=list(stored.folders))
    public = job.model.pretrained if stored.remote else None
    config = override(reading(job, stored.head_folder), {"model.pretrained": public, "privacy.warmup_steps": 0})
    try:
        if not config.train.is_supervised:
            raise NoAttack("the sums of an objective's gradients")
        return attack(
            Subject(config, stored.run, weights, Store(stored.head_folder).data_state(), step, step), effort, owners
        )
    except NoAttack as what:
        return {"recovered": None, "dp": bool(job.privacy.dp), "note": f"splitfl has no attack on {what}."}


def audit_for_gate(config: Config, run: Path, step: int, planned: int, sendings: int) -> dict[str, Any]:
    """Of one owner's job, with its weights after `step`, and all that it will have sent after `planned` steps."""
    (route,), weights = topology_of(config).routes, Lazy.of({})
    data_state = Store(run / route.last).data_state()
    for name in (route.names[0], route.last):
        task = load_task(resolve(config, name, Mode.TRAIN), run, data_state)
        weights |= _stored_weights(Store(run / name), step) if step else task.first_weights(Secret())
    if step and _is_language_model(task.config):
        run_id = Store(run / route.last).progress(step).run_id
        for backbone in (Store(run / name) for name in route.names[1:-1]):
            if any((part.run_id, part.step) == (run_id, step) for part in backbone.held()):
                weights |= _stored_weights(backbone, step)
    job = override(task.config, {"privacy.warmup_steps": 0})
    found = _attack(Subject(job, run, weights, data_state, step, planned, sendings), Effort())
    return found | {"defences": defences_of(config)}


def _is_language_model(config: Config) -> bool:
    return task_of(config).name == CAUSAL_LM


def _stored_weights(store: Store, step: int) -> Lazy:
    try:
        return store.weights(step) | store.frozen(step)
    except Damaged as damage:
        raise RunError(f"{damage}; the same command goes on from an earlier checkpoint") from None


def _attack(subject: Subject, effort: Effort) -> dict[str, Any]:
    from splitfl.privacy.audit import budget, examples, language  # They need the extra.

    attack, note = examples.attack, GIVEN_THE_LAYERS
    if _is_language_model(subject.config):
        attack, note = language.attack, LOWER_BOUND
    try:
        found = attack(subject.supervised(), effort)
    except NoAttack as what:
        return {"step": subject.step, "recovered": None, "note": f"splitfl has no attack on {what}."}
    return {"step": subject.step, **found, "delta": budget.DELTA, "note": note}
