"""A backbone that torchrun or msrun has started several times: which process is the party, and what the others do."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from splitfl.core.control import Control
from splitfl.core.errors import InputError, SplitflError
from splitfl.core.tensors import Tensors
from splitfl.engines.group import LAUNCHERS, join_group, launching_engine, require_open_network
from splitfl.engines.messages import Message
from splitfl.engines.ranks.stage import DataParallelStage
from splitfl.engines.ranks.worker import Worker
from splitfl.engines.ranks.world import World
from splitfl.engines.stage import Stage, build_stage
from splitfl.job import defaults
from splitfl.job.fingerprint import Fingerprint, adopted, first_difference, job_fingerprint, model_settings
from splitfl.job.load import Settings, override
from splitfl.job.names import BACKBONE, role_of
from splitfl.job.resolved import resolve
from splitfl.job.schema import TRANSFORMERS, Config
from splitfl.launch import control_socket, out_of_memory, rank_agent, rank_launcher
from splitfl.tasks.registry import described, load_task
from splitfl.tasks.task import Task

_LOCAL_KEYS = ("device", "precision", "frozen_precision", "recompute", "reduce", "seed")


def spread(config: Config, name: str, count: int | None, control: Control) -> None:
    """With a `count`, runs this process's command on that many ranks, and exits as they do. A rank returns at once."""
    if count and not launching_engine():
        if role_of(name) != BACKBONE:
            raise InputError(f"only a backbone runs on several ranks; start the {name} without --ranks")
        engine, arguments = config.party(name).engine, sys.argv[1:]
        # transformers' models run on torch, whatever the party's engine is.
        if engine != "torch" and described(config).model.family == TRANSFORMERS:
            engine, arguments = "torch", [*arguments, f"--set=parties.{name}.engine=torch"]
        if engine == "torch" and rank_agent.spans_nodes():
            require_open_network(name, config.party(name))
        raise SystemExit(rank_launcher.run(engine, count, arguments, control))


def launchers_engine(config: Config, name: str) -> Settings:
    """A launcher implies its engine."""
    if not (engine := launching_engine()):
        return {}
    if role_of(name) != BACKBONE:
        raise InputError(f"only a backbone runs on several ranks; start the {name} without {LAUNCHERS[engine]}")
    local, key = config.party(name), f"parties.{name}.engine"
    if local.engine != engine and "engine" in local.model_fields_set:
        raise InputError(f"{key} is {local.engine}; start it with {LAUNCHERS[local.engine]}, or set it to {engine}")
    return {key: engine}


@contextmanager
def leading(config: Config, name: str, control: Control) -> Iterator[World | None]:
    """The body runs at rank 0 alone, or with None where there is no launcher. The other ranks exit as it does."""
    if not launching_engine():
        yield None
        return
    if launching_engine() == "torch" and not (control_socket.inherited() or config.party(name).allow_plaintext):
        raise InputError(
            f"torchrun listens on every interface, and lets anyone in; start the {name} with --ranks, which keeps to"
            f" loopback, or set parties.{name}.allow_plaintext=true on a network that you trust"
        )
    world = World(join_group(name, config.party(name), config.timeouts.hang), control.stop)
    rank_launcher.report_joined()
    if world.group.rank:
        with out_of_memory.as_error(name):
            raise SystemExit(world.follow(_Follower(config, name, world).execute))
    status = 1
    try:
        yield world if world.group.size > 1 else None
        status = 0
    except SplitflError as error:
        status = error.status
        raise
    finally:
        world.end(status)


def stage_for(task: Task, world: World | None) -> Stage:
    if world is None:
        return build_stage(task.spec)
    engine = task.spec.engine
    if engine not in LAUNCHERS:
        raise InputError("this model runs on one rank; start it without --ranks")
    if engine != launching_engine():
        raise InputError(f"this model runs on the {engine} engine; start its ranks with {LAUNCHERS[engine]}")
    world.order(None, "plan", fingerprint=_fingerprint(task.config, task.party.name))
    return DataParallelStage(world, task.spec)


class _Follower:
    def __init__(self, config: Config, name: str, world: World) -> None:
        self._config, self._name, self._group = config, name, world.group

    def execute(self, order: str, fields: dict[str, Any], tensors: Tensors) -> Message:
        if order == "plan":
            self._spec = load_task(resolve(self._resolved(**fields), self._name), None).spec
        elif order == "build":
            self._worker = Worker(self._spec, self._group)
        else:
            return self._worker.execute(order, fields, tensors)
        return Message({}, {})

    def _resolved(self, fingerprint: Fingerprint) -> Config:
        """Rank 0 has read the pretrained model's sizes, so no other needs its files. It cannot name code to import."""
        config = adopted(self._config, fingerprint, defaults.SHAPE)
        resolved = override(config, model_settings(fingerprint) | {"model.pretrained": None})
        foreign = resolved.model.is_custom and resolved.model.family != config.model.family
        if key := "model.family" if foreign else first_difference(fingerprint, _fingerprint(config, self._name)):
            raise InputError(f"{key} differs from rank 0's; give every rank the same files")
        return resolved


def _fingerprint(config: Config, name: str) -> Fingerprint:
    local = config.party(name)
    own = {f"parties.{name}.{key}": getattr(local, key) for key in _LOCAL_KEYS}
    if config.model.hub_config:  # The ranks are at one site, and build the model from the whole of it.
        own["model.hub_config"] = config.model.hub_config
    return job_fingerprint(config) | {key: json.dumps(value, sort_keys=True) for key, value in own.items()}
