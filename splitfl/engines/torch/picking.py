"""Picks the next tokens of many texts on a device, so that their logits need not be copied to the host."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from splitfl.core.tensors import HIDDEN, PREDICTED
from splitfl.engines.picking import NO_TOKEN, Pick
from splitfl.engines.torch.device import Device

# The likeliest token's weight. Weights are whole numbers, whose sums do not depend on a GPU's order of adding.
_UNIT = 2**40


def picked(logits: Tensor, picks: Sequence[Pick | None], device: Device) -> dict[str, Tensor]:
    """The tokens of the rows that have a pick, and the logits of the others."""
    has_pick = np.array([how is not None for how in picks])
    own, others = (logits[device.tensor(np.flatnonzero(rows))] for rows in (has_pick, ~has_pick))
    hows = [how for how in picks if how is not None]
    tokens = _drawn(own, hows, device) if any(how.temperature for how in hows) else own.argmax(1)
    return {PREDICTED: torch.where(own.isfinite().all(1), tokens, NO_TOKEN), HIDDEN: others}


def _drawn(logits: Tensor, picks: list[Pick], device: Device) -> Tensor:
    """As `splitfl.engines.picking.pick` does for each row."""
    temperature, draw, top_k, top_p = device.tensor(np.array(picks, np.float64)).T[:, :, None]
    shifted = logits.double() - logits.amax(1, keepdim=True)
    weights = (torch.exp(shifted / temperature) * _UNIT).long()
    if not any(how.top_k or how.top_p < 1 for how in picks):
        tokens = _place_of(draw, weights)
    else:
        order = logits.argsort(dim=1, descending=True, stable=True)
        ranks = torch.arange(logits.shape[1], device=logits.device)
        ranked = weights.gather(1, order) * ((ranks < top_k) | (top_k == 0))
        among_the_top = _place_of(draw, torch.zeros_like(ranked).scatter_(1, order, ranked))
        masses = ranked.cumsum(1)
        nucleus = ranked * (masses - ranked < top_p * masses[:, -1:])
        tokens = torch.where(top_p < 1, order.gather(1, _place_of(draw, nucleus)), among_the_top)
    return torch.where(temperature > 0, tokens, logits.argmax(1, keepdim=True))[:, 0]


def _place_of(draw: Tensor, weights: Tensor) -> Tensor:
    masses = weights.cumsum(1)
    return (masses <= (draw * masses[:, -1:]).long()).sum(1, keepdim=True).clamp_max(weights.shape[1] - 1)
