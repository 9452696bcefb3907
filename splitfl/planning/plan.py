"""`splitfl plan`: a job's estimate, the time of a step, and what to change if a party will not fit."""

import functools
from typing import Any

from splitfl.core.sizes import size_text
from splitfl.job.names import PROVIDER, role_of
from splitfl.job.schema import Config
from splitfl.planning.estimate import Estimate, estimate
from splitfl.planning.remedies import remedy
from splitfl.transport.slow_link import LinkSpec


def facts(config: Config, memory: int, link: LinkSpec | None, flops: float | None) -> dict[str, Any]:
    """Of a resolved job. Each party has a device with that `memory`, and those `flops` a second."""
    found = estimate(config)
    inward, outward = found.crossing(PROVIDER, True), found.crossing(PROVIDER, False)
    figures = {"parameters": "parameters", "trained": "trained", "memory": "memory", "checkpoint_bytes": "checkpoint"}
    plan: dict[str, Any] = {
        key: {name: getattr(party, figure) for name, party in found.parties.items()} for key, figure in figures.items()
    }
    plan |= {"bytes_per_step": inward + outward, "bytes_to_provider": inward, "bytes_from_provider": outward}
    if found.topology.ends_are_common and found.topology.row_owners[1:]:
        plan["bytes_per_sum"] = _bytes_per_sum(found)
    if link or flops:
        plan |= _pace(config, found, link or LinkSpec(), flops)
    too_large = {found.topology.role_of(name): name for name, party in found.parties.items() if party.memory > memory}
    plan["advice"] = [
        f"The {name} needs {size_text(found.parties[name].memory)}, and has {size_text(memory)}:"
        f" {remedy(config, role, memory, functools.partial(_most_memory, role))}."
        for role, name in too_large.items()
    ]
    return plan


def describe(plan: dict[str, Any]) -> str:
    width = max(map(len, plan["memory"]))
    lines = [f"{'party':{width}}  {'parameters':>14}  {'trained':>14}  {'peak memory':>11}  {'checkpoint':>10}"]
    for name, memory in plan["memory"].items():
        counts = f"{plan['parameters'][name]:14,}  {plan['trained'][name]:14,}"
        lines.append(
            f"{name:{width}}  {counts}  {size_text(memory):>11}  {size_text(plan['checkpoint_bytes'][name]):>10}"
        )
    sent, returned = size_text(plan["bytes_to_provider"]), size_text(plan["bytes_from_provider"])
    lines.append("")
    if plan["bytes_per_step"]:
        lines.append(f"A step sends {sent} to the provider, and {returned} back.")
    if "bytes_per_sum" in plan:
        lines.append(f"For each secure sum, an owner sends {size_text(plan['bytes_per_sum'])}, and gets as much back.")
    if "seconds_per_step" in plan:
        lines.append(f"It takes about {plan['seconds_per_step']:.3g} s, and is limited by {plan['limited_by']}.")
    return "\n".join(lines + plan["advice"])


def _most_memory(role: str, config: Config) -> int:
    return max(party.memory for name, party in estimate(config).parties.items() if role_of(name) == role)


def _bytes_per_sum(found: Estimate) -> int:
    route = found.topology.routes[0]
    return 4 * sum(found.parties[name].trained for name in (route.names[0], route.last))


def _pace(config: Config, found: Estimate, link: LinkSpec, flops: float | None) -> dict[str, Any]:
    """One micro-batch goes all the way round, and the others follow it at the pace of the slowest stage."""
    route, count = found.topology.routes[0], config.train.micro_batches
    site = found.topology.site_of(route.last)
    stages = {f"the {name}": found.parties[name].flops / flops if flops else 0.0 for name in route.names}
    for name, inward in (("the link to the provider", False), ("the link from the provider", True)):
        stages[name] = 8 * found.crossing(site, inward) / link.bits_per_second
    if not found.topology.has_provider:
        sums = 2 * _bytes_per_sum(found) if config.owners and found.topology.ends_are_common else 0
        return _pace_alone(config, sum(stages.values()), 8 * sums / link.bits_per_second + 3 * link.round_trip)
    slowest = max(stages, key=stages.__getitem__)
    # There and back twice, and once more for the vote.
    latency = 3 * link.round_trip
    seconds = sum(stages.values()) / count + stages[slowest] * (count - 1) / count + latency
    return {
        "seconds_per_step": seconds,
        "limited_by": slowest if stages[slowest] > latency else "the link's round trip",
    }


def _pace_alone(config: Config, computing: float, summing: float) -> dict[str, Any]:
    """Without a provider, an owner computes and then takes part in the sum."""
    if config.federation.ends == "averaged":
        summing /= config.federation.average_every
    limit = "the head" if computing > summing else "the link to the coordinator"
    return {"seconds_per_step": computing + summing, "limited_by": limit}
