"""A job's fingerprint: what processes must agree on, as configuration key to JSON text."""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any

from splitfl.core.errors import InputError
from splitfl.job.keys import KEYS, has
from splitfl.job.load import Settings, flatten, override
from splitfl.job.schema import DEFAULT_STEPS, OWN_LOSS, SFT, Config, Model, Trait

Fingerprint = dict[str, str]

# The keys of a model's config.json whose text says how to build it. Any other text may be a path or a class's name.
_ARCHITECTURE = re.compile(
    r"architectures|backbone|out_features|stage_names|__float__|(.*_)?(types?|act|activation|fn|proj|mode|norm)(_.*)?"
)


def job_fingerprint(config: Config, resolved: bool = False) -> Fingerprint:
    """The keys that the schema marks as shared. An unset key of the model is in it once it is `resolved`.

    A key that this process leaves to another is not in its fingerprint.
    """
    shared = config.shared()
    # A defence is one entry, so that one which is absent differs from one which is there.
    defences = {f"privacy.{key}": value for key, value in shared.pop("privacy").items()}
    settings = flatten(shared) | defences
    if config.by_columns:
        settings |= {"owners": _shares_of_columns(config), "data.eval_fraction": config.data.eval_fraction}
    else:
        settings["owners"] = config.owners and sorted(config.owners)
    settings["model.pretrained"] = "set" if config.model.pretrained else "unset"
    if config.train.beta == config.train.usual_beta and "train.objective" not in config.origins.pending:
        settings["train.beta"] = None
    if config.train.has_own_loss:
        settings["train.objective"] = OWN_LOSS
    elif config.train.objective == SFT:
        settings["train.objective"] = None
    if config.model.ignores_adapter:
        settings["model.adapter_digest"] = None
    settings["model.hub_config"] = architecture_in(config.model.hub_config)
    settings["optimizer.weight_decay"] = config.optimizer.decay
    if config.train.steps is None and config.train.epochs is None:
        settings["train.steps"] = DEFAULT_STEPS
    return {
        key: json.dumps(value, sort_keys=True)
        for key, value in settings.items()
        if key not in config.origins.pending
        if value is not None or not key.startswith("model.") or (resolved and not has(key, Trait.FROM_DATA))
    }


def architecture_in(settings: Any) -> Any:
    """A model's config.json, with its numbers and switches, and with no text but that which its layers depend on."""
    if not isinstance(settings, dict):
        return settings
    kept = {}
    for key, value in settings.items():
        if isinstance(value, dict):
            if "label" not in key:  # In label2id, the keys are the classes' names.
                kept[key] = architecture_in(value)
        elif _ARCHITECTURE.fullmatch(key) or not _has_text(value):
            kept[key] = value
    return kept


def _has_text(value: Any) -> bool:
    return any(map(_has_text, value)) if isinstance(value, list) else isinstance(value, str | dict)


def _shares_of_columns(config: Config) -> dict[str, dict[str, list[str]]]:
    """Who has the labels, and who has no features, without the name of any column."""
    return {
        name: ({"labels": ["labels"]} if owner.labels else {}) | ({"features": []} if owner.features == [] else {})
        for name, owner in (config.owners or {}).items()
    }


def topology_fingerprint(fingerprint: Mapping[str, str]) -> Fingerprint:
    """The part that settles which processes the job has."""
    return {key: value for key, value in fingerprint.items() if has(key, Trait.TOPOLOGY)}


def adopted(config: Config, theirs: Mapping[str, str], keys: Collection[str]) -> Config:
    """With their values for those of `keys` that it has left to another process."""
    wanted = [key for key in keys if key in config.origins.pending and key in theirs]
    return override(config, settings_in({key: theirs[key] for key in wanted}))


def model_settings(job: Mapping[str, str]) -> Settings:
    """The model as the parties together resolved it."""
    keys = [f"model.{name}" for name in Model.model_fields if name not in ("pretrained", "revision")]
    return settings_in({key: job[key] for key in keys if key in job})


def settings_in(fingerprint: Mapping[str, str]) -> Settings:
    try:
        return {key: json.loads(value) for key, value in fingerprint.items()}
    except (ValueError, RecursionError):
        raise InputError("the job's description of the model is not JSON", public=True) from None


def first_difference(ours: Mapping[str, str], theirs: Mapping[str, str]) -> str | None:
    return next((key for key, value in ours.items() if key in theirs and theirs[key] != value), None)


def difference(key: str, *values: tuple[str, str]) -> str:
    """Each of `values` is a process's name, and its value."""
    stated = " but ".join(f"{value:.80} at the {name:.80}" for name, value in values)
    return f"the jobs differ: {key} is {stated}; give every process the same job"


def agree(fingerprints: Mapping[str, Mapping[str, str]]) -> Fingerprint:
    """The union of what the processes know of the job, if no two of them differ."""
    merged: Fingerprint = {}
    source: dict[str, str] = {}
    for name, stated in fingerprints.items():
        fingerprint = {key: stated[key] for key in KEYS if key in stated}
        if key := first_difference(merged, fingerprint):
            raise InputError(difference(key, (source[key], merged[key]), (name, fingerprint[key])), public=True)
        merged |= fingerprint
        source |= dict.fromkeys(fingerprint, name)
    return merged


def check_continuation(stored: Mapping[str, str], fingerprint: Mapping[str, str]) -> None:
    fixed = {key: value for key, value in stored.items() if not has(key, Trait.ADJUSTABLE)}
    before, after = (settings_in({"owners": one["owners"]})["owners"] or [None] for one in (stored, fingerprint))
    may_go_on = before == after if isinstance(before, dict) else set(before) & set(after)
    if key := first_difference(fixed, fingerprint) if may_go_on else "owners":
        raise InputError(
            f"this run was started with {key} = {stored[key]}, not {fingerprint[key]:.80};"
            " restore that value to continue it, or choose another --out",
            public=True,
        )
