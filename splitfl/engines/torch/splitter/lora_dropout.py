"""LoRA's dropout in peft's layers. peft's own draws a micro-batch at once, so it depends on how a batch is cut."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch import Tensor, nn

from splitfl.engines.lora_dropout import LoraDropout
from splitfl.engines.torch.lora_dropout import keep_mask

# That of the forward which is running. A block that is recomputed runs in a copy of its first context.
_CURRENT: ContextVar[LoraDropout | None] = ContextVar("lora_dropout", default=None)


class RowDropout(nn.Module):
    def __init__(self, module: str) -> None:
        super().__init__()
        self._module = module

    def forward(self, x: Tensor) -> Tensor:
        if (dropout := current()) is None:
            return x
        return x * keep_mask(dropout, self._module, x) / (1 - dropout.rate)


def current() -> LoraDropout | None:
    return _CURRENT.get()


@contextmanager
def applied(dropout: LoraDropout | None) -> Iterator[None]:
    token = _CURRENT.set(dropout)
    try:
        yield
    finally:
        _CURRENT.reset(token)
