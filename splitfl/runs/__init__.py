"""A run's folder: its checkpoints, and what reads them."""
