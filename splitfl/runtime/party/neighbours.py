"""Who passes a small message to whom, between the party that scores a route and all the others on it."""

import itertools
from typing import NamedTuple

from splitfl.job.topology import Route


class Neighbours(NamedTuple):
    """Reports follow the gradients, each added to the one before, and reach the scorer along the tie.

    The scorer's answer goes along the tie to the other end, and along the edges to the parties between the two.
    """

    report_from: str | None
    report_to: str | None
    answer_from: str | None
    answer_to: tuple[str, ...]

    @classmethod
    def on(cls, route: Route, name: str) -> "Neighbours":
        first, *middle, last = route.names
        reports = list(itertools.pairwise([*reversed(middle), first, last]))
        answers = [*itertools.pairwise([last, *reversed(middle)]), (last, first)]
        return cls(
            next((source for source, target in reports if target == name), None),
            next((target for source, target in reports if source == name), None),
            next((source for source, target in answers if target == name), None),
            tuple(target for source, target in answers if source == name),
        )
