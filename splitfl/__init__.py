"""Split-learning training runtime."""

__version__ = "0.1.0"
