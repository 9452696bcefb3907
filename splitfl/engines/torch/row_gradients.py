"""The gradient of each row of a micro-batch, from what its layers were given and the gradients of what they gave."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from splitfl.core.tensors import Tensors
from splitfl.engines.stage import CustomStageSpec, StageSpec, TransformersStageSpec
from splitfl.engines.torch import tabular
from splitfl.engines.torch.device import Device, to_array

# In these, no row affects another, every layer has the rows on its first axis, and no weight is used outside its layer.
MODEL_TYPES = ("bert", "distilbert", "electra", "roberta", "xlm-roberta")
_LAYERS = (nn.Linear, nn.LayerNorm, nn.Embedding)


class _Outer(NamedTuple):
    """A row's gradient is the sum over its tokens of `left` times `right` transposed. Both are (rows, tokens, size)."""

    left: Tensor
    right: Tensor

    def squared_norms(self) -> Tensor:
        tokens, outputs, inputs = *self.left.shape[1:], self.right.shape[2]
        if tokens * (inputs + outputs) < inputs * outputs:
            return ((self.left @ self.left.mT) * (self.right @ self.right.mT)).sum((1, 2))
        return (self.left.mT @ self.right).square().sum((1, 2))

    def add_to(self, total: Tensor, factors: Tensor) -> None:
        total.addmm_((self.left * factors[:, None, None]).flatten(0, 1).T, self.right.flatten(0, 1))


class _LookedUp(NamedTuple):
    """A row's gradient has, for each token, its vector in the table's row of that id."""

    ids: Tensor
    vectors: Tensor

    def squared_norms(self) -> Tensor:
        return ((self.vectors @ self.vectors.mT) * (self.ids[:, :, None] == self.ids[:, None, :])).sum((1, 2))

    def add_to(self, total: Tensor, factors: Tensor) -> None:
        total.index_add_(0, self.ids.flatten(), (self.vectors * factors[:, None, None]).flatten(0, 1))


class _Whole(NamedTuple):
    rows: Tensor

    def squared_norms(self) -> Tensor:
        return self.rows.square().sum(1)

    def add_to(self, total: Tensor, factors: Tensor) -> None:
        total.addmv_(self.rows.T, factors)


_Gradient = _Outer | _LookedUp | _Whole


class RowGradients:
    takes_many_rows = True

    def __init__(self, layers: list[nn.Module], weights: Mapping[str, Tensor], device: Device) -> None:
        """`weights` are the trained ones, and `layers` hold them."""
        self._weights, self._names = weights, {id(weight): name for name, weight in weights.items()}
        # By layer, for each time that it ran: its input, and its output's gradient.
        self._uses: dict[nn.Module, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        self._gradients: dict[str, _Gradient] = {}
        self._sum: dict[str, Tensor] = {}
        self._rows, self._device = 0, device
        for layer in layers:
            layer.register_forward_hook(self._watch)

    def begin(self, rows: int) -> None:
        self._rows = rows

    @torch.no_grad()
    def squared_norms(self, rows: int) -> np.ndarray:
        found = np.zeros(rows)
        while self._uses:
            for weight, gradient in _gradients_of(*self._uses.popitem()):
                if weight is not None and weight.requires_grad:
                    self._gradients[self._names[id(weight)]] = gradient
        if self._gradients:
            found += to_array(torch.stack([one.squared_norms() for one in self._gradients.values()])).sum(0, np.float64)
        return found

    @torch.no_grad()
    def add(self, factors: np.ndarray) -> None:
        rows = np.flatnonzero(factors)
        kept, own_factors = self._device.tensor(rows), self._device.tensor(factors[rows].astype(np.float32))
        while self._gradients:
            name, gradient = self._gradients.popitem()
            weight = self._weights[name]
            if name not in self._sum:
                self._sum[name] = torch.zeros_like(weight)
            if len(kept) < len(factors):
                gradient = type(gradient)(*(part[kept] for part in gradient))
            gradient.add_to(self._sum[name], own_factors)
            weight.grad = None

    def take_sum(self) -> Tensors:
        found = self._device.arrays(self._sum)
        self._sum, self._gradients = {}, {}
        self._uses.clear()
        return found

    def _watch(self, layer: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> Tensor:
        if not output.requires_grad:
            return output
        x = arguments[0].detach()
        if len(x) == 1:  # Positions are looked up once for all rows.
            x, output = x.expand(self._rows, *x.shape[1:]), output.expand(self._rows, *output.shape[1:])
        assert len(x) == self._rows
        output.register_hook(functools.partial(self._keep, layer, x))
        return output

    def _keep(self, layer: nn.Module, x: Tensor, gradient: Tensor) -> None:
        self._uses[layer].append((x, gradient))


def _gradients_of(layer: Any, uses: list[tuple[Tensor, Tensor]]) -> Iterator[tuple[Tensor | None, _Gradient]]:
    rows = len(uses[0][0])
    outer = _joined([gradient.float().reshape(rows, -1, gradient.shape[-1]) for _, gradient in uses])
    if isinstance(layer, nn.Embedding):
        ids = _joined([x.reshape(rows, -1) for x, _ in uses])
        if layer.padding_idx is not None:
            outer = outer * (ids != layer.padding_idx)[..., None]
        yield layer.weight, _LookedUp(ids, outer)
        return
    x = _joined([x.float().reshape(rows, -1, x.shape[-1]) for x, _ in uses])
    if isinstance(layer, nn.LayerNorm):
        yield layer.weight, _Whole((F.layer_norm(x, layer.normalized_shape, eps=layer.eps) * outer).sum(1))
    else:
        yield layer.weight, _Outer(outer, x)
    if layer.bias is not None:
        yield layer.bias, _Whole(outer.sum(1))


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


def of(spec: StageSpec, network: nn.Module, values: Mapping[str, Tensor], device: Device) -> RowGradients | None:
    """None, unless the model is known to keep its rows apart, and all that is trained lies in layers of known kinds."""
    if not _keeps_rows_apart(spec, network) or any(one.rows for one in spec.parameters.values()):
        return None
    trained = {name: weight for name, weight in values.items() if spec.parameters[name].trained}
    wanted = {id(weight) for weight in trained.values()}
    held = [(layer, id(weight)) for layer in network.modules() for weight in layer._parameters.values()]
    holders = [layer for layer, weight in held if weight in wanted]
    if len(holders) != len(trained) or any(type(layer) not in _LAYERS for layer in holders):
        return None
    return RowGradients(list(dict.fromkeys(holders)), trained, device)


def _keeps_rows_apart(spec: StageSpec, network: Any) -> bool:
    if isinstance(spec, CustomStageSpec):
        return all(type(module).__module__ == tabular.__name__ for module in spec.modules.values())
    if not isinstance(spec, TransformersStageSpec) or spec.narrow or spec.analysis.cuts.tied:
        return False
    # A language model's loss gives its table a gradient without calling that layer.
    return network.whole.config.model_type in MODEL_TYPES and not network.whole.can_generate()
