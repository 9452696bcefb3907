"""What a run has resolved at its first start, which it keeps whatever the defaults have become since."""

import logging
from collections.abc import Collection
from pathlib import Path

from splitfl.core.errors import InputError
from splitfl.job import saved
from splitfl.job.keys import has
from splitfl.job.load import Settings, build, override, settings_of
from splitfl.job.names import SCHEDULER, role_of
from splitfl.job.schema import Config, Trait
from splitfl.job.topology import topology_of
from splitfl.runs.checkpoints import manifest, migrations, mirror
from splitfl.runs.checkpoints.store import Store
from splitfl.tasks.registry import described

log = logging.getLogger(__name__)


def can_be_kept(key: str) -> bool:
    return not has(key, Trait.WIRING) or key.endswith((".engine", ".precision"))


def settings(config: Config, run: Path, names: Collection[str]) -> Settings:
    """For the keys that neither `config` nor the run's last start was given. Nothing, if the run is new.

    `names` are the processes that are about to start.
    """
    topology, found = topology_of(config), _saved(config, run, names)
    if not found:
        return {}
    parties = [name for name in found if name != SCHEDULER]
    ends = [name for name in parties if topology.parties[name].reads]
    for name in set(ends) & set(names):
        _check_same_model(config.model.pretrained, found[name].model.pretrained)
    earlier = found[(ends or list(found))[-1]]
    kept = _unset(config, earlier)
    if earlier.model.ignores_adapter:
        kept["model.adapter_digest"] = earlier.model.adapter_digest
        config = override(config, {"model.adapter_digest": earlier.model.adapter_digest})
    if set(names) != {SCHEDULER} or config.provider:  # Any other coordinator need not have the model's files.
        kept |= _task(config, earlier)
    if SCHEDULER in found:
        kept = {key: value for key, value in kept.items() if not has(key, Trait.SCHEDULER)}
        theirs = _unset(config, found[SCHEDULER])
        kept |= {key: value for key, value in theirs.items() if has(key, Trait.SCHEDULER)}
    for name in set(parties) & set(names):
        kept |= _engine(config, found[name], name) | _precision(config, found[name], name)
    return kept


def _check_same_model(given: str | None, earlier: str | None) -> None:
    """The run goes on from its own weights, so another model would be passed over in silence.

    A model may have been moved, or downloaded from the hub, if it has kept its name.
    """
    if not (given and earlier):
        return
    now, before = Path(given).expanduser().absolute(), Path(earlier)
    if now.exists() and before.is_absolute() and before.exists():
        is_same = now.samefile(before)
    else:
        is_same = now.name.lower() == before.name.lower()
    if not is_same:
        raise InputError(
            f"this run was started from the model {earlier}, not {given}; name that model to continue it (a folder"
            f" that has taken its place must be called {before.name}), or choose another --out"
        )


def _saved(config: Config, run: Path, names: Collection[str]) -> dict[str, Config]:
    """By process, from the folders that have a checkpoint.

    Those of `names`, here or else in the mirror. If none of them has run before, those of their neighbours.
    """
    found = {name: _on_disk(run, name) or _in_mirror(config, name) for name in names}
    if not any(found.values()):
        found = {name: _on_disk(run, name) for name in topology_of(config).nodes}
    return {name: one for name, one in found.items() if one}


def _read(folder: Path) -> Config | None:
    """Each process has a copy, so one that is damaged is passed over. It is written again."""
    try:
        return build(migrations.saved_settings(folder))
    except InputError as error:
        log.warning("The run's own %s is passed over: %s", saved.FILE, error)
        return None


def _on_disk(run: Path, name: str) -> Config | None:
    if name == SCHEDULER:
        folder, record = run, manifest.read(run)
        has_begun = bool(record and record.checkpoints)
    else:
        folder, has_begun = run / name, bool(Store(run / name).held())
    return _read(folder) if has_begun and (folder / saved.FILE).exists() else None


def _in_mirror(config: Config, name: str) -> Config | None:
    if not config.mirror:
        return None
    with mirror.peeking(config.mirror, None if name == SCHEDULER else name, saved.FILE, config.timeouts.wait) as folder:
        return _read(folder) if folder else None


def _unset(config: Config, earlier: Config) -> Settings:
    now, before = settings_of(config), earlier.origins
    given = {*(config.origins.given or ()), *(before.given or ()), *before.pending}
    given -= set(config.origins.shorthands) & set(before.shorthands)
    kept = {}
    for key, value in settings_of(earlier).items():
        if has(key, Trait.WIRING) or key in given or _has_section(given, key):
            continue
        if key not in now:  # It belongs to a section that is now off, or it is one that was off.
            if _has_section(now, key):
                kept[key] = value
        elif now[key] is not None or value is None or has(key, Trait.KEPT):
            kept[key] = value
    if config.data.eval:
        kept.pop("data.eval_fraction", None)
    return kept


def _has_section(keys: Collection[str], section: str) -> bool:
    return any(key.startswith(f"{section}.") for key in keys)


def _task(config: Config, earlier: Config) -> Settings:
    """An unset task is read from the model at every start, and the rules for that may have changed."""
    task = earlier.model.task
    if config.model.task or not task or described(config).model.task == task:
        return {}
    return {"model.task": task}


def _engine(config: Config, earlier: Config, name: str) -> Settings:
    """Another device may need another engine."""
    is_given = _is_given(config, name, "engine") or _is_given(earlier, name, "engine")
    if is_given or config.party(name).device != earlier.party(name).device:
        return {}
    return {f"parties.{name}.engine": earlier.party(name).engine}


def _precision(config: Config, earlier: Config, name: str) -> Settings:
    """Only on a GPU does its default depend on the hardware and the release."""
    if _is_given(config, name, "precision") or {config.party(name).device, earlier.party(name).device} != {"gpu"}:
        return {}
    return {f"parties.{name}.precision": earlier.party(name).precision}


def _is_given(config: Config, name: str, setting: str) -> bool:
    keys = {f"parties.{name}.{setting}", f"parties.{role_of(name)}.{setting}"}
    return not keys.isdisjoint(config.origins.given or ())
