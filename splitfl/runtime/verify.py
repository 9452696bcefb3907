"""Trains a job for a few steps as three parties, and as one stage that holds the whole model, and compares them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from splitfl.config.load import override
from splitfl.config.schema import Config
from splitfl.data.batches import micro_batches
from splitfl.engines.stage import MicroBatch, Stage, Update, build_stage
from splitfl.models.slices import block_count
from splitfl.models.spec import Part
from splitfl.reporting import metrics
from splitfl.reporting.records import StepRecord
from splitfl.roles import BACKBONE, EMBEDDING, PARTIES
from splitfl.runtime.decisions import decide
from splitfl.runtime.lookup import Lookup
from splitfl.runtime.outfit import Outfit
from splitfl.runtime.process import simulate
from splitfl.runtime.stored import StoredRun
from splitfl.tensors import LOSSES, Lazy
from splitfl.wire import splitfl_pb2 as pb

# Rounding alone sets a model in a 16-bit type this far from the same in FP32.
TOLERANCES = {"fp32": 1e-4, "fp16": 1e-2, "bf16": 5e-2}


@dataclass(frozen=True)
class Comparison:
    # For each step: split, and unsplit. The norms of a step that was skipped are None.
    losses: list[tuple[float, float]]
    norms: list[tuple[float, float] | None]
    # The distance between the trained weights, as a share of their length.
    weights: float

    def differences(self) -> dict[str, float]:
        norms = [abs(ours - theirs) / max(theirs, 1e-30) for ours, theirs in filter(None, self.norms)]
        return {
            "loss": float(np.max([abs(ours - theirs) for ours, theirs in self.losses])),
            # With every step skipped, nothing was shown.
            "gradient norm": float(np.max(norms or [math.inf])),
            "weights": self.weights,
        }


def default_tolerance(config: Config) -> float:
    return max(TOLERANCES[config.party(role).precision] for role in PARTIES)


def compare(config: Config, steps: int, scratch: Path) -> Comparison:
    """Without dropout, which each engine draws in its own way, and without a warm-up, in which little would move."""
    plain = {"model.dropout": 0, "optimizer.warmup_steps": 0, "train.steps": steps, "train.checkpoint_every": 0}
    config = override(config, plain | ({"data.eval": None} if config.data.train else {}))
    simulate(config, scratch)
    split = [record for record in metrics.read(scratch) if isinstance(record, StepRecord)]
    outfits = {role: Outfit(config, role, scratch) for role in PARTIES}
    stage = _whole(list(outfits.values()), config)
    losses, norms = [], []
    for record, (loss, norm) in zip(split, _train(stage, outfits[EMBEDDING], split), strict=True):
        losses.append((math.inf if record.loss is None else record.loss, loss))
        norms.append(None if record.grad_norm is None else (record.grad_norm, norm))
    ours, (theirs, _) = StoredRun(scratch).weights(frozen=False), stage.state()
    apart = sum(np.square(ours[name] - theirs[name]).sum(dtype=np.float64) for name in theirs)
    length = sum(np.square(theirs[name]).sum(dtype=np.float64) for name in theirs)
    return Comparison(losses, norms, math.sqrt(apart / length))


def _whole(outfits: list[Outfit], config: Config) -> Stage:
    """In FP32, on the backbone's engine and device."""
    first = outfits[0].plan
    plan = replace(
        first,
        role=BACKBONE,
        part=Part(True, range(block_count(first.model)), True),
        parameters={name: parameter for outfit in outfits for name, parameter in outfit.plan.parameters.items()},
        site=config.party(BACKBONE).model_copy(update={"precision": "fp32"}),
    )
    stage, (embedding, backbone, head) = build_stage(plan), (outfit.first_weights() for outfit in outfits)
    stage.load(embedding | backbone | head, Lazy.of({}))
    return stage


def _train(stage: Stage, owner: Outfit, split: list[StepRecord]) -> Iterator[tuple[float, float]]:
    """Each step's loss and gradient norm. A step that overflowed in the split run is skipped here too."""
    assert owner.feed
    config, updates = owner.config, 0
    for record in split:
        batch = owner.feed.training_batch(record.step)
        lookup = Lookup(batch, stage.read_rows(batch.ids), owner.plan.model.pad_id)
        share, loss = 1 / max(1, int(batch.counted.sum())), 0.0
        for part in micro_batches(config.train.batch_size, config.train.micro_batches):
            rows = range(part.start, part.stop)
            inputs = lookup.inputs(rows) | batch.targets(rows, share)
            losses = stage.forward(MicroBatch(record.step, 0, rows, True), inputs)[LOSSES]
            loss += share * losses.sum(dtype=np.float64, where=batch.counted[rows])
            lookup.add(rows, stage.backward(0, {}))
            stage.settle()
        if owner.plan.input_gradients:
            stage.add_row_gradients(batch.ids, lookup.row_gradients())
        decision, norm = decide([pb.Vote(squared_norms=stage.squared_norms(1.0))], config.optimizer, updates)
        if decision.apply and not record.skipped:
            updates += 1
            stage.apply(Update(updates, decision.lr, decision.clip_factors))
        stage.discard()
        yield loss, norm
