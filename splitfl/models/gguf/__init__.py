"""Exports a language model as a GGUF file, for llama.cpp and Ollama. Its modules need the extra `gguf`."""

import importlib.util

from splitfl.core.errors import InputError


def require() -> None:
    if not importlib.util.find_spec("gguf"):
        raise InputError("--format gguf needs another library; run: pip install 'splitfl[gguf]'")


def refusal(cause: str) -> InputError:
    return InputError(f"{cause}; export without --format gguf")
