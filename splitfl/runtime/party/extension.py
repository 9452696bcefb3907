"""Where a party's loop can be extended. `splitfl.federation.extensions` picks a job's extensions."""

from collections.abc import Callable, Mapping

from splitfl.runtime.party.worker import Gradients
from splitfl.transport.wire import splitfl_pb2 as pb


class PartyExtension:
    # It calls `Worker.build` in `before_load`, since the model's shape is not known sooner.
    builds_stage = False
    # What else the scheduler may ask of a party that trains, by the name of the frame's body. One may replace "train".
    commands: Mapping[str, Callable[[pb.Frame], None]] = {}

    def before_load(self) -> None:
        """A quorum has begun, and the gate has let this party take part."""

    def after_load(self, begin: pb.Begin, ready: pb.Ready) -> None:
        """The stage holds its weights. `ready` has yet to be sent, and may be added to."""

    def after_backward(self, gradients: Gradients) -> Gradients:
        """Before the vote. It may replace the stage's gradients, and then describes the new ones."""
        return gradients

    def before_evaluation(self, command: pb.Evaluate) -> None:
        """It may change the rows that the dataset holds out."""

    def after_evaluation(self, score: pb.Score) -> None:
        """`score` has yet to be sent, and may be added to."""
