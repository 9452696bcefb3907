"""Differentiates a function of the user's."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from splitfl.core.errors import InputError
from splitfl.core.tensors import Tensors
from splitfl.engines.torch.device import to_array


@torch.enable_grad()
def differentiate(
    function: Callable[[Any, dict[str, Any]], Any], values: np.ndarray, constants: Tensors
) -> tuple[np.ndarray, np.ndarray]:
    leaf = torch.from_numpy(values).requires_grad_()
    result = function(leaf, {name: torch.from_numpy(array) for name, array in constants.items()})
    if not (isinstance(result, torch.Tensor) and result.requires_grad):
        raise InputError("train.objective should return a torch tensor that it computes from its second argument")
    (gradient,) = torch.autograd.grad(result.sum(), leaf, materialize_grads=True)
    return to_array(result), to_array(gradient)
