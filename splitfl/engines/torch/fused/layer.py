"""The transformer layer of every built-in family. Its weights have the names that transformers and peft give them."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from splitfl.engines.lora_dropout import LoraDropout
from splitfl.engines.torch.fused import kernels
from splitfl.engines.torch.fused.attention import Attention
from splitfl.engines.torch.matmul import Projector
from splitfl.models.families import family_of
from splitfl.models.spec import Architecture

# x * sigmoid(1.702 x) is silu(1.702 x) / 1.702, and the matmuls on either side take the factors for free.
_FAST_GELU = 1.702
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "fast_gelu": kernels.silu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "gelu": F.gelu,
    "silu": kernels.silu,
    "relu": F.relu,
}
# Keys and values by layer.
Cache = dict[int, tuple[Tensor, Tensor]]


class Norm(nn.Module):
    """With a bias it is a layer norm, and without one an RMS norm."""

    weight: Tensor

    def __init__(self, eps: float) -> None:
        super().__init__()
        self._eps = eps

    def forward(self, x: Tensor) -> Tensor:
        if (bias := getattr(self, "bias", None)) is None:
            return kernels.rms_norm(x, self.weight, self._eps)
        return F.layer_norm(x, self.weight.shape, self.weight, bias, self._eps)


class Layer(nn.Module):
    def __init__(self, model: Architecture, index: int, path: str, project: Projector) -> None:
        super().__init__()
        self._model, self._index, self._project, self._family = model, index, project, family_of(model)
        self._path = path

    def forward(
        self,
        x: Tensor,
        attend: Attention,
        cache: Cache | None = None,
        asking: Tensor | None = None,
        lora_dropout: LoraDropout | None = None,
    ) -> Tensor:
        """With `asking`, this is PanGu's query layer."""
        model, has, through = self._model, self._family.modules, functools.partial(self._through, lora_dropout)
        rate, normed = model.dropout if self.training else 0.0, self._part("norm1")(x)
        if "qkv" in has:
            parts = through(normed, "qkv")[0].chunk(3, -1)
        elif asking is None:
            parts = through(normed, "query", "key", "value")
        else:
            parts = *through(asking, "query"), *through(normed, "key", "value")
        query, key, value = (part.unflatten(-1, (-1, model.head_size)) for part in parts)
        if "query_norm" in has:
            query, key = self._part("query_norm")(query), self._part("key_norm")(key)
        if self._family.rotary:
            query, key = kernels.rotate(query, *attend.rotation), kernels.rotate(key, *attend.rotation)
        query, key, value = (part.transpose(1, 2) for part in (query, key, value))
        if cache is not None:
            if past := cache.get(self._index):
                key, value = torch.cat([past[0], key], 2), torch.cat([past[1], value], 2)
            cache[self._index] = key, value
        mixed = attend(query, key, value, rate, model.window(self._index)).transpose(1, 2).flatten(2)
        rate *= not self._family.rotary  # Those families drop attention weights alone.
        x = x + F.dropout(through(mixed, "output")[0], rate)
        return x + F.dropout(self._feed_forward(self._part("norm2")(x), through), rate)

    def _feed_forward(self, x: Tensor, through: Callable[..., tuple[Tensor, ...]]) -> Tensor:
        name = self._model.activation
        if "gate" in self._family.modules:
            gate, up = through(x, "gate", "up")
            if name == "fast_gelu":
                return through(F.silu(gate * _FAST_GELU) * up, "down", factor=1 / _FAST_GELU)[0]
            inner = kernels.swiglu(gate, up) if name == "silu" else _ACTIVATIONS[name](gate) * up
            return through(inner, "down")[0]
        factor = _FAST_GELU if name == "fast_gelu" else 1.0
        inner = _ACTIVATIONS[name](through(x, "up", factor=factor, scales_bias=True)[0])
        return through(inner, "down", factor=1 / factor)[0]

    def _part(self, kind: str) -> nn.Module:
        return self.get_submodule(self._family.modules[kind])

    def _through(
        self, dropout: LoraDropout | None, x: Tensor, *kinds: str, factor: float = 1.0, scales_bias: bool = False
    ) -> tuple[Tensor, ...]:
        modules = {f"{self._path}.{self._family.modules[kind]}": self._part(kind) for kind in kinds}
        return self._project(x, modules, factor, factor if scales_bias else 1.0, dropout)
