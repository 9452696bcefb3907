"""Chooses the audit that fits a job, for a checkpoint or for a job that has not started."""

import importlib.util
import logging
from pathlib import Path
from typing import Any

from splitfl.audit.subject import Effort, Subject
from splitfl.checkpoint.store import Store
from splitfl.config.load import override
from splitfl.config.names import PROVIDER
from splitfl.config.schema import Config
from splitfl.core.errors import InputError
from splitfl.core.tensors import Lazy
from splitfl.privacy.secret import Secret
from splitfl.reporting.findings import FILE, GIVEN_THE_LAYERS, KIND, LOWER_BOUND, write
from splitfl.runs.stored import StoredRun, reading
from splitfl.storage import outputs
from splitfl.tasks.language import LanguageTask
from splitfl.tasks.registry import load_task, task_type
from splitfl.topology.graph import topology_of

log = logging.getLogger(__name__)


def require() -> None:
    if not all(map(importlib.util.find_spec, ("torch", "transformers", "dp_accounting", "faker"))):
        raise InputError("the audit is not installed; run: pip install 'splitfl[audit]'")


def audit(
    run: Path, which: str, effort: Effort, public_model: str | None = None, owner: str | None = None
) -> dict[str, Any]:
    """Writes the findings to the run's folder, or to the owner's head's, and returns them."""
    stored = StoredRun(run, which, optional_sites=[PROVIDER], owner=owner)
    if (owners := stored.topology.row_owners)[1:]:
        raise InputError(f"an audit is of one owner's data; add --owner {' or '.join(owners):.400}")
    path = (stored.head_folder if owners else run) / FILE
    outputs.guard(path, KIND)
    job, (route,) = stored.job(), stored.topology.routes
    if task_type(job) is LanguageTask:
        public, weights = public_model or job.model.pretrained, stored.weights(averaged=False)
        for name in () if job.provider else stored.remote:
            log.warning("The %s's folder is not in %s, so its first weights stand in for it.", name, run)
    else:
        public, weights = None, stored.weights(averaged=False, parties=(route.names[0], route.last))
    config = override(reading(job, stored.head_folder), {"model.pretrained": public, "train.steps": 1})
    config = override(config, {"privacy.warmup_steps": 0})
    findings = _attack(
        Subject(config, run, weights, Store(stored.head_folder).data_terms(), stored.commit.step), effort
    )
    write(path, findings)
    return findings


def audit_in_advance(config: Config, run: Path) -> dict[str, Any]:
    """Of one owner's job, with the weights that it will start from, and all the epochs that it will send."""
    (route,), weights = topology_of(config).routes, Lazy.of({})
    history = Store(run / route.last).data_terms()
    for name in (route.names[0], route.last):
        weights |= (task := load_task(config, name, run, history)).first_weights(Secret())
    return _attack(Subject(override(task.config, {"privacy.warmup_steps": 0}), run, weights, history, None), Effort())


def _attack(subject: Subject, effort: Effort) -> dict[str, Any]:
    from splitfl.audit import budget, examples, language  # They need the extra.

    is_built_in = task_type(subject.config) is LanguageTask
    try:
        found = (language if is_built_in else examples).attack(subject, effort)
    except examples.NoAttack as what:
        return {"step": subject.step or 0, "recovered": None, "note": f"splitfl has no attack on {what}."}
    note = LOWER_BOUND if is_built_in else GIVEN_THE_LAYERS
    return {"step": subject.step or 0, **found, "delta": budget.DELTA, "note": note}
