"""DP-SGD: its sampling, its noise and its accountant."""
