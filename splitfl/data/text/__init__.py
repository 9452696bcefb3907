"""Text for language models: tokenised, packed into rows and cached."""
