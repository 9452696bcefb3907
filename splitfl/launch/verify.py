"""Trains a job for a few steps as its parties, and as one stage that holds the whole model, and compares them."""

import logging
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from splitfl.core.errors import InputError, exits_as_errors
from splitfl.core.tensors import Lazy
from splitfl.job.load import override
from splitfl.job.schema import Config, Privacy
from splitfl.job.topology import topology_of
from splitfl.launch.training import simulate
from splitfl.reporting import metrics
from splitfl.reporting.records import StepRecord
from splitfl.runs.stored import StoredRun
from splitfl.runtime.unsplit import Unsplit, in_fp32, load_tasks
from splitfl.tasks.task import Task

# Rounding alone sets a model in a 16-bit type this far from the same in FP32.
TOLERANCES = {"fp32": 1e-4, "fp16": 1e-2, "bf16": 5e-2}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Comparison:
    # For each step: split, and unsplit. The norms of a step that was skipped are None.
    losses: list[tuple[float, float]]
    norms: list[tuple[float, float] | None]
    # The largest distance between a party's trained weights, as a share of how far they moved. 1 if it never updated.
    weights: float

    def differences(self) -> dict[str, float]:
        norms = [abs(ours - theirs) / max(theirs, 1e-30) for ours, theirs in filter(None, self.norms)]
        return {
            "loss": float(np.max([abs(ours - theirs) for ours, theirs in self.losses])),
            # With every step skipped, nothing was shown.
            "gradient norm": float(np.max(norms or [math.inf])),
            "weights": self.weights,
        }

    def beyond(self, tolerance: float) -> list[str]:
        return [name for name, value in self.differences().items() if not value <= limits(tolerance)[name]]


def limits(tolerance: float) -> dict[str, float]:
    """Adam makes a full step of a gradient that is only rounding noise, so the weights get much more room."""
    return {"loss": tolerance, "gradient norm": tolerance, "weights": min(5 * math.sqrt(tolerance), 0.5)}


def default_tolerance(config: Config) -> float:
    return max(TOLERANCES[config.party(name).precision] for name in topology_of(config).parties)


@exits_as_errors("the model")
def compare(config: Config, steps: int, scratch: Path) -> Comparison:
    """On this machine, without dropout and defences, which are random, or a warm-up, in which little would move."""
    if config.model.is_scorecard:
        raise InputError("verify compares the steps of a network, and a scorecard has none")
    plain = {
        "mirror": None,
        "provider": None,
        "train.early_stopping": 0,
        "train.validation_fraction": 0,
        **{f"parties.{name}.seed": config.party_seed(name) for name in topology_of(config).partners},
        "optimizer.ema_decay": 0,
        "model.dropout": 0,
        "lora.dropout": 0,
        "optimizer.warmup_steps": 0,
        "train.steps": steps,
        "train.checkpoint_every": 0,
        "federation.ends": "shared",
        "federation.min_owners": None,
        **{f"owners.{owner}.eval": None for owner in config.owners or ()},
    }
    config = override(
        config.model_copy(update={"privacy": Privacy(labels=config.privacy.labels, mask=config.privacy.mask)}),
        plain | ({"data.eval": None} if config.data.train or config.owners else {}),
    )
    if "optimizer.decay_steps" in config.origins.pending:  # The unsplit model has no scheduler to choose it.
        config = override(config, {"optimizer.decay_steps": steps})
    host = topology_of(config).routes[0].names[-2 if config.model.backbones else -1]
    tasks = load_tasks(in_fp32(config, host), scratch)
    if _differ_in_frozen_precision(tasks, host):
        log.warning("the parties' frozen_precision differs, and the unsplit model has only one; verifying without it")
        config = override(config, {f"parties.{name}.frozen_precision": None for name in tasks})
        tasks = load_tasks(in_fp32(config, host), scratch)
    model = Unsplit(tasks, host)
    simulate(config, scratch)
    split = [record for record in metrics.read(scratch) if isinstance(record, StepRecord)]
    losses, norms = [], []
    for record in split:
        loss, norm = model.train(record.step, skip=record.skipped)  # What overflowed there is skipped here too.
        losses.append((math.inf if record.loss is None else record.loss, loss))
        norms.append(None if record.grad_norm is None else (record.grad_norm, norm))
    ours, (theirs, _) = StoredRun(scratch).weights(frozen=False), model.stage.state()
    return Comparison(losses, norms, max(_weight_difference(task, ours, theirs) for task in tasks.values()))


def _differ_in_frozen_precision(tasks: dict[str, Task], host: str) -> bool:
    """Whether a party holds its blocks' frozen matrices in another type than the `host`."""
    specs = [task.spec for task in tasks.values()]
    holders = [spec for spec in specs if any(one.can_be_quantised for one in spec.parameters.values())]
    return len({spec.local.frozen_precision or "fp32" for spec in (tasks[host].spec, *holders)}) > 1


def _weight_difference(task: Task, ours: Lazy, theirs: Lazy) -> float:
    first, apart, moved = task.first_weights(), 0.0, 0.0
    for name in (name for name, parameter in task.spec.parameters.items() if parameter.trained):
        apart += np.square(ours[name] - theirs[name]).sum(dtype=np.float64)
        moved += np.square(theirs[name] - first[name].astype(np.float32)).sum(dtype=np.float64)
    if not moved:
        return math.inf if apart else 0.0
    return math.sqrt(apart / moved)
