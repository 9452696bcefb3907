"""What every rank does with an order from rank 0. That includes rank 0, so that all meet in the same collectives."""

from dataclasses import replace
from typing import Any

import numpy as np

from splitfl.core.tensors import Lazy, Tensors, TensorType
from splitfl.engines.group import Group
from splitfl.engines.messages import Message, deal, tell
from splitfl.engines.ranks.rows import Shares
from splitfl.engines.sequence import Run
from splitfl.engines.stage import Decoding, HasReference, MicroBatch, Stage, StageSpec, Update, build_stage


class Worker:
    def __init__(self, spec: StageSpec, group: Group) -> None:
        self._group = group
        self.stage: Stage = build_stage(replace(spec, group=group))
        # At rank 0, each rank's rows of the next forward or backward.
        self.shares: list[Tensors] = []
        # At rank 0, what a load reads.
        self.sources: tuple[Lazy, ...] = ()
        self.last_read = np.empty(0)

    def execute(self, order: str, fields: dict[str, Any], tensors: Tensors) -> Message:
        stage, rank, found, result = self.stage, self._group.rank, dict[str, Any](), dict[str, np.ndarray]()
        match order:
            case "forward":
                micro = replace(MicroBatch(**fields), rows=range(*fields["rows"]))
                result = stage.forward(
                    Shares(micro, self._group.size).micro_batch(rank), deal(self._group, self.shares)
                )
            case "backward":
                result = stage.backward(fields["index"], deal(self._group, self.shares))
                stage.backward_weights()
            case "extend":
                assert isinstance(stage, Decoding)
                extended = stage.extend(tensors, [Run(*run) for run in fields["runs"]], fields["fresh"])
                result = {} if rank else extended
            case "norms":
                found = stage.squared_norms(fields["scale"])
            case "apply":
                stage.apply(Update(**fields))
            case "swap":
                stage.swap_averages(fields["latest"])
            case "reference":
                assert isinstance(stage, HasReference)
                stage.swap_reference()
            case "keep":
                stage.keep_best()
            case "discard":
                stage.discard()
            case "read":
                # Shards are gathered in the reading, so rank 0 has it already.
                self.last_read = stage.state()[fields["index"]][fields["name"]]
            case "load":
                stage.load(*(self._incoming(index, layout) for index, layout in enumerate(fields["layouts"])))
            case _:
                raise ValueError(f"no such order: {order}")
        return Message(found, result)

    def _incoming(self, index: int, layout: dict[str, Any]) -> Lazy:
        """Rank 0 alone has the files. It reads one tensor at a time, and each rank keeps its part."""

        def read(name: str) -> np.ndarray:
            ours = None if self._group.rank else Message({}, {name: self.sources[index][name]})
            return tell(self._group, ours).tensors[name]

        return Lazy({name: TensorType(dtype, tuple(shape)) for name, (dtype, shape) in layout.items()}, read)
