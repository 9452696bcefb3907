"""The weights of a model that was published in bitsandbytes' 4 or 8 bits, as floating tensors."""

import json
import re
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from splitfl.core.errors import InputError
from splitfl.core.imports import import_bitsandbytes

SETTING = "quantization_config"
_KEY = "model.pretrained"
# What is stored beside a matrix's codes, and says how to read them.
_COMPANION = re.compile(r"\.(weight\.(nested_)?(absmax|quant_map)|weight\.quant_state\.\w+|SCB|weight_format)$")
_STATE = ".weight.quant_state."


def kind_of(settings: dict[str, Any]) -> str | None:
    """From a config.json: int8, nf4 or fp4, if the model is quantised."""
    stated = settings.get(SETTING)
    if not stated:
        return None
    if not (stated.get("load_in_4bit") or stated.get("load_in_8bit")):
        method = stated.get("quant_method", "another method")
        raise InputError(
            f"{_KEY}: its weights are quantised with {method!s:.40}, and splitfl reads only bitsandbytes'; name the"
            " model that they were made from, and set frozen_precision"
        )
    return "int8" if stated.get("load_in_8bit") else stated.get("bnb_4bit_quant_type", "fp4")


class QuantisedFiles:
    def __init__(self, names: Iterable[str], read: Callable[[str], np.ndarray], is_transposed: bool) -> None:
        """`read` gives a tensor as it is stored, which is as (out, in) even if the model's own `is_transposed`."""
        self._is_transposed = is_transposed
        self._read, self.companions = read, {name for name in names if _COMPANION.search(name)}
        self._by_matrix: dict[str, list[str]] = {}
        for name in self.companions:
            self._by_matrix.setdefault(_COMPANION.sub(".weight", name), []).append(name)

    def __contains__(self, name: str) -> bool:
        return name in self._by_matrix

    def shape(self, name: str, stored: tuple[int, ...]) -> tuple[int, ...]:
        shape = self._shape(name, stored)
        return shape[::-1] if self._is_transposed else shape

    def read(self, name: str, stored: tuple[int, ...]) -> np.ndarray:
        matrix = self._widened(name, self._shape(name, stored))
        return matrix.T.copy() if self._is_transposed else matrix

    def _shape(self, name: str, stored: tuple[int, ...]) -> tuple[int, ...]:
        """Codes of 4 bits are stored as one column."""
        state = next((other for other in self._by_matrix[name] if _STATE in other), None)
        try:
            return tuple(json.loads(self._read(state).tobytes())["shape"]) if state else stored
        except (ValueError, KeyError, TypeError):
            raise _damaged(name) from None

    def _widened(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        library = import_bitsandbytes(f"{_KEY}: a quantised model").functional
        import torch

        codes = torch.from_numpy(self._read(name).view(np.uint8))
        parts = {other: torch.from_numpy(self._read(other)) for other in self._by_matrix[name]}
        try:
            if (scales := parts.get(name.removesuffix("weight") + "SCB")) is not None:
                return library.int8_vectorwise_dequant(codes.view(torch.int8), scales).numpy()
            state = library.QuantState.from_dict(parts, codes.device)
            # The library's kernel does not look at the sizes.
            if 2 * codes.numel() < np.prod(shape) or state.absmax.numel() * state.blocksize < np.prod(shape):
                raise _damaged(name)
            return library.dequantize_4bit(codes.view(-1, 1), state).float().reshape(shape).numpy()
        except (ValueError, KeyError, TypeError, RuntimeError):
            raise _damaged(name) from None


def _damaged(name: str) -> InputError:
    return InputError(f"{_KEY}: the scales of {name:.200} are missing or do not fit it; download the model again")
