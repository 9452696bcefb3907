# An overlay: all three parties on PyTorch.
parties:
  embedding: {engine: torch}
  backbone: {engine: torch}
  head: {engine: torch}
