"""Exports a model that has a `ModelSpec`, for transformers, merged or as a peft adapter, or as a GGUF file."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from splitfl.core.errors import InputError
from splitfl.core.tensors import Lazy, TensorType
from splitfl.engines import torch as torch_engine
from splitfl.engines.stage import QUANTISED_BITS, quantised_as
from splitfl.job.schema import CAUSAL_LM, Config
from splitfl.job.topology import topology_of
from splitfl.models import built_in, config_json, gguf, partition
from splitfl.models.adapter import HEAD_SETTINGS
from splitfl.models.export import DTYPES, Destination, as_json, built_in_settings, merged, write_adapter, write_weights
from splitfl.models.export_text import text_files
from splitfl.models.spec import ModelSpec
from splitfl.runs.checkpoints.data_state import DataState
from splitfl.tasks.description import analysis_of, describe
from splitfl.tasks.registry import auto_models

log = logging.getLogger(__name__)


def export(destination: Destination, config: Config, weights: Lazy, adapter: bool, _: Mapping[str, DataState]) -> Path:
    if not adapter:
        weights = _as_trained(config, weights)
    if destination.format == "gguf":
        return _export_gguf(destination, config, weights)
    if config.privacy.narrow:
        if adapter:
            raise InputError("peft cannot load a model with privacy.narrow; export without --adapter")
        # With a config.json, transformers would load the weights into a model that has no such cut.
        log.warning("transformers has no model with privacy.narrow, so this export holds the weights alone.")
        return write_weights(destination, weights)
    model, task = describe(config), config.model.task or CAUSAL_LM
    texts = text_files(destination.base, config) if task == CAUSAL_LM else {}
    if adapter:
        return _export_adapter(destination, config, model, weights, texts)
    weights = merged(model, weights, config.lora.scale)
    if model.architecture:
        settings = built_in_settings(destination.base, config, model.architecture)
    else:
        from splitfl.engines.torch.splitter.checkpoints import as_stored

        settings, weights = _transformers_settings(config, model), as_stored(analysis_of(config).recipe, weights)
    settings |= {"dtype": DTYPES[destination.dtype].name}
    return write_weights(destination, weights, texts | {config_json.FILE: as_json(settings)})


def _as_trained(config: Config, weights: Lazy) -> Lazy:
    """The adapters were trained on the rounded values of the quantised matrices, so the export has those."""
    kinds: dict[str, str] = {}
    for party in topology_of(config).parties.values():
        local = config.party(party.name)
        if local.frozen_precision in QUANTISED_BITS:
            parameters = partition.parameters(describe(config), party, config)
            kinds |= {name: kind for name, one in parameters.items() if (kind := quantised_as(local, one))}
    if not kinds:
        return weights
    torch_engine.require("a quantised run is exported by the torch engine, which")
    from splitfl.engines.torch.quantised import as_held

    layout = {name: TensorType("float32", weights.layout[name].shape) for name in kinds}
    return weights | Lazy(layout, lambda name: as_held(weights[name], kinds[name]))


def _export_gguf(destination: Destination, config: Config, weights: Lazy) -> Path:
    if config.privacy.narrow:
        raise gguf.refusal("llama.cpp has no model with privacy.narrow")
    from splitfl.models.gguf import file

    model = describe(config)
    if shape := model.architecture:
        rope = {"rope_type": "default", "rope_theta": shape.rope_theta, **shape.rope_scaling}
        settings = config_json.write(shape) | {"rope_parameters": rope}
    else:
        from splitfl.engines.torch.splitter.skeleton import computed_settings

        settings = computed_settings(analysis_of(config).recipe)
    return file.write(destination, config, settings, merged(model, weights, config.lora.scale))


def _export_adapter(
    destination: Destination, config: Config, model: ModelSpec, weights: Lazy, texts: dict[str, str]
) -> Path:
    kind: dict[str, Any] = {"task_type": auto_models()[config.model.task or CAUSAL_LM].peft_type}
    if model.architecture:
        return write_adapter(destination, config, model, weights, kind, texts, built_in.paths(model).path_of)
    from splitfl.engines.torch.splitter.checkpoints import paths_in

    analysis, settings = analysis_of(config), _transformers_settings(config, model)
    if not kind["task_type"]:
        kind["auto_mapping"] = {"base_model_class": analysis.class_name, "parent_library": "transformers"}
    if config.model.classes:
        head = {key: value for key, value in settings.items() if key in ("id2label", "label2id", "problem_type")}
        texts = texts | {HEAD_SETTINGS: as_json(head)}
    return write_adapter(destination, config, model, weights, kind, texts, paths_in(analysis.recipe).path_of)


def _transformers_settings(config: Config, model: ModelSpec) -> dict[str, Any]:
    analysis, classes = analysis_of(config), config.model.classes
    settings: dict[str, Any] = config.model.transformers_settings | {"architectures": [analysis.class_name]}
    if classes:
        settings |= {"id2label": dict(enumerate(classes)), "label2id": {name: n for n, name in enumerate(classes)}}
    if analysis.recipe.auto_model.problem_type:
        settings["problem_type"] = analysis.recipe.auto_model.problem_type
    if model.added_rows:
        size = {"vocab_size": analysis.recipe.vocab_size}
        settings |= {"text_config": settings["text_config"] | size} if "text_config" in settings else size
    return settings
