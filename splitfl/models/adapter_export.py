"""A run's LoRA weights as one peft adapter, which includes the adapter that the run started from."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from splitfl.core.errors import InputError
from splitfl.core.tensors import Lazy, Tensors
from splitfl.models.adapter import PREFIX, Adapter, Change
from splitfl.models.adapter_base import is_table
from splitfl.models.partition import LORA_A, LORA_B, is_adapter

_LORA_BIAS = ".lora_B.bias"
_CARRIED_OVER = ("bias", "lora_bias", "trainable_token_indices", "ensure_weight_tying")


class Contents(NamedTuple):
    settings: dict[str, Any]
    # By their names without peft's prefix.
    tensors: Lazy


def joined(first: Adapter, path_of: Callable[[str], str], second: Contents) -> Contents:
    """`second` was trained on the base with `first` merged in. Their factors lie side by side, so their ranks add up.

    Each scale goes into its B, and the result has a scale of 1.
    """
    scale = np.float32(second.settings["lora_alpha"] / max(second.settings["r"], 1))
    tensors = {name: value * scale if name.endswith(LORA_B) else value for name, value in second.tensors.items()}
    trained = {name for name in tensors if not is_adapter(name)}
    for stored, change in first.changes.items():
        path = path_of(stored)
        _check(first, path, change, second)
        # A weight that was trained in full has the first adapter's change in it, under all its tied names.
        if path not in trained and not (is_table(path) and any(map(is_table, trained))):
            _add(tensors, first, path, stored, change)

    ranks = {_module(name): len(value) for name, value in tensors.items() if name.endswith((LORA_A, "_embedding_A"))}
    if first.settings.get("lora_bias"):
        for module in ranks:
            tensors.setdefault(module + _LORA_BIAS, np.zeros(len(tensors[module + LORA_B]), np.float32))
    copied = {*(first.settings.get("modules_to_save") or ()), *(second.settings["modules_to_save"] or ())}
    settings = second.settings | {key: first.settings[key] for key in _CARRIED_OVER if key in first.settings}
    rank = max(ranks.values(), default=1)
    others = {module: own for module, own in ranks.items() if own != rank}
    settings |= {"r": rank, "lora_alpha": rank, "rank_pattern": others, "alpha_pattern": others}
    settings |= {"target_modules": sorted(ranks), "modules_to_save": sorted(copied) or None}
    return Contents(settings, Lazy.of({_wrapped(name, ranks): value for name, value in tensors.items()}))


def _check(first: Adapter, path: str, change: Change, second: Contents) -> None:
    has_tables = any(map(is_table, second.tensors))
    if change.magnitude:
        cause = "uses DoRA"
    elif change.copy and path.removesuffix(".weight") + LORA_A in second.tensors:
        cause = f"replaces {path}, which this run adapts"
    elif has_tables and is_table(path) and (change.is_for_one_module or change.rows):
        cause = f"changes {path}, in which this run trained added tokens"
    else:
        return
    raise InputError(
        f"the adapter that this run started from, {first.name}, {cause}, so no one adapter can hold both;"
        " export without --adapter"
    )


def _add(tensors: Tensors, first: Adapter, path: str, stored: str, change: Change) -> None:
    """`stored` is the path by which `first` knows the parameter."""
    module, stored_module = path.rpartition(".")[0], stored.rpartition(".")[0]
    for tensor in change.tensors:
        name = module + tensor.removeprefix(PREFIX).removeprefix(stored_module)
        value = first.tensors[tensor].astype(np.float32)
        if tensor in (change.up, change.shift):
            value *= np.float32(change.scale)
        if name in tensors:
            value = np.concatenate([value, tensors[name]], axis=0 if tensor == change.down else 1)
        tensors[name] = value


def _module(factor: str) -> str:
    return factor.rpartition(".lora_")[0]


def _wrapped(name: str, ranks: dict[str, int]) -> str:
    """peft keeps the parameters of a module that it adapts under `base_layer`."""
    module, _, parameter = name.rpartition(".")
    return f"{module}.base_layer.{parameter}" if module in ranks and parameter in ("weight", "bias") else name
