"""A whole model with no memory behind its weights, and the names of those weights."""

import json
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from accelerate import init_empty_weights
from torch import Tensor, nn

from splitfl.core.errors import InputError
from splitfl.engines.torch import LOCK
from splitfl.models import config_json
from splitfl.models.auto import Recipe

# With these, a config could have transformers fetch and run code.
_CODE_KEYS = re.compile(r"auto_map|custom_pipelines|.*_implementation.*|use_pretrained_backbone")


class Slot(NamedTuple):
    """Where a weight or a stored buffer sits. A tied one has several, and goes by the name of the first."""

    module: nn.Module
    attribute: str
    name: str

    @property
    def is_buffer(self) -> bool:
        return self.attribute in self.module._buffers

    def get(self) -> Tensor:
        return getattr(self.module, self.attribute)

    def put(self, value: Any) -> None:
        (self.module._buffers if self.is_buffer else self.module._parameters)[self.attribute] = value


def slots(model: nn.Module) -> dict[str, Slot]:
    """By path."""
    found, names = {}, dict[int, str]()
    for path, tensor in model.state_dict(keep_vars=True).items():
        parent, _, attribute = path.rpartition(".")
        found[path] = Slot(model.get_submodule(parent), attribute, names.setdefault(id(tensor), path))
    return found


def config_of(recipe: Recipe) -> Any:
    settings = _without_code(json.loads(recipe.settings))
    if settings.get("model_type") not in transformers.CONFIG_MAPPING:
        raise InputError(
            f"model.pretrained: transformers {transformers.__version__} has no architecture"
            f" {settings.get('model_type')!s:.80}; upgrade it. splitfl runs no code that comes with a model",
            public=True,
        )
    if recipe.classes:
        settings |= {"id2label": dict(enumerate(recipe.classes))}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, config_json.FILE).write_text(json.dumps(settings))
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if recipe.vocab_size:
        text = config.get_text_config()
        text.vocab_size = max(text.vocab_size, recipe.vocab_size)
    for part in parts_of(config):
        for key, value in list(vars(part).items()):
            if re.search("dropout|pdrop|layerdrop|drop_path", key) and isinstance(value, float):
                setattr(part, key, recipe.dropout if re.search("dropout|pdrop", key) else 0.0)
    return config


def computed_settings(recipe: Recipe) -> dict[str, Any]:
    """The config with its defaults, as the built model goes by it."""
    with LOCK:
        config = build(recipe).config
    settings = dict(config.to_dict())
    if config._attn_implementation == "sdpa":  # That kernel leaves out a cap of attention's scores.
        settings["attn_logit_softcapping"] = None
    return settings


def parts_of(config: Any) -> Iterator[Any]:
    """It, and the configs within it."""
    yield config
    for value in vars(config).values():
        if isinstance(value, transformers.PreTrainedConfig):
            yield from parts_of(value)


def build(recipe: Recipe, config: Any = None, empty: bool = True) -> Any:
    """In evaluation mode. The buffers that no checkpoint holds, such as rotary frequencies, have their values."""
    config, auto = config or config_of(recipe), getattr(transformers, recipe.auto_model.auto_class)
    if type(config) not in auto._model_mapping:
        raise InputError(f"model.task: transformers has no {recipe.task} for {config.model_type}", public=True)
    if not empty:
        model = auto.from_config(config, dtype=torch.float32, trust_remote_code=False)
    else:
        with init_empty_weights(include_buffers=False):
            model = auto.from_config(config, dtype=torch.float32, trust_remote_code=False)
        model.tie_weights()
    # For some families, transformers ties the output's table anyway, and unties it on finding it in the weights.
    if json.loads(recipe.settings).get("tie_word_embeddings") is False and (output := model.get_output_embeddings()):
        output.weight = nn.Parameter(output.weight.detach().clone())
    return model.eval()


def _without_code(settings: Any) -> Any:
    if not isinstance(settings, dict):
        return settings
    return {key: _without_code(value) for key, value in settings.items() if not _CODE_KEYS.fullmatch(key)}
