"""What every other package uses: errors, tensors, seeds, timing, files and object stores. It knows nothing of jobs."""
