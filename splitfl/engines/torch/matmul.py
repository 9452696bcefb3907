"""A layer's matmuls, with their LoRA adapters added in place. Their weights' gradients are put off."""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from splitfl.engines.lora_dropout import LoraDropout
from splitfl.engines.torch.lora_dropout import keep_mask
from splitfl.engines.torch.quantised import Quantised

# On AMD's CPUs, which alone have SSE4a, torch's own FP32 matmul leaves AVX-512 unused, and oneDNN's is twice as fast.
# On Intel's, oneDNN's is the slower.
_ONEDNN = hasattr(torch.ops.mkldnn, "_linear_pointwise") and all(
    torch.cpu.get_capabilities().get(feature) for feature in ("sse4a", "avx512_f")
)


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, factor: float = 1.0, onto: Tensor | None = None
) -> Tensor:
    """`factor * x @ weight.T`, plus a bias or added `onto` a tensor. Outside autograd."""
    if _ONEDNN and x.is_cpu and x.dtype == torch.float32 and len(x):
        y = torch.ops.mkldnn._linear_pointwise(x if factor == 1 else x * factor, weight, bias, "none", [], "")
        return y if onto is None else onto.add_(y)
    if onto is not None:
        return onto.addmm_(x, weight.T, alpha=factor)
    if bias is not None:
        return torch.addmm(bias, x, weight.T, alpha=factor)
    return x.new_empty(len(x), len(weight)).addmm_(x, weight.T, beta=0, alpha=factor)


class WeightGradients:
    """Nobody waits for a weight's gradient. So it is computed once the input's is on its way to the next party."""

    def __init__(self) -> None:
        self._pending: deque[tuple[Tensor, Tensor, Tensor, float]] = deque()

    def defer(self, weight: Tensor, gradient: Tensor, x: Tensor, factor: float = 1.0) -> None:
        if weight.requires_grad:
            self._pending.append((weight, gradient, x, factor))

    @torch.no_grad()
    def backward_weights(self) -> None:
        """In the order in which they arose, so the sums do not depend on when this is called."""
        while self._pending:
            weight, gradient, x, factor = self._pending.popleft()
            if x.dtype != weight.dtype:
                change = (gradient.T @ x).float()
                weight.grad = change.mul_(factor) if weight.grad is None else weight.grad.add_(change, alpha=factor)
            elif weight.grad is None:
                weight.grad = torch.empty_like(weight).addmm_(gradient.T, x, beta=0, alpha=factor)
            else:
                weight.grad.addmm_(gradient.T, x, alpha=factor)

    def clear(self) -> None:
        self._pending.clear()


class Projector(NamedTuple):
    # None where the weights are sharded: a module's are then gone again once it has computed.
    deferred: WeightGradients | None
    # Matrices are stored as (in, out).
    transposed: bool
    lora_scale: float

    def __call__(
        self,
        x: Tensor,
        modules: Mapping[str, nn.Module],
        factor: float,
        bias_factor: float,
        dropout: LoraDropout | None,
    ) -> tuple[Tensor, ...]:
        """For each module, by its path: its matmul with `x` times `factor`, and its bias times `bias_factor`."""
        weights: list[Any] = []
        masks = []
        for path, module in modules.items():
            bias = getattr(module, "bias", None)
            adapters = [getattr(module, name, None) for name in ("lora_A", "lora_B")]
            weights += [module.weight, bias if bias is None or bias_factor == 1 else bias * bias_factor]
            weights += [one and one.weight for one in adapters]
            masks.append(keep_mask(dropout, path, x) if dropout and adapters[0] else None)
        projector = self._replace(lora_scale=self.lora_scale / (1 - dropout.rate)) if dropout else self
        if self.deferred is None:
            return tuple(
                projector._plainly(x * factor, mask, *weights[4 * n : 4 * n + 4]) for n, mask in enumerate(masks)
            )
        flat_masks = [mask.flatten(0, -2) for mask in masks if mask is not None]
        outputs = _Matmuls.apply(projector, factor, flat_masks, x.reshape(-1, x.shape[-1]), *weights)
        return tuple(y.view(*x.shape[:-1], y.shape[1]) for y in outputs)

    def matrix(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        """As (out, in). It is cast for each use, so that no micro-batch in flight keeps a copy."""
        matrix = weight.widened(dtype, briefly=True) if isinstance(weight, Quantised) else weight.to(dtype)
        return matrix.T if self.transposed else matrix

    def input_gradient(self, gradient: Tensor, weight: Tensor, factor: float, onto: Tensor | None) -> Tensor:
        """A gradient survives rounding to 8 bits. An activation does not: a few of its channels dwarf the others."""
        if not (isinstance(weight, Quantised) and weight.multiplies_in_int8):
            return linear(gradient, self.matrix(weight, gradient.dtype).T, None, factor, onto)
        product = weight.codes.multiply(gradient, self.transposed)
        product = (product if factor == 1 else product.mul_(factor)).to(gradient.dtype)
        return product if onto is None else onto.add_(product)

    def _plainly(
        self, x: Tensor, mask: Tensor | None, weight: Tensor, bias: Tensor | None, down: Tensor | None, up: Tensor
    ) -> Tensor:
        y = F.linear(x, (weight.T if self.transposed else weight).to(_compute_type(x)), bias)
        if down is None:
            return y
        return y + F.linear(F.linear(x if mask is None else x * mask, down) * self.lora_scale, up)


class _Matmuls(torch.autograd.Function):
    """Of one input with several modules, each given as its weight, its bias and its two adapters, or None for those.

    Under dropout, there is a mask of the input for each module that has adapters.
    """

    @staticmethod
    def forward(
        context: Any, projector: Projector, factor: float, masks: list[Tensor], x: Tensor, *weights: Any
    ) -> tuple[Tensor, ...]:
        dtype = _compute_type(x)
        x, outputs = x.to(dtype), []
        downs = [down for down in weights[2::4] if down is not None]
        with torch.autocast(x.device.type, enabled=False):
            joined = torch.cat(downs).to(dtype) * (factor * projector.lora_scale) if downs else None
            lows = () if joined is None else _first_halves(x, joined, len(downs[0]), masks)
            remaining = iter(lows)
            for at in range(0, len(weights), 4):
                weight, bias, _, up = weights[at : at + 4]
                y = linear(x, projector.matrix(weight, dtype), None if bias is None else bias.to(dtype), factor)
                outputs.append(y if up is None else y.addmm_(next(remaining), up.to(dtype).T))
        # A frozen matrix with no adapter needs no input for its backward.
        needs_x = downs or any(one.requires_grad for one in weights[::4])
        context.save_for_backward(x if needs_x else None, joined, *lows, *masks)
        context.rest = projector, factor, weights, len(lows)
        return tuple(outputs)

    @staticmethod
    def backward(context: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        (x, joined, *saved), (projector, factor, weights, adapted) = context.saved_tensors, context.rest
        lows, masks = saved[:adapted], saved[adapted:]
        found: list[Tensor | None] = [None] * len(weights)
        onward, of_lows, wants_onward = None, dict[int, Tensor](), context.needs_input_grad[3]
        for at, gradient in zip(range(0, len(weights), 4), outer, strict=True):
            weight, _, _, up = weights[at : at + 4]
            projector.deferred.defer(weight, *((x, gradient) if projector.transposed else (gradient, x)), factor)
            if wants_onward:
                onward = projector.input_gradient(gradient, weight, factor, onward)
            if context.needs_input_grad[4 + at + 1]:
                found[at + 1] = gradient.sum(0)
            if up is not None:
                found[at + 3] = (lows[len(of_lows)].T @ gradient).T
                of_lows[at + 2] = gradient @ up.to(gradient.dtype)
        if masks:
            for (at, of_low), down, mask in zip(of_lows.items(), joined.chunk(adapted), masks, strict=True):
                found[at] = (of_low.T @ (x * mask)) * (factor * projector.lora_scale)
                onward = None if onward is None else onward.addcmul_(of_low @ down, mask)
        elif of_lows:
            of_low = torch.cat(list(of_lows.values()), 1)
            for at, of_down in zip(of_lows, (of_low.T @ x).chunk(len(of_lows)), strict=True):
                found[at] = of_down * (factor * projector.lora_scale)
            onward = None if onward is None else onward.addmm_(of_low, joined)
        return None, None, None, onward, *found


def _first_halves(x: Tensor, joined: Tensor, rank: int, masks: list[Tensor]) -> Sequence[Tensor]:
    """Of all the adapters, whose first matrices are `joined`. Without dropout they are one matmul."""
    if masks:
        return [(x * mask) @ down.T for mask, down in zip(masks, joined.split(rank), strict=True)]
    return (x @ joined.T).split(rank, 1)


def _compute_type(x: Tensor) -> torch.dtype:
    return torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else x.dtype
