"""A scorecard's training step, which takes the place of the flow's."""

from collections.abc import Callable

from splitfl.federation.vertical.rounds.owner import Leader, OwnEnd
from splitfl.federation.vertical.rounds.partner import Partner
from splitfl.privacy.exposure import Exposure
from splitfl.runtime.party.extension import PartyExtension
from splitfl.runtime.party.worker import Worker


def extension_for(worker: Worker, permit: Callable[[Exposure], None]) -> PartyExtension:
    party = worker.task.party
    if party.name in worker.task.topology.partners:
        return Partner(worker, permit)
    return OwnEnd(worker) if party.reads else Leader(worker)
