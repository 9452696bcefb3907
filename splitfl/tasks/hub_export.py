"""Writes a model that transformers builds as a folder that it loads: merged, or as a peft adapter."""

import logging
from pathlib import Path
from typing import Any

from splitfl.core.errors import InputError
from splitfl.core.tensors import Lazy
from splitfl.job.schema import CAUSAL_LM, Config
from splitfl.models import export, hub_config
from splitfl.models.auto import TASKS, Recipe
from splitfl.models.export import Destination
from splitfl.models.export_text import text_files
from splitfl.models.slices import is_adapter
from splitfl.tasks import hub_slices

log = logging.getLogger(__name__)


def write_model(destination: Destination, config: Config, weights: Lazy) -> Path:
    from splitfl.engines.torch.splitter.analysis import analyse
    from splitfl.engines.torch.splitter.checkpoints import as_stored

    analysis = analyse(recipe := Recipe.of(config))
    merged = export.merged(weights, config.lora.scale, analysis.transposed.__contains__)
    texts = _texts(destination, config) | {hub_config.FILE: export.as_json(_settings(config, analysis.class_name))}
    return export.write_weights(destination, as_stored(recipe, merged), texts)


def write_narrow(destination: Destination, config: Config, weights: Lazy, adapter: bool) -> Path:
    """Without a config.json, or transformers would load the weights into a model that has no such cut."""
    if adapter:
        raise InputError("peft cannot load a model with privacy.narrow; export without --adapter")
    log.warning("transformers has no model with privacy.narrow, so this export holds the weights alone.")
    return export.write_weights(destination, weights)


def write_adapter(destination: Destination, config: Config, trained: Lazy) -> Path:
    from splitfl.engines.torch.splitter.analysis import analyse

    analysis = analyse(Recipe.of(config))
    trained = trained.only(name for name in trained if is_adapter(name) or not analysis.weights[name].is_buffer)
    whole = [name for name in trained if hub_slices.may_be_new(config, analysis, name)]
    # peft itself saves a whole `classifier`, and fails if it is also told of that module's parts.
    modules = {
        name.partition(".")[0] if analysis.weights[name].is_on_top else name.rpartition(".")[0] for name in whole
    }
    settings = {
        "task_type": TASKS[str(config.model.task)].adapter_type,
        "fan_in_fan_out": bool(analysis.transposed),
        "modules_to_save": sorted(modules) or None,
    }
    return export.write_peft(destination, config, trained, whole, settings, _texts(destination, config))


def _settings(config: Config, class_name: str) -> dict[str, Any]:
    settings: dict[str, Any] = config.model.hub_settings | {"architectures": [class_name], "dtype": "float32"}
    if classes := config.model.classes:
        settings |= {"id2label": dict(enumerate(classes)), "label2id": {name: n for n, name in enumerate(classes)}}
    return settings


def _texts(destination: Destination, config: Config) -> dict[str, str]:
    return text_files(destination.base, config) if config.model.task == CAUSAL_LM else {}
