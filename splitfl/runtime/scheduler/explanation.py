"""An evaluation in which each row is followed by its variants, so that the head can tell what each block adds."""

from typing import NamedTuple

from splitfl.runtime.scheduler.quorum import Quorum
from splitfl.transport.wire import splitfl_pb2 as pb

# Importance is a mean over at most this many rows, and this many variants.
_MAX_ROWS, _MAX_VARIANTS = 2048, 1 << 17


class Explanation(NamedTuple):
    # By party.
    details: dict[str, pb.Evaluate]
    # How many rows stand for each.
    factor: int

    @classmethod
    def of(cls, quorum: Quorum) -> "Explanation":
        """Only the head is told what the blocks are called."""
        (route,) = quorum.topology.present_routes.values()
        names = [block for name in route.firsts for block in quorum.ready[name].blocks]
        details, first = {route.last: pb.Evaluate(variants=pb.Variants(count=len(names), names=names))}, 0
        for name in route.firsts:
            details[name] = pb.Evaluate(variants=pb.Variants(count=len(names), first=first))
            first += len(quorum.ready[name].blocks)
        return cls(details, 1 + len(names))

    def evaluate(self, quorum: Quorum, step: int, size: int, is_sample: bool) -> None:
        (head,) = quorum.heads
        rows = quorum.ready[head].eval_rows
        if is_sample:
            rows = min(rows, _MAX_ROWS, _MAX_VARIANTS // self.factor)
        quorum.evaluate(step, size, {head: rows * self.factor}, self.details)
