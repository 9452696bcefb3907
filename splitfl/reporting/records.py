"""The figures of a step, of an evaluation and of a whole run. A figure that is not finite is None."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, get_origin

from splitfl.core.stopwatch import KINDS
from splitfl.job.names import OWN_FIGURE, SCHEDULER, owner_of
from splitfl.job.topology import Topology
from splitfl.transport.wire import splitfl_pb2 as pb


class Figure(NamedTuple):
    title: str
    format: str
    # Whether it is followed through the training, and not only given at the end.
    is_followed: bool = True


class Spent(NamedTuple):
    """Of the budget of `privacy.dp`, by the owner that has spent the most."""

    epsilon: float
    delta: float


# By owner: its own figures.
ByOwner = dict[str, dict[str, int | float | None]]


# The means that an objective reports, for a step and for an evaluation.
_OF_OBJECTIVES = (
    "accuracy",
    "reward",
    "reward_std",
    "margin",
    "chosen_reward",
    "rejected_reward",
    "kl",
    "completion_length",
)


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _mean_loss(score: pb.Score) -> float | None:
    return _finite(score.loss_sum / max(1, score.tokens))


def _together(scores: Collection[pb.Score]) -> pb.Score:
    """An AUC, an F1 or a mAP over several owners would need all their predictions in one place."""
    if len(scores) == 1:
        return next(iter(scores))
    total = pb.Score(loss_sum=sum(one.loss_sum for one in scores), tokens=min(sum(one.tokens for one in scores), 2**63))
    for mean in ("brier", *_OF_OBJECTIVES):
        if total.tokens and all(mean in one.metrics for one in scores):
            # A step of GRPO counts tokens, and its figures are means over its examples.
            weights = [one.metrics["rows"] if "reward" in one.metrics else one.tokens for one in scores]
            total.metrics[mean] = sum(one.metrics[mean] * own for one, own in zip(scores, weights, strict=True)) / max(
                1, sum(weights)
            )
    if rows := sum(one.metrics.get("rows", 0) for one in scores):
        total.metrics["rows"] = rows
    if rows and all("exact_match" in one.metrics for one in scores):
        total.metrics["exact_match"] = sum(one.metrics["exact_match"] * one.metrics["rows"] for one in scores) / rows
    if total.tokens and all("rmse" in one.metrics for one in scores):
        total.metrics["rmse"] = math.sqrt(
            sum(one.metrics["rmse"] * one.metrics["rmse"] * one.tokens for one in scores) / total.tokens
        )
    return total


def _by_owner(
    topology: Topology, scores: Mapping[str, pb.Score], figures: Callable[[pb.Score], dict[str, Any]]
) -> ByOwner | None:
    return {owner: figures(scores[head]) for head, owner in topology.remote_heads.items() if head in scores} or None


def _only(owner: str, owners: ByOwner | None) -> ByOwner:
    return {owner: owners[owner]} if owners and owner in owners else {}


def perplexity(loss: float | None) -> float | None:
    return math.exp(loss) if loss is not None and loss < 700 else None


@dataclass(frozen=True, kw_only=True)
class StepRecord:
    kind: str = "train"
    step: int
    loss: float | None
    lr: float
    grad_norm: float | None
    skipped: bool
    overflow: list[str]
    tokens: int
    seconds: float
    loss_scale: dict[str, float]
    bytes: dict[str, int]
    # Seconds, by party and kind of span.
    time: dict[str, dict[str, float | None]]
    # Under `privacy.dp`: what the run has spent so far. A step then has no loss, and `tokens` is the expected records.
    epsilon: float | None = None
    delta: float | None = None
    # On the training rows that are set aside, if this step was validated.
    validation_loss: float | None = None
    # Under an objective: the means of its figures, and in `own` of those that the user's functions name.
    accuracy: float | None = None
    reward: float | None = None
    reward_std: float | None = None
    margin: float | None = None
    chosen_reward: float | None = None
    rejected_reward: float | None = None
    kl: float | None = None
    completion_length: float | None = None
    own: dict[str, float | None] | None = None
    # Those that took part.
    owners: ByOwner | None = None

    def seen_by(self, owner: str) -> "StepRecord":
        """Without the other owners' figures."""

        def own(by_party: dict[str, Any]) -> dict[str, Any]:
            return {key: value for key, value in by_party.items() if {*map(owner_of, key.split(">"))} <= {None, owner}}

        parts: dict[str, Any] = {name: own(getattr(self, name)) for name in ("loss_scale", "bytes", "time")}
        return replace(self, **parts, overflow=[*own(dict.fromkeys(self.overflow))], owners=_only(owner, self.owners))

    def spent(self, party: str, kind: str) -> float:
        return self.time.get(party, {}).get(kind) or 0.0

    @classmethod
    def of(
        cls,
        step: int,
        topology: Topology,
        votes: Mapping[str, pb.Vote],
        decision: pb.Decision,
        norm: float,
        seconds: float,
        spent: Spent | None = None,
    ) -> "StepRecord":
        scores = {route.last: votes[route.last].score for route in topology.present_routes.values()}
        score, places = _together(scores.values()), {name: place for place, name in enumerate([*votes, SCHEDULER])}
        links = {(sender, name): count for name, vote in votes.items() for sender, count in vote.received_bytes.items()}
        # A share is as large as the sum that comes back.
        links |= {(name, sender): count for (sender, name), count in links.items() if sender == SCHEDULER}
        figures: dict[str, Any] = {
            name: _finite(score.metrics[name]) for name in _OF_OBJECTIVES if name in score.metrics
        }
        return cls(
            **figures,
            own=_own_figures(score),
            step=step,
            loss=_mean_loss(score),
            lr=decision.lr,
            grad_norm=_finite(norm),
            skipped=not decision.apply,
            overflow=[name for name, vote in votes.items() if vote.overflowed],
            tokens=score.tokens,
            seconds=round(seconds, 6),
            epsilon=spent.epsilon if spent else None,
            delta=spent.delta if spent else None,
            loss_scale={name: vote.loss_scale for name, vote in votes.items()},
            bytes={">".join(link): links[link] for link in sorted(links, key=lambda link: [*map(places.get, link)])},
            owners=_by_owner(topology, scores, lambda own: {"loss": _mean_loss(own), "tokens": own.tokens}),
            time={
                name: {kind: _finite(round(vote.seconds.get(kind, 0), 6)) for kind in KINDS}
                for name, vote in votes.items()
            },
        )


@dataclass(frozen=True, kw_only=True)
class EvalRecord:
    kind: str = "eval"
    step: int
    loss: float | None
    ppl: float | None
    tokens: int
    # Of a model that reads examples. Where its loss is a mean over rows, it is `tokens` again.
    rows: int | None = None
    # What a head may report of a model that gives scores. The model is judged by the first that it has.
    reward: Annotated[float | None, Figure("reward", ".4f")] = None
    map: Annotated[float | None, Figure("mAP", ".4f")] = None
    f1: Annotated[float | None, Figure("F1", ".4f")] = None
    macro_f1: Annotated[float | None, Figure("macro F1", ".4f")] = None
    rmse: Annotated[float | None, Figure("RMSE", ".4g")] = None
    accuracy: Annotated[float | None, Figure("accuracy", ".2%")] = None
    auc: Annotated[float | None, Figure("AUC", ".4f")] = None
    ks: Annotated[float | None, Figure("KS", ".4f", False)] = None
    pr_auc: Annotated[float | None, Figure("PR-AUC", ".4f", False)] = None
    brier: Annotated[float | None, Figure("Brier score", ".4f", False)] = None
    precision: Annotated[float | None, Figure("precision", ".1%", False)] = None
    recall: Annotated[float | None, Figure("recall", ".1%", False)] = None
    exact_match: Annotated[float | None, Figure("exact match", ".2%")] = None
    margin: Annotated[float | None, Figure("margin", ".4f")] = None
    chosen_reward: Annotated[float | None, Figure("chosen reward", ".4f", False)] = None
    rejected_reward: Annotated[float | None, Figure("rejected reward", ".4f", False)] = None
    kl: Annotated[float | None, Figure("KL", ".4f", False)] = None
    completion_length: Annotated[float | None, Figure("completion length", ".1f", False)] = None
    own: dict[str, float | None] | None = None
    owners: ByOwner | None = None

    @property
    def unit(self) -> str:
        return "rows" if self.rows == self.tokens else "tokens"

    @property
    def has_perplexity(self) -> bool:
        """Whether that means anything for its model: it does for one that writes texts."""
        return not self.rows or self.exact_match is not None

    def seen_by(self, owner: str) -> "EvalRecord":
        return replace(self, owners=_only(owner, self.owners))

    @classmethod
    def of(cls, step: int, topology: Topology, scores: Mapping[str, pb.Score], unit: str) -> "EvalRecord":
        """`scores` are by head."""
        owners = _by_owner(topology, scores, lambda score: _figures(score, unit))
        return cls(step=step, **_figures(_together(scores.values()), unit), owners=owners)

    @classmethod
    def of_score(cls, step: int, score: pb.Score, unit: str) -> "EvalRecord":
        return cls(step=step, **_figures(score, unit))


def _own_figures(score: pb.Score) -> dict[str, float | None] | None:
    names = sorted(name for name in score.metrics if name.startswith(OWN_FIGURE))
    return {name.removeprefix(OWN_FIGURE): _finite(score.metrics[name]) for name in names} or None


def _figures(score: pb.Score, unit: str) -> dict[str, Any]:
    metrics: dict[str, Any] = {name: _finite(score.metrics[name]) for name in METRICS if name in score.metrics}
    rows, loss = score.metrics.get("rows", 0), _mean_loss(score)
    if 0 < rows < 2**63:
        metrics["rows"] = int(rows)
    if own := _own_figures(score):
        metrics["own"] = own
    return {"loss": loss, "ppl": perplexity(loss), "tokens": score.tokens, unit: score.tokens} | metrics


METRICS: dict[str, Figure] = {
    name: kind.__metadata__[0] for name, kind in EvalRecord.__annotations__.items() if get_origin(kind) is Annotated
}
# These are left out of a line that has no value for them.
OPTIONAL_KEYS = (*METRICS, *_OF_OBJECTIVES, "own", "rows", "owners", "epsilon", "delta", "validation_loss")


@dataclass
class Summary:
    """Of the whole run, earlier starts included."""

    run: Path
    step: int = 0
    total_steps: int = 0
    skipped: int = 0
    tokens: int = 0
    seconds: float = 0.0
    last_loss: float | None = None
    spent: Spent | None = None
    first_eval: EvalRecord | None = None
    last_eval: EvalRecord | None = None
    best_step: int | None = None
    best_ppl: float | None = None
    bottleneck: str | None = None
    straggler: str | None = None
    # By label: what the others add.
    comparison: dict[str, str] = field(default_factory=dict)
    # The owners end with models of their own.
    ends_differ: bool = False
    trace: Path | None = None
    # Of those that work with the folders that this site has.
    next_command: Literal["export", "serve", "report"] = "export"
    # What `tokens` counts.
    unit: str = "tokens"

    @property
    def early(self) -> bool:
        return self.step < self.total_steps

    def add(self, record: StepRecord | EvalRecord) -> None:
        if isinstance(record, EvalRecord):
            self.first_eval, self.last_eval = self.first_eval or record, record
        else:
            self.skipped += record.skipped
            self.tokens += record.tokens
            self.seconds += record.seconds
            self.last_loss = record.loss
            if record.epsilon is not None and record.delta is not None:
                self.spent = max(Spent(record.epsilon, record.delta), self.spent or Spent(0, 0))
