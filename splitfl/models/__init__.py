"""What a model is, apart from any engine: sizes, parameters and starting weights."""
