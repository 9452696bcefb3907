"""Runs a language model without computing its logits, so that the chunked loss can compute them a few at a time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from splitfl.core.tensors import HIDDEN, LOSSES
from splitfl.engines.torch.loss import Finish
from splitfl.engines.torch.splitter import blocks
from splitfl.engines.torch.splitter.objectives import Given
from splitfl.engines.torch.splitter.unknown import NotHeld, Unknown, known


class _Recorded(Unknown):
    """Stands for the output layer's products, or for what the model has made of them. `replay` makes that again."""

    replay: Finish

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if operator._schema.is_mutable:
            raise NotHeld(frozenset({"the logits"}))
        shaped = super().__torch_dispatch__(operator, types, args, kwargs)
        result = cls(shaped.shape, shaped.dtype, shaped.device)
        result.replay = lambda x: operator(*tree_map_only(cls, lambda one: one.replay(x), args), **kwargs)
        return result


class OutputLayer:
    """It knows no architecture: the model's own code shows what follows the last matmul. `check.py` tries it out."""

    def __init__(self, model: Any) -> None:
        self._layer = model.get_output_embeddings()
        if type(self._layer) is not nn.Linear:
            raise TypeError("the output layer is not a linear one")
        # As the last run has shown it. None: the products are the logits.
        self.finish: Finish | None = None

    @property
    def table(self) -> Tensor:
        return self._layer.weight

    def run_without(self, call: Callable[[], Any]) -> Given:
        """`call` runs the model. Gives this layer's input, and what the model adds to each token's cross-entropy."""
        inputs, device = list[Tensor](), self.table.device
        products = _Recorded((1, 1, len(self.table)), torch.float32, device)
        products.replay = lambda x: x[None]

        def stand_in(x: Tensor) -> Tensor:
            inputs.append(known(x))
            return products if self._layer.bias is None else products + self._layer.bias

        with blocks.forward_replaced(self._layer, stand_in):
            output = call()
        (hidden,), replay = inputs, output.logits.replay
        self.finish = None if output.logits is products else lambda x: replay(x)[0]
        added = torch.zeros((), device=device) if output.loss is None else known(output.loss)
        return {HIDDEN: hidden, LOSSES: added.expand(hidden.shape[:2])}
