"""The stage that rank 0's party works with. To the party it is one stage like any other."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from splitfl.core.tensors import Lazy, Tensors
from splitfl.engines.messages import Message
from splitfl.engines.ranks.rows import Shares, cut_short
from splitfl.engines.ranks.worker import Worker
from splitfl.engines.ranks.world import World
from splitfl.engines.sequence import Run
from splitfl.engines.stage import MicroBatch, StageSpec, Update


class DataParallelStage:
    def __init__(self, world: World, spec: StageSpec) -> None:
        """The other ranks have made their specs."""
        self._world = world
        self._shares: dict[int, Shares] = {}

        def build(*_: object) -> Message:
            self._worker = Worker(spec, world.group)
            return Message({}, {})

        world.order(build, "build")

    def forward(self, micro: MicroBatch, inputs: Tensors) -> Tensors:
        micro = cut_short(micro, inputs)
        shares = Shares(micro, self._world.group.size)
        self._shares |= {micro.index: shares} if micro.training else {}
        self._worker.shares = [shares.inputs(inputs, rank) for rank in range(self._world.group.size)]
        answers = self._order("forward", **asdict(micro) | {"rows": (micro.rows.start, micro.rows.stop)})
        return shares.outputs([answer.tensors for answer in answers])

    def backward(self, index: int, gradients: Tensors) -> Tensors:
        shares = self._shares.pop(index)
        self._worker.shares = [shares.output_gradients(gradients, rank) for rank in range(self._world.group.size)]
        return shares.input_gradients([answer.tensors for answer in self._order("backward", index=index)])

    def backward_weights(self) -> None:
        """Each rank has done so in its backward."""

    def extend(self, inputs: Tensors, runs: Sequence[Run], fresh: bool) -> Tensors:
        return self._order("extend", inputs, runs=runs, fresh=fresh)[0].tensors

    def squared_norms(self, scale: float) -> dict[str, float]:
        totals: Counter[Any] = Counter()
        for answer in self._order("norms", scale=scale):
            totals.update(answer.fields)
        return dict(totals)

    def apply(self, update: Update) -> None:
        self._order("apply", **update._asdict())

    def swap_averages(self, latest: bool = False) -> None:
        self._order("swap", latest=latest)

    def swap_reference(self) -> None:
        self._order("reference")

    def keep_best(self) -> None:
        self._order("keep")

    def discard(self) -> None:
        self._order("discard")

    def state(self) -> tuple[Lazy, Lazy]:
        """Whole tensors, so that a checkpoint is the same on any number of ranks."""

        def gathered(index: int) -> Lazy:
            def read(name: str) -> np.ndarray:
                self._order("read", index=index, name=name)
                return self._worker.last_read

            return Lazy(self._worker.stage.state()[index].layout, read)

        return gathered(0), gathered(1)

    def load(self, weights: Lazy, optimizer: Lazy) -> None:
        self._worker.sources = weights, optimizer
        self._order("load", layouts=[weights.layout, optimizer.layout])

    def _order(self, order: str, tensors: Tensors | None = None, /, **fields: Any) -> list[Message]:
        return self._world.order(self._worker.execute, order, tensors, **fields)
