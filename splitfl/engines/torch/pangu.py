"""PanGu-alpha's layer, which transformers does not have. It is called as transformers' blocks are."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from splitfl.models.spec import Architecture

_ACTIVATIONS = {
    "fast_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "gelu": F.gelu,
    "silu": F.silu,
    "relu": F.relu,
}


class Layer(nn.Module):
    def __init__(self, model: Architecture, index: int) -> None:
        super().__init__()
        hidden, ffn = model.hidden_size, model.ffn_hidden_size
        self._model, self._index = model, index
        self.norm1, self.norm2 = nn.LayerNorm(hidden, model.norm_eps), nn.LayerNorm(hidden, model.norm_eps)
        self.attention = nn.ModuleDict(
            {name: nn.Linear(hidden, hidden) for name in ("query", "key", "value", "output")}
        )
        self.ffn = nn.ModuleDict({"up": nn.Linear(hidden, ffn), "down": nn.Linear(ffn, hidden)})

    def forward(
        self, x: Tensor, attention_mask: Tensor | None, cache: Any = None, asking: Tensor | None = None
    ) -> Tensor:
        """Without a mask, attention is causal. With `asking`, this is the query layer."""
        rate, normed = self._model.dropout if self.training else 0.0, self.norm1(x)
        sources = {"query": normed if asking is None else asking, "key": normed, "value": normed}
        query, key, value = (
            self.attention[name](source).unflatten(-1, (self._model.num_heads, -1)).transpose(1, 2)
            for name, source in sources.items()
        )
        if cache is not None:
            key, value = cache.update(key, value, self._index)
        mixed = F.scaled_dot_product_attention(query, key, value, attention_mask, rate, attention_mask is None)
        x = x + F.dropout(self.attention["output"](mixed.transpose(1, 2).flatten(2)), rate)
        inner = _ACTIVATIONS[self._model.activation](self.ffn["up"](self.norm2(x)))
        return x + F.dropout(self.ffn["down"](inner), rate)
