"""The owner's defences."""
