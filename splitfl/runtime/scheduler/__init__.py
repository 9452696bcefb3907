"""The scheduler's loop, and its decisions."""
