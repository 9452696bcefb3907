"""The two sides of a narrow cut: from an example's hidden states to a short code, and from that to the next block."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from splitfl.core import seeds
from splitfl.core.errors import RunError
from splitfl.core.tensors import EXTENTS, HIDDEN, IDS, SEGMENTS
from splitfl.engines.torch.splitter import blocks
from splitfl.engines.torch.splitter.objectives import Given

# The pretrained blocks after the cut have never seen such an input, and at full strength they scramble it.
_DAMPING = 0.1


def damp(_: nn.Module, args: tuple, kwargs: dict[str, Any], result: Any) -> Any:
    """A forward hook, by which a block makes only a part of its change to the hidden states."""
    before, (after, *rest) = next(iter(blocks.arguments(args, kwargs).values())), blocks.outputs(result)
    damped = before + _DAMPING * (after - before)
    return (damped, *rest) if isinstance(result, tuple | list) else damped


class NarrowCut(nn.Module):
    def __init__(self, width: int, shape: tuple[int, int], encodes: bool) -> None:
        """`shape` is the tokens and the hidden size that the blocks after the cut get."""
        super().__init__()
        self.shape = shape
        if encodes:
            self.weight = nn.Parameter(torch.empty(width, shape[1], device="meta"))
        # It is fixed, so pretraining at the owner needs no weight that the provider lacks.
        spreading = seeds.Seeded(0).normal((width, shape[1]), "narrow") / width**0.5
        self.register_buffer("spreading", torch.from_numpy(spreading), persistent=False)

    def forward(self, hidden: Tensor, mask: Tensor | None) -> Tensor:
        """A code's numbers have a mean square of 1."""
        weights = torch.ones_like(hidden[..., :1]) if mask is None else mask[..., None].to(hidden.dtype)
        mean = ((hidden * weights).sum(1) / weights.sum(1)).float()
        codes = F.linear(F.layer_norm(mean, mean.shape[1:]), self.weight).float()
        return F.rms_norm(codes, codes.shape[1:])

    def after(self, given: Given, is_next: bool) -> Given:
        """From the cut on, a text is one token long. The party that `is_next` is the one that gets the codes."""
        if given[EXTENTS].shape[1] == 2:
            given = given | {name: given[name][:, :1] for name in (IDS, SEGMENTS) if name in given}
            given[EXTENTS] = torch.ones_like(given[EXTENTS])
        if not is_next:
            return given
        spreading = self.get_buffer("spreading")
        if HIDDEN not in given or given[HIDDEN].shape != (len(given[EXTENTS]), len(spreading)):
            raise RunError("what came over the cut is not a code of privacy.narrow for each row", public=True)
        return given | {HIDDEN: (given[HIDDEN] @ spreading).float()[:, None].expand(-1, *self.shape)}
