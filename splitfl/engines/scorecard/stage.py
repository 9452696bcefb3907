"""What a scorecard's stages have in common. They score rows, and are fitted in rounds, with no gradient."""

import numpy as np
from google.protobuf.message import DecodeError

from splitfl.core.errors import ProtocolError
from splitfl.core.tensors import Lazy, Tensors
from splitfl.engines.scorecard import ScorecardStageSpec
from splitfl.engines.stage import MicroBatch, Update
from splitfl.transport.wire import splitfl_pb2 as pb


class ScorecardStage:
    def __init__(self, spec: ScorecardStageSpec) -> None:
        self.spec = spec
        self.values: Tensors = {}
        # What the next round needs, as an optimizer's state is.
        self.history: Tensors = {}

    def forward(self, micro: MicroBatch, inputs: Tensors) -> Tensors:
        return inputs

    def backward(self, index: int, gradients: Tensors) -> Tensors:
        return {}

    def squared_norms(self, scale: float) -> dict[str, float]:
        return {}

    def state(self) -> tuple[Lazy, Lazy]:
        return Lazy.of(self.values), Lazy.of(self.history)

    def load(self, weights: Lazy, optimizer: Lazy) -> None:
        self.values, self.history = ({name: np.array(one[name]) for name in one} for one in (weights, optimizer))

    def backward_weights(self) -> None: ...

    def apply(self, update: Update) -> None: ...

    def swap_averages(self, latest: bool = False) -> None: ...

    def keep_best(self) -> None: ...

    def discard(self) -> None: ...


def cut_name(owner: str) -> str:
    """The stem of a partner's tensors, as a Python name that no other owner's has."""
    return f"partner_{owner.encode().hex()}"


def as_tensor(data: bytes) -> np.ndarray:
    return np.frombuffer(data, np.uint8)


def ciphertexts_in(tensors: Tensors, name: str, peer: str) -> pb.Ciphertexts:
    try:
        return pb.Ciphertexts.FromString(tensors[name].tobytes())
    except (KeyError, DecodeError):
        raise ProtocolError(peer, "something else in place of ciphertexts") from None
