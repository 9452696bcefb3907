"""Settles a model's sizes from the config, the pretrained weights and the defaults, and refuses impossible ones."""

from pathlib import Path
from typing import Any

from splitfl.core.errors import InputError
from splitfl.job.load import override
from splitfl.job.schema import ACTIVATIONS, TRANSFORMERS, Config
from splitfl.models import config_json
from splitfl.models.families import FAMILIES, family_of
from splitfl.models.model_files import ModelFiles
from splitfl.models.spec import Architecture, Pretrained
from splitfl.models.upstream import UpstreamCheckpoints, checkpoints_in

_DEMO_SIZES = {"hidden_size": 64, "num_layers": 3, "num_heads": 4}
_FAMILY_KEYS = {key for family in FAMILIES.values() for key in family.options}
_ROPE_NUMBERS = {
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}


def open_pretrained(config: Config, companions: list[str], described: bool) -> Pretrained | None:
    """See `ModelFiles` for `companions` and `described`."""
    if config.model.pretrained is None:
        return None
    is_built_in = config.model.family != TRANSFORMERS
    checkpoints = checkpoints_in(config.model.pretrained)
    if checkpoints and is_built_in:
        return UpstreamCheckpoints(Path(config.model.pretrained).expanduser(), checkpoints)
    with_adapter = not config.model.ignores_adapter
    return ModelFiles(config.model.pretrained, config.model.revision, companions, described, is_built_in, with_adapter)


def is_built_in(settings: dict[str, Any]) -> bool:
    """Whether a `config.json` is of one of the families, and uses nothing that their twins on MindSpore lack."""
    try:
        stated = config_json.read(settings)
    except InputError:
        return False
    except (ValueError, KeyError, TypeError, AttributeError):  # Reading it as one says what is wrong.
        return True
    is_scaled_so = str(stated.get("rope_scaling", {}).get("rope_type", "linear")) in _ROPE_NUMBERS
    return is_scaled_so and stated.get("activation", "silu") in ACTIVATIONS


def with_sizes(config: Config, pretrained: Pretrained | None, vocab_size: int | None) -> Config:
    """`config` with its model filled in. `vocab_size` is the tokenizer's, at a party that has one."""
    if config.model.options:
        raise InputError("model.options is for a model of your own, or for model.family: transformers")
    if config.model.classes or config.model.hub_config:
        raise InputError("model.classes and model.hub_config are for a model that transformers builds")
    stated = dict(pretrained.stated) if pretrained else {}
    for key in ("vocab_size", "max_positions"):  # A table that is left out may have another size.
        if config.model.leave_out and getattr(config.model, key):
            stated.pop(key, None)
    for key, value in stated.items():
        if (given := getattr(config.model, key)) not in (None, value):
            raise InputError(
                f"model.{key} is {given}, but the weights in {config.model.pretrained} have {value};"
                f" remove model.{key}, or check model.pretrained"
            )
    if pretrained:
        try:
            config = override(config, {f"model.{key}": value for key, value in stated.items()})
        except InputError as error:
            raise InputError(f"in {config.model.pretrained}, {error}") from None
    sizes: dict[str, Any] = {"family": "pangu"} | config.model.model_dump(exclude_none=True)
    for key, default in _DEMO_SIZES.items():
        if pretrained and key not in sizes:
            raise InputError(
                f"the files in {config.model.pretrained} do not state model.{key};"
                + (" set it" if key == "num_heads" else " set it, or add the checkpoint that is missing there")
            )
        sizes.setdefault(key, default)
    options = FAMILIES[sizes["family"]].options
    if foreign := sorted(sizes.keys() & _FAMILY_KEYS - options.keys()):
        raise InputError(f"model.{foreign[0]} does not apply to {sizes['family']}; remove it", public=True)
    defaults = options | {"ffn_hidden_size": 4 * sizes["hidden_size"]}
    if vocab_size is not None:
        defaults |= {"vocab_size": vocab_size, "max_positions": config.data.seq_length}
    config = override(config, {f"model.{key}": value for key, value in (defaults | sizes).items()})
    if problem := _problem(architecture(config), config):
        raise InputError(problem, public=True)
    return config


def architecture(resolved: Config) -> Architecture:
    others = {"pretrained", "revision", "leave_out", "options", "task", "backbones", "embedding_blocks", "head_blocks"}
    sizes = resolved.model.model_dump(exclude=others | {"adapter_digest"}, exclude_none=True)
    derived = {"num_kv_heads": sizes["num_heads"], "head_size": sizes["hidden_size"] // sizes["num_heads"]}
    if sizes.get("added_tokens") and "vocab_size" in sizes:
        sizes["vocab_size"] = max(sizes["vocab_size"], max(sizes["added_tokens"]) + 1)
    return Architecture(**derived | sizes)


def _problem(model: Architecture, config: Config) -> str | None:
    if model.hidden_size % model.num_heads and (model.family == "llama" or config.model.head_size is None):
        return f"model.hidden_size ({model.hidden_size}) must be a multiple of model.num_heads ({model.num_heads})"
    if model.num_heads % model.num_kv_heads:
        return f"model.num_heads ({model.num_heads}) must be a multiple of model.num_kv_heads ({model.num_kv_heads})"
    if family_of(model).rotary and model.head_size % 2:
        return f"rotary positions need an even model.head_size, not {model.head_size}"
    if 0 < model.max_positions < config.data.seq_length:
        return f"data.seq_length ({config.data.seq_length}) exceeds the model's {model.max_positions} positions"
    if model.rope_scaling:
        kind = str(model.rope_scaling.get("rope_type"))
        if kind not in _ROPE_NUMBERS:
            return f"model.rope_scaling: the rope_type {kind:.40} is not supported, only {' and '.join(_ROPE_NUMBERS)}"
        for key in _ROPE_NUMBERS[kind]:
            number = model.rope_scaling.get(key)
            if not isinstance(number, int | float) or number <= 0:
                return f"model.rope_scaling needs a positive {key}"
    return None
