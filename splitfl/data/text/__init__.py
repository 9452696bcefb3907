"""Text: packed into cached rows for language models, and labelled examples for the other tasks."""
