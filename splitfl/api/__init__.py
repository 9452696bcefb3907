"""The Python API. All that is public is listed in `splitfl.__all__`, and described in docs/python.md."""

from splitfl.api.run import Run
from splitfl.api.training import train

__all__ = ["Run", "train"]
