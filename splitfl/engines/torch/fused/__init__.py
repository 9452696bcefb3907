"""Hand-written layers for the common language models, which are faster than transformers' own."""
