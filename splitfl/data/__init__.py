"""From the owner's files to batches."""
