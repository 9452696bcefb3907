"""What held a run back, and what to change."""

import statistics
from collections.abc import Sequence

from splitfl.job.schema import Config
from splitfl.job.topology import topology_of
from splitfl.reporting.records import StepRecord

# Whatever is busy for this share of a step sets the pace. If nothing is, the time goes to waiting.
_SATURATED = 0.7
# In a micro-batch of fewer tokens, much of the time goes to starting operators.
_FEW_TOKENS = 512


def straggler(steps: Sequence[StepRecord], config: Config) -> str | None:
    """The owner that spends the longest on its own work and its own link."""
    topology, seconds = topology_of(config), {}
    for owner in topology.row_owners:
        if own := [step for step in steps if owner in (step.owners or ())]:
            names = topology.at_site(owner)
            seconds[owner] = [
                sum(step.spent(name, kind) for step in own for name in names for kind in kinds) / len(own)
                for kinds in (("compute", "codec"), ("transfer",))
            ]
    if len(seconds) < 2:
        return None
    slowest = max(seconds, key=lambda owner: sum(seconds[owner]))
    working, carrying = seconds.pop(slowest)
    return (
        f"{slowest}, with {working:.2g} s of work and {carrying:.2g} s on its link in each step;"
        f" the others' median is {statistics.median(map(sum, seconds.values())):.2g} s in all"
    )


def diagnose(steps: Sequence[StepRecord], config: Config, is_local: bool = False) -> str | None:
    """A run that `is_local` has no link to speak of, and its parties on CPUs all have the same cores."""
    total = sum(step.seconds for step in steps)
    if not total:
        return None

    def share(kind: str, *names: str) -> float:
        return min(1.0, sum(step.spent(name, kind) for step in steps for name in names) / total)

    topology = topology_of(config)
    computing = {name: share("compute", name) for name in topology.parties}
    busiest = max(computing, key=computing.__getitem__)
    if is_local and all(config.party(name).device == "cpu" for name in topology.parties):
        return f"the {busiest}, which computes {computing[busiest]:.0%} of the time; {_for_one_machine(config)}"
    # The two ends of a tie are at one owner, behind one link.
    receivers = [(name,) for name in topology.parties] + [route.tie for route in topology.routes if route.tie]
    carrying = max(share("transfer", *names) for names in receivers)
    train, wire = config.train, config.wire
    more = "raise train.micro_batches" + (" with train.batch_size" if train.micro_batches == train.batch_size else "")
    if carrying > computing[busiest] and not is_local:
        frugal = wire.activations.startswith(("q4", "entropy")) and wire.gradients.startswith(("q", "entropy"))
        remedy = "add -c configs/slow-link.yaml, or set wire.activations=q4 and wire.gradients=q8"
        remedy = remedy if not frugal else "only a faster link will help" if carrying > _SATURATED else more
        return f"the link to the backbone, busy {carrying:.0%} of the time; {remedy}"
    if computing[busiest] < _SATURATED:
        remedy = "raise wire.in_flight" if train.micro_batches > wire.max_in_flight else more
        return f"waiting: the busiest party, the {busiest}, computes {computing[busiest]:.0%} of the time; {remedy}"
    remedy = f"give it more threads or a faster parties.{busiest}.device"
    if not (topology.parties[busiest].reads or config.model.is_custom or config.model.is_tabular):
        remedy += ", or raise model.embedding_blocks"
    return f"the {busiest}, which computes {computing[busiest]:.0%} of the time; {remedy}"


def _for_one_machine(config: Config) -> str:
    train = config.train
    tokens = train.evaluation_size * config.data.seq_length
    if train.micro_batches > 2 and tokens < _FEW_TOKENS and config.model.pretrained:
        return "lower train.micro_batches, if there is memory for that"
    return "only more cores or a GPU will help much"
