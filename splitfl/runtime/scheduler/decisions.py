"""The scheduler's decisions, as pure functions."""

import math
from collections.abc import Iterable, Mapping, Sequence

from splitfl.data.batches import batches_in
from splitfl.job import tabular
from splitfl.job.schema import DEFAULT_STEPS, Config, Optimizer
from splitfl.job.topology import Topology
from splitfl.transport.wire import splitfl_pb2 as pb


def learning_rate(settings: Optimizer, updates: int) -> float:
    """The learning rate after `updates` applied updates. A decay is measured from update 0, as upstream's is."""
    if updates < settings.warmup_steps:
        return settings.lr * updates / settings.warmup_steps
    if settings.schedule == "constant":
        return settings.lr
    if settings.schedule == "step":
        return max(settings.end_lr, settings.lr * settings.gamma ** (updates // settings.step_size))
    done = min(updates / settings.decay_steps, 1)
    left = (1 + math.cos(math.pi * done)) / 2 if settings.schedule == "cosine" else (1 - done) ** settings.power
    return settings.end_lr + (settings.lr - settings.end_lr) * left


def idle_warning(settings: Optimizer, updates: int, steps_left: int) -> str | None:
    """If a run that has applied `updates` would end at a learning rate of 0."""
    last = updates + steps_left - 1
    if steps_left <= 0 or learning_rate(settings, last):
        return None
    if not settings.lr:
        return "optimizer.lr is 0, so this run trains at a learning rate of 0 and learns nothing."
    if last < settings.warmup_steps:
        return "The only step has a learning rate of 0, where the warm-up starts. Set optimizer.warmup_steps=0."
    if settings.schedule == "step":
        return "The learning rate falls to 0 in this run. Raise optimizer.step_size or optimizer.end_lr."
    return (
        f"The last {last + 1 - max(updates, settings.decay_steps):,} steps train at a learning rate of 0 and learn"
        f" nothing, because optimizer.decay_steps is {settings.decay_steps}."
        f" Add --set optimizer.decay_steps={last + 1}; a run may be continued with it."
    )


def is_out_of_patience(losses: Sequence[float | None], patience: int) -> bool:
    """Whether the last `patience` evaluations were all no better than the best before them. Never, at 0."""
    ranked = [loss if isinstance(loss, float) else math.inf for loss in losses]
    return 0 < patience < len(ranked) and min(ranked[-patience:]) >= min(ranked[:-patience])


def decide(
    votes: Iterable[pb.Vote], groups: Sequence[str], settings: Optimizer, updates: int
) -> tuple[pb.Decision, float]:
    """All apply or all skip. Also returns the model's gradient norm before clipping."""
    squares = dict.fromkeys(groups, 0.0)
    for vote in votes:
        for group in groups:
            squares[group] += vote.squared_norms.get(group, 0.0)
    norm, lr = math.sqrt(sum(squares.values())), learning_rate(settings, updates)
    if not math.isfinite(norm):
        return pb.Decision(apply=False, lr=lr), norm

    def clip_factor(group: str) -> float:
        clipped = norm if settings.clip_scope == "model" else math.sqrt(squares[group])
        return 1 / max(1.0, clipped / settings.clip_norm) if settings.clip_norm else 1.0

    factors: dict[str, float] = {group: clip_factor(group) for group in groups}
    return pb.Decision(apply=True, update=updates + 1, lr=lr, clip_factors=factors), norm


def weigh(topology: Topology, votes: Mapping[str, pb.Vote]) -> tuple[list[pb.Vote], dict[str, float]]:
    """With owners: the votes' squared norms as those of the mean loss, and by party what rescales its gradient.

    Ends that are averaged follow their own owner's mean loss, and count towards the norm by that owner's share.
    """
    if not topology.row_owners:
        return list(votes.values()), {}
    weights = {
        topology.parties[route.last].owner: votes[route.last].loss_weight for route in topology.present_routes.values()
    }
    total, weighed, rescales = sum(weights.values()) or 1.0, [], {}
    copies = {name for group in topology.replica_groups for name in group[1:]} if topology.ends == "shared" else ()
    for name, vote in votes.items():
        own = weights.get(topology.parties[name].owner, total) if topology.ends == "averaged" else total
        rescales[name] = 1 / own if own else 0.0
        # Shared copies all hold the same sum, which counts once. An overflow still shows: 0 times infinity is NaN.
        factor = 0.0 if name in copies else rescales[name] / total
        weighed.append(pb.Vote(squared_norms={group: square * factor for group, square in vote.squared_norms.items()}))
    return weighed, rescales


def shares(rows: Mapping[str, int]) -> dict[str, float]:
    """Each owner's weight in an average, from its training rows."""
    return {owner: count / max(1, sum(rows.values())) for owner, count in rows.items()}


def unrecoverable_overflows(votes: Mapping[str, pb.Vote]) -> list[str]:
    """Of a skipped step: the parties whose overflow no lower loss scale will cure."""
    if any(vote.overflowed for vote in votes.values()):
        return [name for name, vote in votes.items() if vote.overflowed and vote.scale_is_fixed]
    return [name for name, vote in votes.items() if not math.isfinite(sum(vote.squared_norms.values()))] or list(votes)


def has_converged(validation_losses: Sequence[float | None]) -> bool:
    return is_out_of_patience(validation_losses, tabular.patience(len(validation_losses)))


def is_best(loss: float, earlier: Iterable[float]) -> bool:
    return loss < min(earlier, default=math.inf)


def total_steps(config: Config, rows: int, validates: bool = False) -> int:
    train = config.train
    default = tabular.default_steps(config, rows, validates) if config.model.is_tabular else DEFAULT_STEPS
    if train.epochs is not None:
        return math.ceil(round(train.epochs * batches_in(rows, train.batch_size), 6))
    return default if train.steps is None else train.steps


def is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
