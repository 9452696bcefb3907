"""From the settings that a user gave to the job that runs. Every command that starts or shows a job comes here.

An unset key has the value that the run has kept. In a new run it follows from the pretrained model and the data, if
the job has such a model, and is otherwise the schema's default.
"""

import logging
from collections.abc import Collection, Sequence
from pathlib import Path

from splitfl.data.files import discovery
from splitfl.engines import torch
from splitfl.job import defaults, sums, tabular
from splitfl.job.load import Settings, build, flatten, override, settings_of
from splitfl.job.names import BACKBONE, PARTY_ROLES, PROVIDER, SCHEDULER, role_of
from splitfl.job.schema import CAUSAL_LM, DEFAULT_STEPS, Config
from splitfl.job.topology import Party, topology_of
from splitfl.planning import objectives
from splitfl.planning.fitting import Fitting
from splitfl.runs import kept
from splitfl.tasks.registry import task_of

log = logging.getLogger(__name__)


def settle(
    layers: Sequence[Settings],
    run: Path | None,
    names: Collection[str] | None = None,
    needs_data: bool = True,
    emulates_link: bool = False,
) -> Config:
    """`names` are the processes that this command starts, if not all. Unless it `needs_data`, that may be elsewhere."""
    layers = list(map(_as_given, layers))
    config, stated = draft(layers), stated_in(layers)
    task_of(config)  # Other sites are told the task, so any other text is refused first.
    names = topology_of(config).nodes if names is None else names
    config = override(config, _origins(config, layers, stated))
    earlier = kept.settings(config, run, names) if run else {}
    config = override(config, engines(config, stated) | earlier)
    of_devices = engines(config, stated) | precisions(config, stated)
    config = override(config, of_devices | earlier)
    readers = _readers(config, run, names, needs_data)
    chosen = {} if earlier else objectives.chosen(config, readers, run, names)
    config, pending = override(config, chosen), _hosted(config, stated, "engine") + _hosted(config, stated, "precision")
    if _is_fitted(config):
        fixed = stated | chosen.keys() | (earlier.keys() - set(defaults.SCHEDULE))
        guarded, left = _against_sums(config, fixed, names)
        config, fixed = override(config, guarded), fixed | guarded.keys()
        fitting = Fitting(config, fixed, readers, run)
        chosen |= guarded | fitted(config, fitting, names, earlier, _shares_cores(config, names) and not emulates_link)
        pending += _left_open(stated, fixed, chosen, names) + left
    config = override(override(config, chosen), {"origins.pending": pending})
    if not earlier:
        roles = {*names, *map(role_of, names)}
        chosen |= {key: value for key, value in of_devices.items() if key.split(".")[1] in roles}
    news = {key: value for key, value in chosen.items() if earlier.get(key) != value and key not in pending}
    if news:
        log.info("%s", defaults.described(news))
    return config


def draft(layers: Sequence[Settings]) -> Config:
    """The job before its unset keys are fitted. Its batch has room for any number of micro-batches."""
    roomy = build({"train.batch_size": 2**31 - 1}, *layers)
    if _is_fitted(roomy):
        return build({"train.batch_size": roomy.train.micro_batches}, *layers)
    return build(*layers)


def stated_in(layers: Sequence[Settings]) -> set[str]:
    """The keys that they set, with `privacy.narrow: 64` counting as `privacy.narrow.width`."""
    config = draft(layers)
    beneath = {"train.batch_size", "privacy.labels", *tabular.KEYS} - {key for layer in layers for key in layer}
    stated = flatten(config.model_dump(mode="json", exclude_unset=True)).keys() - beneath
    if config.train.steps is None and config.train.epochs is None:
        return stated - set(defaults.LENGTH)
    return stated | set(defaults.LENGTH)


def engines(config: Config, stated: Collection[str]) -> Settings:
    """For the roles and the parties that have none. The code of a user's own model decides its engine."""
    found: Settings = {}
    # Only torch clips a table's rows together, which is many times as fast as one at a time.
    is_faster_on_torch = config.model.pretrained or (config.model.is_tabular and config.privacy.dp)
    for name in (*PARTY_ROLES, *config.parties.named):
        has_no_choice = config.model.is_custom or config.model.is_scorecard
        if has_no_choice or f"parties.{name}.engine" in stated or f"parties.{role_of(name)}.engine" in stated:
            continue
        device = config.party(name).device
        if name in PARTY_ROLES or device != config.party(str(role_of(name))).device:
            suits_torch = device == "gpu" or (device == "cpu" and is_faster_on_torch)
            if suits_torch and torch.is_installed():
                found[f"parties.{name}.engine"] = "torch"
            elif config.model.pretrained or name not in PARTY_ROLES:
                found[f"parties.{name}.engine"] = "mindspore"
    return found


def precisions(config: Config, stated: Collection[str], has_bf16: bool | None = None) -> Settings:
    """bf16 for a party on a GPU that has it, which is asked unless `has_bf16` says.

    Not for a table, which is too small to gain; for code that may not expect it; or where DP-SGD needs exact norms.
    """
    found: Settings = {}
    if config.model.is_custom or config.model.is_tabular or config.privacy.dp:
        return found
    for name in (*PARTY_ROLES, *config.parties.named):
        local, key, roles_key = config.party(name), f"parties.{name}.precision", f"parties.{role_of(name)}.precision"
        if key in stated or roles_key in stated:
            continue
        is_on_a_gpu = local.device == "gpu" and local.engine == "torch"
        if is_on_a_gpu and (torch.has_fast_bf16("gpu") if has_bf16 is None else has_bf16):
            if roles_key not in found:
                found[key] = "bf16"
        elif roles_key in found:
            found[key] = "fp32"
    return found


def fitted(
    config: Config, fitting: Fitting, names: Collection[str], earlier: Settings, shares_cores: bool = False
) -> Settings:
    """What those processes can choose by themselves. The run has had the `earlier` values."""
    leads = _leads(config, names)
    chosen = fitting.optimizer() | fitting.hold_out()
    # A coordinator need not have the model's files. One that submits the job must say how large it is.
    if set(names) != {SCHEDULER} or config.provider:
        chosen |= fitting.shape(leads and fitting.has_data, shares_cores)
    if not leads:
        return chosen
    config = override(config, chosen)
    total = config.train.steps
    if "train.steps" in earlier:  # A run that kept no number has the schema's.
        total = total or DEFAULT_STEPS
    elif total is None and config.train.epochs is None and fitting.has_data:
        total = defaults.steps(fitting.training_rows(), config.train.batch_size)
    if total:
        has_held_out = bool(config.data.eval or config.data.eval_fraction or not config.data.train)
        chosen |= fitting.unset({"train.steps": total} | defaults.schedule(config.train, total, has_held_out, earlier))
    return chosen


def _against_sums(config: Config, fixed: Collection[str], names: Collection[str]) -> tuple[Settings, list[str]]:
    """The values that let the owners' sums show less, and the keys that are left to those who have the model."""
    if config.privacy.dp or not sums.has_sums(config) or task_of(config).reads == "images":
        return {}, []
    fitting = Fitting(config, fixed, (), None)
    found = fitting.unset({"lora.rank": sums.LORA_RANK})
    if set(names) == {SCHEDULER} and not config.provider:
        return found, [key for key in ("train.frozen",) if key not in fixed]
    task = fitting.described.model.task
    if task in (None, CAUSAL_LM):
        shaped = override(config, fitting.shape(sees_data=False))
        return found | fitting.unset({"train.batch_size": sums.language_model_batch_size(shaped)}), []
    found["model.task"] = task
    if task_of(fitting.described).reads != "images":
        found |= fitting.unset(sums.frozen_start(config, fitting.outline.blocks))
    return found, []


def _is_fitted(config: Config) -> bool:
    return bool(config.model.pretrained) and not (config.model.is_custom or config.model.is_tabular)


def _shares_cores(config: Config, names: Collection[str]) -> bool:
    """Whether all the parties of a job with one owner are on this machine's CPU."""
    parties = topology_of(config).parties
    is_here = not (config.provider or config.owners) and all(name in names for name in parties)
    return is_here and all(config.party(name).device == "cpu" for name in parties)


def _leads(config: Config, names: Collection[str]) -> bool:
    """Whether those processes have the scheduler and all of the job's data, and so can choose for all."""
    topology = topology_of(config)
    return not config.owners and all(name in names for name in topology.nodes if topology.site_of(name) != PROVIDER)


def _left_open(stated: Collection[str], fixed: Collection[str], chosen: Settings, names: Collection[str]) -> list[str]:
    """The unset keys that the processes settle among themselves, once they are linked."""
    found = [key for key in defaults.SCHEDULE if key not in fixed and key not in chosen]
    if "train.steps" in chosen:
        found = [key for key in found if key not in defaults.LENGTH]
    if all(role_of(name) == BACKBONE for name in names):
        return found + [key for key in defaults.SHAPE if key not in stated]
    if set(names) == {SCHEDULER}:
        return found + [key for key in defaults.SHAPE if key not in fixed and key not in chosen]
    return found


def _hosted(config: Config, stated: Collection[str], setting: str) -> list[str]:
    """Its unset keys, which are left to the provider's service. That knows its devices, and what it has installed."""
    if not config.provider or f"parties.{BACKBONE}.{setting}" in stated:
        return []
    keys = [f"parties.{name}.{setting}" for name in topology_of(config).parties if role_of(name) == BACKBONE]
    return [key for key in keys if key not in stated]


def _readers(config: Config, run: Path | None, names: Collection[str], needs_data: bool) -> list[Party]:
    """One for each owner whose training data those processes read."""
    found = {}
    for party in topology_of(config).parties.values():
        patterns = config.as_read_by(party.owner).data.train
        if party.name in names and party.reads and patterns and (needs_data or _are_here(patterns, run)):
            found[party.owner] = party
    return list(found.values())


def _are_here(patterns: list[str], run: Path | None) -> bool:
    """A URL counts if there is a run to download it into."""
    return all(run if "://" in pattern else discovery.matches(pattern) for pattern in patterns)


def _as_given(layer: Settings) -> Settings:
    """A run's own `config.yaml` can be given as a job. What it left to others is still unset."""
    origins = {key: value for key, value in layer.items() if key.split(".")[0] == "origins"}
    pending = build(origins).origins.pending
    return {key: value for key, value in layer.items() if key not in origins and key not in pending}


def _origins(config: Config, layers: Sequence[Settings], stated: Collection[str]) -> Settings:
    values, written = settings_of(config), {key: value for layer in layers for key, value in layer.items()}
    given = sorted(filter(kept.can_be_kept, stated))
    shorthands = [key for key in given if written.get(key) is True and isinstance(values.get(key), list)]
    return {"origins.given": given, "origins.shorthands": shorthands}
