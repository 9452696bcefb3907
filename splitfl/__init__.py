"""Split-learning training runtime."""

from typing import TYPE_CHECKING

from splitfl.core.errors import InputError, RunError, SplitflError

if TYPE_CHECKING:
    from splitfl.api import Run, train

__all__ = ["InputError", "Run", "RunError", "SplitflError", "train"]
__version__ = "0.3.0"


def __getattr__(name: str) -> object:
    """On first use, so that the command line can set its environment before gRPC is imported."""
    if name not in __all__:
        raise AttributeError(f"module 'splitfl' has no attribute '{name}'")
    from splitfl import api

    return getattr(api, name)
