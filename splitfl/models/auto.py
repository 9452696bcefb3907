"""A model that transformers builds from its `config.json`: which task it has, and which jobs need one."""

import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from splitfl.core.errors import InputError
from splitfl.job.load import Settings, override
from splitfl.job.schema import CAUSAL_LM, TRANSFORMERS, Config
from splitfl.models import config_json, timm_resnet
from splitfl.models.model_files import ModelFiles
from splitfl.models.resolve import is_built_in
from splitfl.models.upstream import checkpoints_in


class AutoModel(NamedTuple):
    """How transformers builds a task's model."""

    task: str
    auto_class: str
    # How the names of such models' classes end.
    endings: tuple[str, ...]
    peft_type: str | None = None
    # It has a head for the task's labels, where another model writes tokens.
    has_classes: bool = True
    # What it needs beside torch and transformers. The extra that installs them has the task's name.
    libraries: tuple[str, ...] = ()
    # In a config, it tells apart the tasks that share one class.
    problem_type: str | None = None
    # In place of a text classifier's cross-entropy: each row's loss, from torch's logits and labels of one shape.
    losses: Callable[[Any, Any], Any] | None = None

    def is_class_of(self, settings: dict[str, Any]) -> bool:
        names = settings.get("architectures")
        return isinstance(names, list) and bool(names) and str(names[0]).endswith(self.endings)

    def classes_in(self, settings: dict[str, Any]) -> list[str]:
        """Those of a checkpoint's own head, if it has one of this class."""
        if not self.is_class_of(settings):
            return []
        named = {str(key): str(name) for key, name in (settings.get("id2label") or {}).items()}
        count = len(named) or settings.get("num_labels") or 2
        return [named.get(str(number), f"LABEL_{number}") for number in range(count)]


# What a config says of its classes stays with the owner, as `model.classes`.
_CLASS_KEYS = ("id2label", "label2id", "num_labels", "_num_labels")
_PASSED_OVER = (
    *_CLASS_KEYS,
    "problem_type",
    "_name_or_path",
    "transformers_version",
    "auto_map",
    "torch_dtype",
    "dtype",
    "quantization_config",
)


class Recipe(NamedTuple):
    """All that the model is built from."""

    # Its config, as JSON.
    settings: str
    auto_model: AutoModel
    classes: tuple[str, ...] = ()
    dropout: float = 0.0
    # The fewest tokens that it must have rows for.
    vocab_size: int = 0

    @classmethod
    def of(cls, resolved: Config, auto_model: AutoModel) -> "Recipe":
        model = resolved.model
        settings = json.dumps(model.transformers_settings, sort_keys=True)
        tokens = max(model.added_tokens or [-1]) + 1
        return cls(settings, auto_model, tuple(model.classes or ()), model.dropout, tokens)

    @property
    def task(self) -> str:
        return self.auto_model.task

    @property
    def architecture(self) -> str:
        return f"{json.loads(self.settings).get('model_type')!s:.80}"


def described(config: Config, auto_models: Mapping[str, AutoModel]) -> Config:
    """See `tasks.registry.described`."""
    model = config.model
    is_other = model.task not in (None, CAUSAL_LM)
    if model.family == TRANSFORMERS and not model.pretrained and model.task and model.hub_config:
        return config
    if not model.pretrained and (is_other or model.family == TRANSFORMERS):
        raise InputError(
            f"model.{'task' if is_other else 'family'} needs model.pretrained: a hub id or a folder", public=True
        )
    if not model.pretrained or checkpoints_in(model.pretrained):
        return config
    reads_adapter = not model.ignores_adapter
    files = ModelFiles(model.pretrained, model.revision, [], described=True, built_in=False, with_adapter=reads_adapter)
    settings = files.settings
    if reads_adapter:
        config = override(config, {"model.adapter_digest": files.adapter.digest if files.adapter else None})
    task = model.task or _made_for(settings, auto_models)
    if task in (None, CAUSAL_LM) and model.family != TRANSFORMERS and is_built_in(settings):
        return config
    if model.family not in (None, TRANSFORMERS):
        raise InputError(f"model.family is {model.family}, which cannot run {model.pretrained} so; remove model.family")
    if task is None and settings.get("architectures"):
        raise InputError(
            f"model.pretrained: {settings['architectures']!s:.80} is made for no task that splitfl has;"
            f" set model.task to one of {', '.join(auto_models)}",
            public=True,
        )
    auto_model = auto_models[task or CAUSAL_LM]
    found: Settings = {"model.family": TRANSFORMERS, "model.task": auto_model.task}
    return override(config, found | {"model.hub_config": _hub_config(settings, model.options or {}, auto_model)})


def _made_for(settings: dict[str, Any], auto_models: Mapping[str, AutoModel]) -> str | None:
    """The task of a checkpoint. As in transformers, a head with one output regresses unless its config says more."""
    fitting = {one.problem_type: one for one in auto_models.values() if one.is_class_of(settings)}
    if not fitting:
        return None
    problem = settings.get("problem_type")
    if not problem and len(fitting[None].classes_in(settings)) == 1:
        problem = "regression"
    task = fitting.get(str(problem), fitting[None]).task
    # A decoder that also takes images has the name of a model with an encoder.
    return CAUSAL_LM if task == "seq2seq" and "text_config" in settings else task


def _hub_config(settings: dict[str, Any], given: dict[str, Any], auto_model: AutoModel) -> dict[str, Any]:
    """`given` is `model.options`. A provider builds from it, so it can change no size, and name nothing to fetch."""
    found = timm_resnet.without_timm({key: value for key, value in settings.items() if key not in _PASSED_OVER})
    end = found.get("eos_token_id")
    if auto_model.peft_type == "SEQ_CLS" and found.get("pad_token_id") is None and end is not None:
        found["pad_token_id"] = end[0] if isinstance(end, list) else end  # A decoder finds a text's end by its padding.
    for key, value in given.items():
        if not (isinstance(value, bool | float) and type(found.get(key)) in (bool, float)):
            raise InputError(
                f"model.options.{key:.80}: it can change only a switch or a fraction that {config_json.FILE} has",
                public=True,
            )
    return found
