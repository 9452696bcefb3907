"""One party's part of a model. It runs the model's own `forward`, from its cut to the next."""

import contextvars
import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import Cache, PreTrainedModel
from transformers.cache_utils import DynamicLayer

from splitfl.core.errors import RunError
from splitfl.core.tensors import HIDDEN, IDS
from splitfl.engines.torch.splitter import blocks, skeleton
from splitfl.engines.torch.splitter.blocks import Stop
from splitfl.engines.torch.splitter.cuts import Cuts, Port
from splitfl.engines.torch.splitter.unknown import RemoteTable, Unknown, known
from splitfl.models.spec import BEFORE, Part

# Of a mixture of experts whose loss balances them: (rows, length, layers so far, experts).
ROUTER_LOGITS = "router_logits"


class Slice:
    def __init__(self, model: Any, cuts: Cuts, part: Part, device: torch.device, recompute: bool = False) -> None:
        """The weights of `model` that are not this part's become unknown."""
        self.model, self.cuts, self.part, self._recompute = model, cuts, part, recompute
        self._blocks, self._table = cuts.stack.blocks(model), None
        self.inward = {} if part.embeds else cuts.crossing(part.blocks.start)
        self.onward = {} if part.scores else cuts.crossing(part.blocks.stop)
        self.balances = bool(getattr(model.config.get_text_config(), "output_router_logits", False))
        for slot in skeleton.slots(model).values():
            if not part.holds(cuts.places[slot.name], len(self._blocks)):
                described = slot.get().shape, slot.get().dtype, device, slot.name
                if part.embeds and slot.name == cuts.tied and self._table is None:
                    self._table = RemoteTable(*described)
                slot.put(self._table if part.embeds and slot.name == cuts.tied else Unknown(*described))

    def run(
        self,
        call: Callable[..., Any],
        arguments: dict[str, Any],
        given: dict[str, Tensor],
        seed: Callable[[int], None] = lambda place: None,
    ) -> Any:
        """The last part returns what `call`, a method of the model, gives. Any other returns what crosses its cut.

        `given` is what has crossed the cut before it, or the tied rows. `seed` is told of each place that begins.
        """
        if missing := self.inward.keys() - given.keys():
            raise RunError(
                f"the cut lacks {min(missing)}; give every party the same release of transformers", public=True
            )
        values = {port: _moved(given[name].clone(), (0, 1), port.axes) for name, port in self.inward.items()}
        hooks = _Hooks(self, values, list(given[ROUTER_LOGITS].unbind(2)) if ROUTER_LOGITS in given else [], seed)
        if self._table is not None:
            self._table.ids, self._table.vectors = given[IDS], given[HIDDEN]
        with ExitStack() as undo:
            for index, block in enumerate(self._blocks):
                if index not in self.part.blocks:
                    undo.enter_context(blocks.forward_replaced(block, functools.partial(hooks.skip, index)))
                    continue
                if self._recompute and self.model.training:
                    again = functools.partial(_recomputed, block.forward)
                    undo.enter_context(blocks.forward_replaced(block, again))
                # Around any hooks of FSDP2's.
                before, after = functools.partial(hooks.enter, index), functools.partial(hooks.leave, index)
                undo.enter_context(block.register_forward_pre_hook(before, prepend=True, with_kwargs=True))
                undo.enter_context(block.register_forward_hook(after))
            if self.balances:
                undo.enter_context(self._trunk.register_forward_hook(hooks.join_routers))
            hooks.cache = next((value for value in arguments.values() if isinstance(value, Cache)), None)
            seed(BEFORE)
            try:
                return call(**arguments)
            except Stop:
                sent = {name: _moved(known(values[port]), port.axes, (0, 1)) for name, port in self.onward.items()}
        return sent | ({ROUTER_LOGITS: torch.stack(hooks.routers, 2)} if hooks.routers else {})

    @functools.cached_property
    def _trunk(self) -> nn.Module:
        """The innermost model around the blocks, which collects their routers' logits."""
        models = (
            module
            for path, module in self.model.named_modules()
            if isinstance(module, PreTrainedModel) and self.cuts.stack.path.startswith(f"{path}.".lstrip("."))
        )
        return list(models)[-1]


class _Hooks:
    """The hooks of one `Slice.run`."""

    def __init__(
        self, owner: Slice, values: dict[Port, Tensor], routers: list[Tensor], seed: Callable[[int], None]
    ) -> None:
        self._slice, self._values, self._seed = owner, values, seed
        self._stack, self.routers = owner.cuts.stack, routers
        self._wanted = {*owner.inward.values(), *owner.onward.values()}
        self.cache: Any = None

    def enter(self, index: int, _: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        self._seed(index)
        given = blocks.arguments(args, kwargs)
        self._keep_early(index, given)
        arrived = {
            path: _fitting(self._values[port], given[path])
            for port in self._slice.inward.values()
            for user, path in port.uses
            if user == index and path in given
        }
        return blocks.replaced(args, kwargs, arrived)

    def leave(self, index: int, _: nn.Module, __: tuple, result: Any) -> None:
        self._values |= {port: blocks.outputs(result)[port.output] for port in self._wanted if port.made == index}
        self._end(index)

    def skip(self, index: int, *args: Any, **kwargs: Any) -> Any:
        """In place of another party's block."""
        given = blocks.arguments(args, kwargs)
        self._keep_early(index, given)
        returns = self._stack.returns[index]
        results = blocks.stand_in(returns, index, given)
        for port in self._slice.inward.values():
            if port.made == index:
                results[port.output] = _fitting(self._values[port], results[port.output] if port.shape else None)
        if self.cache is not None:
            _count(self.cache.layers[index], results[0].shape[-2])
        self._end(index)
        return tuple(results) if returns.is_tuple else results[0]

    def join_routers(self, _: nn.Module, __: tuple, output: Any) -> None:
        own = [one for one in output.router_logits or () if isinstance(one, Tensor) and not isinstance(one, Unknown)]
        self.routers += [one.reshape(*output[0].shape[:2], -1) for one in own]
        if not self._slice.part.scores:
            raise Stop
        output.router_logits = tuple(one.flatten(0, 1) for one in self.routers)

    def _keep_early(self, index: int, given: dict[blocks.Path, Tensor]) -> None:
        for port in self._wanted - self._values.keys() if self._slice.part.embeds else ():
            if path := next((path for user, path in port.uses if user == index and path in given), None):
                self._values[port] = given[path]

    def _end(self, index: int) -> None:
        part = self._slice.part
        if (
            not (part.scores or self._slice.balances)
            and index + 1 >= part.blocks.stop
            and self._wanted <= self._values.keys()
        ):
            raise Stop
        self._seed(index + 1)


def _count(layer: Any, tokens: int) -> None:
    """The model asks any layer of its cache how many tokens there have been, one of another party's too."""
    if isinstance(layer, DynamicLayer):
        layer.update(torch.zeros(1, 1, tokens, 1), torch.zeros(1, 1, tokens, 1))
    if hasattr(layer, "cumulative_length_linear"):
        layer.cumulative_length_linear += tokens


def _recomputed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return checkpoint(contextvars.copy_context().run, forward, *args, use_reentrant=False, **kwargs)


def _moved(tensor: Tensor, source: tuple[int, int] | None, target: tuple[int, int] | None) -> Tensor:
    return tensor.movedim(source, target) if source and target and tensor.ndim > 1 else tensor


def _fitting(arrived: Tensor, expected: Tensor | None) -> Tensor:
    if expected is not None and arrived.shape != expected.shape:
        raise RunError(
            f"a tensor of {list(arrived.shape)} came over the cut, in place of {list(expected.shape)}", public=True
        )
    return arrived
