"""Which tensors cross a cut, and where each weight is needed. Both come from one forward in which all is unknown."""

import functools
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import torch

from splitfl.core.tensors import EXTENTS, HIDDEN, STARTS
from splitfl.engines.torch.splitter import blocks, skeleton
from splitfl.engines.torch.splitter.blocks import Path, Stack, Stop
from splitfl.engines.torch.splitter.objectives import SAMPLE_LENGTH, SAMPLE_ROWS, Objective
from splitfl.engines.torch.splitter.unknown import NotHeld, Unknown
from splitfl.models.spec import BEFORE


class Port(NamedTuple):
    """A tensor that may cross a cut: a block's output, or something that is made `BEFORE` the blocks."""

    made: int
    output: int
    # Each block that takes it, with the argument. An output has none, because the model's own code hands it on.
    uses: tuple[tuple[int, Path | None], ...]
    # For the sample. None: not known.
    shape: tuple[int, ...] | None

    @property
    def axes(self) -> tuple[int, int] | None:
        """Those of the rows and of the tokens, if it has a vector for each token. They cross as the first two."""
        shape = self.shape or ()
        is_by_token = SAMPLE_ROWS in shape and shape.count(SAMPLE_LENGTH) == 1
        return (shape.index(SAMPLE_ROWS), shape.index(SAMPLE_LENGTH)) if is_by_token else None


class Cuts(NamedTuple):
    stack: Stack
    ports: tuple[Port, ...]
    # By name: the place of each weight and stored buffer.
    places: dict[str, int]
    # The embedding table, if both ends use it. The head then holds it, and sends a batch's rows.
    tied: str | None

    def crossing(self, block: int) -> dict[str, Port]:
        """By name: what crosses a cut that is just before that block."""
        ports = [port for port in self.ports if port.made < block <= max(user for user, _ in port.uses)]
        ports.sort(key=lambda port: -port.made)
        return {f"extra_{number}" if number else HIDDEN: port for number, port in enumerate(ports)}


def find(model: Any, stack: Stack, objective: Objective) -> Cuts:
    """It leaves every weight of `model` unknown."""
    slots, cpu, last = skeleton.slots(model), torch.device("cpu"), len(stack.returns) - 1
    names = {slot.name for slot in slots.values()}
    table = objective.table(model)
    ties = [slot.name for slot in slots.values() if slot.get() is table]
    for slot in slots.values():
        slot.put(Unknown(slot.get().shape, slot.get().dtype, cpu, slot.name))
    block_of = {name: stack.block_of(name) for name in names}
    places = {name: last + 1 if block is None else block for name, block in block_of.items()}
    # By an output's place, or by an early tensor's identity. Those tensors are kept, so that no identity is used again.
    ports, kept = dict[Any, Port](), list[Unknown]()

    def use(key: Any, block: int, path: Path | None) -> None:
        ports[key] = ports[key]._replace(uses=(*ports[key].uses, (block, path)))

    def forward(index: int, *args: Any, **kwargs: Any) -> Any:
        for path, tensor in (given := blocks.arguments(args, kwargs)).items():
            sources: frozenset[Any] = getattr(tensor, "sources", frozenset())
            earlier = [source for source in sources if isinstance(source, tuple)]
            for name in sources & names:
                places[name] = min(places[name], index if earlier else BEFORE)
            for source in sorted(earlier):
                use(source, index, None)
            # Ids, and any other whole numbers that follow from the data, never cross.
            if isinstance(tensor, Unknown) and not earlier and tensor.is_floating_point():
                if objective.secrets & sources and sources <= objective.secrets:
                    raise NotHeld(sources)
                kept.append(tensor)
                ports.setdefault(id(tensor), Port(BEFORE, 0, (), tuple(tensor.shape)))
                use(id(tensor), index, path)
        returns = stack.returns[index]
        results = blocks.stand_in(returns, index, given)
        for number, output in enumerate(returns.outputs):
            if output.is_tensor and not output.is_same:
                ports[index, number] = Port(index, number, (), tuple(results[number].shape) if output.like else None)
                if index == last and (not number or results[number].shape == results[0].shape):
                    use((index, number), last + 1, None)
        if index == last:
            raise Stop
        return tuple(results) if returns.is_tuple else results[0]

    with ExitStack() as undo, suppress(Stop), torch.no_grad():
        for index, module in enumerate(stack.blocks(model)):
            undo.enter_context(blocks.forward_replaced(module, functools.partial(forward, index)))
        sample = {name: torch.from_numpy(array) for name, array in objective.sample(model.config).items()}
        model(**objective.arguments(model, {n: x for n, x in sample.items() if n in (STARTS, EXTENTS)}, cpu))
    tied = ties[0] if ties[1:] else None
    used = tuple(port for port in ports.values() if port.uses)
    return Cuts(stack, used, places | ({tied: last + 1} if tied else {}), tied)
