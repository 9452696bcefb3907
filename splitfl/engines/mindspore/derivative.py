"""Differentiates a function of the user's."""

from collections.abc import Callable
from typing import Any

import numpy as np
from mindspore import Tensor, ops

from splitfl.core.errors import InputError
from splitfl.core.tensors import Tensors
from splitfl.engines.mindspore import autograd


def differentiate(
    function: Callable[[Any, dict[str, Any]], Any], values: np.ndarray, constants: Tensors
) -> tuple[np.ndarray, np.ndarray]:
    leaf = Tensor(values)
    with autograd.recording([leaf]):
        result = function(leaf, {name: Tensor(array) for name, array in constants.items()})
    if not (isinstance(result, Tensor) and autograd.is_recorded(result)):
        raise InputError("train.objective should return a MindSpore tensor that it computes from its second argument")
    (gradient,) = autograd.gradients([result], [ops.ones_like(result)], [leaf])
    return result.asnumpy().copy(), gradient.asnumpy().copy()
