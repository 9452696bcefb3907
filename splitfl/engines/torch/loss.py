"""Cross-entropy over a vocabulary, a few tokens at a time. Each chunk's logits turn into their gradient in place."""

import math
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from splitfl.core.tensors import LABELS, WEIGHTS, Tensors
from splitfl.engines.stage import AnswerLoss, StageSpec, loss_chunks
from splitfl.engines.torch.device import Device, to_array
from splitfl.engines.torch.matmul import linear

# What a model does to some tokens' products with its table to make them logits, such as adding a bias or capping them.
Finish = Callable[[Tensor], Tensor]
# Autograd keeps several copies of what a `Finish` is given. Of this part of a chunk, they are less than one chunk.
_FINISHED_PARTS = 32
# So many logits in FP32 stay in a CPU's cache through the passes over them.
_CACHED_LOGITS = 1 << 19


def head_loss(
    loss: AnswerLoss | None,
    hidden: Tensor,
    table: Tensor,
    inputs: Tensors,
    device: Device,
    spec: StageSpec,
    finish: Finish | None = None,
) -> tuple[Tensor, Tensor]:
    """As `cross_entropy`, or with that loss in its place."""
    if not loss:
        return cross_entropy(hidden, table, inputs, device, spec, finish)
    if loss.takes_logits:
        return _of_logits(loss, hidden, table, device.tensor(np.flatnonzero(inputs[WEIGHTS])), device, finish)
    # A token's gradient is in proportion to its weight. So unless a weight's gradient sums them, one pass is enough.
    training, sums_tokens = torch.is_grad_enabled(), table.requires_grad or finish is not None
    with torch.set_grad_enabled(training and not sums_tokens):
        cross_entropies, onward = cross_entropy(hidden, table, inputs, device, spec, finish)
    losses, weights = loss.weigh(to_array(cross_entropies), inputs[WEIGHTS])
    if training and sums_tokens:
        _, onward = cross_entropy(hidden, table, inputs | {WEIGHTS: weights}, device, spec, finish)
    elif training:
        onward = onward * device.tensor(weights)[..., None]
    return device.tensor(losses), onward


def _of_logits(
    loss: AnswerLoss, hidden: Tensor, table: Tensor, counted: Tensor, device: Device, finish: Finish | None
) -> tuple[Tensor, Tensor]:
    leaf = hidden.detach().requires_grad_()
    products = F.linear(leaf.flatten(0, 1)[counted].to(device.dtype), table.to(device.dtype)).float()
    logits = finish(products) if finish else products
    losses, gradient = loss.function(to_array(logits))
    if logits.requires_grad:
        logits.backward(device.tensor(gradient).to(logits.dtype))
    return device.tensor(losses), torch.zeros_like(hidden) if leaf.grad is None else leaf.grad


def cross_entropy(
    hidden: Tensor, table: Tensor, inputs: Tensors, device: Device, spec: StageSpec, finish: Finish | None = None
) -> tuple[Tensor, Tensor]:
    """The losses of the tokens that have a weight, and in training the gradient of `hidden`.

    The table's gradient is accumulated, as is that of any weight which `finish` uses.
    """
    labels, shares = device.tensor(inputs[LABELS]).flatten().long(), device.tensor(inputs[WEIGHTS]).flatten()
    x, dtype, training = hidden.detach().flatten(0, 1), device.dtype, torch.is_grad_enabled()
    losses, onward = torch.zeros_like(shares), torch.zeros_like(x)
    counted, cast = device.tensor(np.flatnonzero(inputs[WEIGHTS])), table.detach().to(dtype)
    if training and table.requires_grad and table.grad is None:
        table.grad = torch.zeros_like(table)
    for chunk in loss_chunks(len(counted), spec):
        if chunk.start:  # Frees the last chunk's logits.
            device.deferred.backward_weights()
        places = counted[chunk]
        piece = x[places].to(dtype)
        products = linear(piece, cast)
        losses[places] = _losses_in_parts(products, labels[places], shares[places], finish)
        if training:
            onward[places] = linear(products, cast.T).to(x.dtype)
            device.deferred.defer(table, products, piece)
        del products  # Or it would still be there beside the next chunk's.
    return losses.view(hidden.shape[:2]), onward.view(hidden.shape)


def _losses(logits: Tensor, labels: Tensor, shares: Tensor) -> Tensor:
    """In training, it leaves their gradient in `logits`."""
    picks = torch.arange(len(labels), device=labels.device), labels
    logits -= logits.amax(1, keepdim=True)
    chosen = logits[picks]
    totals = logits.exp_().sum(1)
    if torch.is_grad_enabled():
        logits[picks] -= totals
        logits.mul_((shares / totals)[:, None])
    return totals.log() - chosen


def _losses_in_parts(products: Tensor, labels: Tensor, shares: Tensor, finish: Finish | None) -> Tensor:
    """In training, it leaves their gradient in `products`."""
    losses, training = torch.empty_like(shares), torch.is_grad_enabled()
    size = math.ceil(len(products) / _FINISHED_PARTS) if finish else len(products)
    if products.is_cpu:
        size = min(size, math.ceil(_CACHED_LOGITS / products.shape[1]))
    for start in range(0, len(products), size):
        part = slice(start, start + size)
        gradient = products[part].float()
        if finish:
            leaf = gradient.detach().requires_grad_()
            logits = finish(leaf)
            gradient = logits.detach().to(torch.float32, copy=True)
        losses[part] = _losses(gradient, labels[part], shares[part])
        if training and finish:
            logits.backward(gradient)
            assert leaf.grad is not None
            gradient = leaf.grad
        if training:
            products[part] = gradient
    return losses
