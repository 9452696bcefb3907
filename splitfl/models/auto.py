"""A model that transformers builds from its `config.json`: which task it has, and which jobs need one."""

import json
from typing import Any, NamedTuple

from splitfl.core.errors import InputError
from splitfl.job.load import Settings, override
from splitfl.job.schema import CAUSAL_LM, TRANSFORMERS, Config
from splitfl.models import hub_config, timm_resnet
from splitfl.models.hub_model import HubModel
from splitfl.models.resolve import is_built_in
from splitfl.models.upstream import checkpoints_in


class TaskSpec(NamedTuple):
    auto_class: str
    # How the names of such models' classes end.
    endings: tuple[str, ...]
    # What the loss is a mean over.
    unit: str
    has_classes: bool
    # Its name in peft.
    adapter_type: str | None


TASKS = {
    CAUSAL_LM: TaskSpec("AutoModelForCausalLM", ("ForCausalLM", "LMHeadModel"), "tokens", False, "CAUSAL_LM"),
    "seq2seq": TaskSpec(
        "AutoModelForSeq2SeqLM", ("ForConditionalGeneration", "MTModel"), "tokens", False, "SEQ_2_SEQ_LM"
    ),
    "text-classification": TaskSpec(
        "AutoModelForSequenceClassification", ("ForSequenceClassification",), "rows", True, "SEQ_CLS"
    ),
    "token-classification": TaskSpec(
        "AutoModelForTokenClassification", ("ForTokenClassification",), "tokens", True, "TOKEN_CLS"
    ),
    "image-classification": TaskSpec(
        "AutoModelForImageClassification", ("ForImageClassification",), "rows", True, None
    ),
    "detection": TaskSpec("AutoModelForObjectDetection", ("ForObjectDetection",), "rows", True, None),
}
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
)


class Recipe(NamedTuple):
    """All that the model is built from."""

    # Its config, as JSON.
    settings: str
    task: str
    classes: tuple[str, ...] = ()
    dropout: float = 0.0

    @classmethod
    def of(cls, resolved: Config) -> "Recipe":
        model = resolved.model
        settings = json.dumps(model.hub_settings, sort_keys=True)
        return cls(settings, model.task or CAUSAL_LM, tuple(model.classes or ()), model.dropout)

    @property
    def architecture(self) -> str:
        return f"{json.loads(self.settings).get('model_type')!s:.80}"


def described(config: Config) -> Config:
    """With `model.family: transformers` and a task, if that is what it needs. Only `config.json` is fetched."""
    model = config.model
    is_other = model.task not in (None, CAUSAL_LM)
    if model.is_own or model.is_tabular:
        return config
    if model.family == TRANSFORMERS and not model.pretrained and model.task and model.hub_config:
        return config
    if not model.pretrained and (is_other or model.family == TRANSFORMERS):
        raise InputError(
            f"model.{'task' if is_other else 'family'} needs model.pretrained: a hub id or a folder", public=True
        )
    if not model.pretrained or checkpoints_in(model.pretrained):
        return config
    settings = HubModel(model.pretrained, model.revision, [], described=True, built_in=False).settings
    task = model.task or task_of(settings)
    if task in (None, CAUSAL_LM) and model.family != TRANSFORMERS and is_built_in(settings):
        return config
    if model.family not in (None, TRANSFORMERS):
        raise InputError(f"model.family is {model.family}, which cannot run {model.pretrained} so; remove model.family")
    if settings.get("quantization_config"):
        raise InputError(
            "model.pretrained: quantised weights are not supported; name the model that they were made from"
        )
    if task is None and settings.get("architectures"):
        raise InputError(
            f"model.pretrained: {settings['architectures']!s:.80} is made for no task that splitfl has;"
            f" set model.task to one of {', '.join(TASKS)}",
            public=True,
        )
    found: Settings = {"model.family": TRANSFORMERS, "model.task": task or CAUSAL_LM}
    return override(config, found | {"model.hub_config": _hub_config(settings, model.options or {}, task)})


def task_of(settings: dict[str, Any]) -> str | None:
    """That which a checkpoint was made for."""
    names = settings.get("architectures")
    name = str(names[0]) if isinstance(names, list) and names else ""
    task = next((task for task, spec in TASKS.items() if name.endswith(spec.endings)), None)
    # A decoder that also takes images has the name of a model with an encoder.
    return CAUSAL_LM if task == "seq2seq" and "text_config" in settings else task


def classes_of(settings: dict[str, Any], task: str) -> list[str]:
    """Those of a checkpoint's own head, if it has one for that task."""
    if task_of(settings) != task:
        return []
    named = {str(key): str(name) for key, name in (settings.get("id2label") or {}).items()}
    return [
        named.get(str(number), f"LABEL_{number}") for number in range(len(named) or settings.get("num_labels") or 2)
    ]


def _hub_config(settings: dict[str, Any], given: dict[str, Any], task: str | None) -> dict[str, Any]:
    """`given` is `model.options`. A provider builds from it, so it can change no size, and name nothing to fetch."""
    found = timm_resnet.without_timm({key: value for key, value in settings.items() if key not in _PASSED_OVER})
    if (
        task == "text-classification"
        and found.get("pad_token_id") is None
        and (end := found.get("eos_token_id")) is not None
    ):
        found["pad_token_id"] = end[0] if isinstance(end, list) else end  # A decoder finds a text's end by its padding.
    for key, value in given.items():
        if not (isinstance(value, bool | float) and type(found.get(key)) in (bool, float)):
            raise InputError(
                f"model.options.{key:.80}: it can change only a switch or a fraction that {hub_config.FILE} has",
                public=True,
            )
    return found
