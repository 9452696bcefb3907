"""Where a stage's weights are. Here they are whole, in one process; `sharding.py` divides them among several."""

from torch import Tensor


class Placement:
    def local(self, tensor: Tensor) -> Tensor:
        """This rank's part, in place."""
        return tensor

    def whole(self, tensor: Tensor) -> Tensor:
        return tensor

    def fill(self, target: Tensor, value: Tensor) -> None:
        """`value` is whole."""
        target.copy_(value)

    def agree(self, buffer: Tensor) -> None:
        """Gives it rank 0's values."""

    def prepare_backward(self, last: bool) -> bool:
        """True if that backward will leave gradients that only a later one adds up across the ranks."""
        return False

    def end_step(self) -> None:
        """Forgets any forward that has had no backward."""
