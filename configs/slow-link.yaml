# An overlay: a tenth of the bytes, for 1% to 2.5% in perplexity. docs/benchmarks.md has the measurements.
wire:
  activations: entropy:4.3
  gradients: entropy:1.5
