"""Narrow versions of a model, with random weights and all its layers, on which a split can be tried in a moment."""

import copy
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch

from splitfl.engines.torch.splitter import skeleton
from splitfl.models.auto import Recipe

_SMALL, _MAX_PARAMETERS = 3_000_000, 400_000_000
_VOCABULARY, _HEADS, _INNER, _EXPERTS = 320, 2, 32, 8
# The keys of transformers' configs, by what they count.
_LIMITS = {
    r".*vocab(_size.*)?": _VOCABULARY,
    r".*(intermediate_size|intermediate_dim|ffn_dim|ffn_hidden_size|mlp_dim|lora_rank).*": _INNER,
    r"d_ff|dff|n_inner|hidden_dim": _INNER,
    r"(num|n|moe_num|num_local|n_routed|num_routed|zero)_experts?(_num)?": _EXPERTS,
    r"num_experts_per_tok(en)?|(?!index).*top_?k(_experts)?|moe_k": 2,
    r"(n|num|topk|num_expert)_groups?": 1,
}


def versions(recipe: Recipe) -> Iterator[Any]:
    """The smallest first. No one rule narrows every architecture, so a caller takes the first that runs."""
    whole = skeleton.config_of(recipe)
    is_small = _size(recipe, whole) <= _SMALL
    for config in [whole] if is_small else [narrowed(whole, True), narrowed(whole, False), whole]:
        model = None
        with suppress(Exception):  # Whatever the model's own code makes of sizes that do not fit.
            model = (randomised if _size(recipe, config) <= _MAX_PARAMETERS // 8 else _repeating)(recipe, config)
        if model:
            yield model


def randomised(recipe: Recipe, config: Any) -> Any:
    """A weight that starts at 0, as many gates do, would hide what passes through it."""
    with torch.random.fork_rng([]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        model = skeleton.build(recipe, config, empty=False)
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.02)
    return model


def _repeating(recipe: Recipe, config: Any) -> Any:
    """All its blocks share one set of weights, so it takes the memory of one."""
    model, made, draws = skeleton.build(recipe, config), dict[Any, Any](), torch.Generator().manual_seed(0)
    for slot in skeleton.slots(model).values():
        shape = slot.get().shape
        key = re.sub(r"\.\d+\.", ".", slot.name, count=1), shape
        if slot.get().is_meta and key not in made:
            if sum(one.numel() for one in made.values()) + shape.numel() > _MAX_PARAMETERS:
                return None
            is_gain = len(shape) == 1 and slot.attribute == "weight"
            made[key] = torch.nn.Parameter(is_gain + 0.02 * torch.randn(shape, generator=draws))
        slot.put(made.get(key, slot.get()))
    return model


def narrowed(config: Any, hidden_too: bool) -> Any:
    """Attention heads keep their size, on which much else depends, and become fewer."""
    config = copy.deepcopy(config)
    for part in skeleton.parts_of(config):
        values = vars(part)
        width, heads = (values.get(part.attribute_map.get(key, key)) for key in ("hidden_size", "num_attention_heads"))
        for key, value in list(values.items()):
            change = _limited(key, value)
            if hidden_too and isinstance(width, int) and change == value:
                change = _scaled(key, value, width, heads if isinstance(heads, int) else width // 32)
                if value == width != change and values.get("head_dim"):  # Kernels want a round number.
                    change += -change % 8
            values[key] = change
    return config


def _limited(key: str, value: Any) -> Any:
    if isinstance(value, list | tuple):
        is_stages = key in ("hidden_sizes", "depths")
        return [min(one, _INNER if key != "depths" else 99) if is_stages else _limited(key, one) for one in value]
    if type(value) is not int:
        return value
    if re.search(r"(token_id|token_index|padding_idx|_index)$", key) and value >= _VOCABULARY:
        return _VOCABULARY - 1 - value % 32
    return next((min(value, limit) for pattern, limit in _LIMITS.items() if re.fullmatch(pattern, key)), value)


def _scaled(key: str, value: Any, width: int, heads: int) -> Any:
    if type(value) is not int or heads <= _HEADS:
        return value
    if re.search(r"heads?$", key) and not re.search(r"d(im)?_", key):
        return max(1, value * _HEADS // heads)
    is_width = (value % width == 0 and re.search(r"hidden|embd|emb|model|dim$|width", key)) or key.endswith("d_ssm")
    return value * _HEADS // heads if is_width and not re.search(r"position|layers|head_dim", key) else value


def _size(recipe: Recipe, config: Any) -> int:
    return sum(weight.numel() for weight in skeleton.build(recipe, config).parameters())
