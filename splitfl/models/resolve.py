"""Settles a model's sizes from the config, the pretrained weights and the defaults, and refuses impossible ones."""

from pathlib import Path
from typing import Any

from splitfl.config.load import override
from splitfl.config.schema import Config
from splitfl.errors import InputError
from splitfl.models import exported
from splitfl.models.spec import Architecture, Pretrained
from splitfl.models.upstream import UpstreamCheckpoints

_DEMO_SIZES = {"hidden_size": 64, "num_layers": 3, "num_heads": 4}


def open_pretrained(config: Config) -> Pretrained | None:
    if config.model.pretrained is None:
        return None
    folder = Path(config.model.pretrained).expanduser()
    if checkpoints := sorted(folder.glob("*.[cC][kK][pP][tT]")):
        return UpstreamCheckpoints(folder, checkpoints)
    if (folder / exported.WEIGHTS).exists():
        return exported.Exported(folder)
    raise InputError(f"model.pretrained: {folder} is not a folder with .ckpt files or a {exported.WEIGHTS}")


def resolve(config: Config, pretrained: Pretrained | None, vocab_size: int | None) -> Config:
    """`config` with its model filled in. `vocab_size` is the tokenizer's, at a party that has one."""
    sizes: dict[str, Any] = config.model.model_dump(exclude_none=True)
    for key, value in (pretrained.stated if pretrained else {}).items():
        if sizes.setdefault(key, value) != value:
            raise InputError(
                f"model.{key} is {sizes[key]}, but the weights in {config.model.pretrained} have {value};"
                f" remove model.{key}, or check model.pretrained"
            )
    for key, default in _DEMO_SIZES.items():
        if pretrained and key not in sizes:
            raise InputError(
                f"the files in {config.model.pretrained} do not state model.{key};"
                + (" set it" if key == "num_heads" else " set it, or add the checkpoint that is missing there")
            )
        sizes.setdefault(key, default)
    defaults = {"family": "pangu", "activation": "fast_gelu", "ffn_hidden_size": 4 * sizes["hidden_size"]}
    if vocab_size is not None:
        defaults |= {"vocab_size": vocab_size, "max_positions": config.data.seq_length}
    config = override(config, {f"model.{key}": value for key, value in (defaults | sizes).items()})
    _check(architecture(config), config.data.seq_length)
    return config


def architecture(resolved: Config) -> Architecture:
    sizes: dict[str, Any] = {"vocab_size": 0, "max_positions": 0}
    return Architecture(**sizes | resolved.model.model_dump(exclude={"pretrained"}, exclude_none=True))


def _check(model: Architecture, seq_length: int) -> None:
    if model.hidden_size % model.num_heads:
        problem = f"model.hidden_size ({model.hidden_size}) must be a multiple of model.num_heads ({model.num_heads})"
    elif model.num_layers < (least := model.embedding_blocks + model.head_blocks + 2):
        problem = (
            f"model.num_layers ({model.num_layers}) leaves the backbone no block: with the query layer,"
            f" model.embedding_blocks and model.head_blocks, it must be at least {least}"
        )
    elif 0 < model.max_positions < seq_length:
        problem = f"data.seq_length ({seq_length}) exceeds the model's {model.max_positions} positions"
    else:
        return
    raise InputError(problem, public=True)
