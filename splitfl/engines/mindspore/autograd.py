"""Backward passes in any order. MindSpore's private interface is used only here and in `randomness.py`.

`mindspore.vjp` unwinds last-in-first-out only, and leaks a forward whose backward never runs. A pipeline needs
first-in-first-out, and a recovery abandons forwards.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from mindspore import Tensor
from mindspore._c_expression import run_backward
from mindspore.common.api import _pynative_executor


@contextmanager
def recording(leaves: Iterable[Tensor], really: bool = True) -> Iterator[None]:
    for leaf in leaves:
        leaf._requires_grad = True
    _pynative_executor.set_grad_flag(really)
    try:
        yield
    finally:
        _pynative_executor.set_grad_flag(False)


def is_recorded(tensor: Tensor) -> bool:
    return tensor._requires_grad


def gradients(outputs: Sequence[Tensor], seeds: Sequence[Tensor], leaves: Sequence[Tensor]) -> Sequence[Tensor]:
    """Frees what the forward kept."""
    return run_backward(tuple(outputs), tuple(seeds), False, False, tuple(leaves), True, accumulate_grad=False)
