"""What a job's backbones take, and the refusal of a job that could never fit, with the settings that would."""

import functools
from collections.abc import Callable

from pydantic import BaseModel

from splitfl.core.errors import InputError
from splitfl.core.sizes import size_text
from splitfl.job.names import BACKBONE, PROVIDER
from splitfl.job.schema import Config, PartyConfig
from splitfl.job.topology import topology_of
from splitfl.planning.estimate import can_be_planned, estimate
from splitfl.planning.remedies import remedy
from splitfl.provider import devices
from splitfl.provider.policy import Policy, Tenant

_TABULAR_MEMORY = 1 << 30
# Of the machine's memory, for CUDA's libraries and context in one process.
_CUDA_MEMORY = 2 << 30


class Needs(BaseModel, frozen=True):
    """In bytes."""

    # Wherever it lies. Quotas count this.
    memory: int
    # To serve a checkpoint, and not to train.
    serving_memory: int
    disk: int
    devices: int
    # Only with GPUs: the most on any one of them, and what the job takes of the machine's own memory.
    gpu_memory: int = 0
    host_memory: int = 0


def checked_needs(config: Config, policy: Policy, tenant: Tenant) -> Needs:
    """`config` is resolved, if its model can be planned."""
    needs = _needs(config, policy)
    if _lacks_devices(needs, policy) and policy.runner.kind != "kubernetes":
        raise InputError(
            f"the job needs {needs.devices} devices, and there are {len(policy.gpus)}; lower model.backbones"
        )
    gpu_room = _gpu_room(needs, policy)
    if needs.gpu_memory > gpu_room:
        where = "its GPU" if needs.devices == 1 else f"each of its {needs.devices} GPUs"
        advice = _advice(config, policy, gpu_room, functools.partial(_on_a_gpu, policy, gpu_room))
        raise InputError(
            f"the job needs {size_text(needs.gpu_memory)} on {where}, which has {size_text(gpu_room)}{advice}"
        )
    room = min(filter(None, (tenant.memory, policy.overall.memory)), default=needs.memory)
    if needs.memory > room:
        advice = _advice(config, policy, room, lambda changed: changed.memory)
        raise InputError(
            f"the job needs {size_text(needs.memory)} of memory, and the limit is {size_text(room)}{advice}"
        )
    return needs


def _needs(config: Config, policy: Policy) -> Needs:
    backbones, ranks = topology_of(config).at_site(PROVIDER), policy.runner.ranks
    gpus = len(backbones) * ranks if policy.gpus else 0
    if not can_be_planned(config):
        memory = policy.code.get(str(config.model.family), _TABULAR_MEMORY) * len(backbones)
        host_memory = memory + gpus * _CUDA_MEMORY if gpus else 0
        return Needs(memory=memory, serving_memory=memory, disk=memory, devices=gpus, host_memory=host_memory)
    found = estimate(config)
    parties = [found.parties[name] for name in backbones]
    # The best checkpoint and the one being written come on top.
    kept = config.train.keep_checkpoints + 2
    needs = Needs(
        memory=sum(party.memory + (ranks - 1) * party.baseline for party in parties),
        serving_memory=sum(party.serving_memory + (ranks - 1) * party.baseline for party in parties),
        disk=sum(kept * party.checkpoint + party.frozen_on_disk for party in parties),
        devices=gpus,
    )
    if not gpus:
        return needs
    # Ranks shard the weights, and share out the rows.
    gpu_memory = max(party.device_memory for party in parties) // ranks
    processes = sum(ranks * (party.baseline + _CUDA_MEMORY + party.loading) for party in parties)
    # What crosses a backbone's cuts passes through the host, as a tensor and as its frames.
    buffers = 2 * sum(size for pair, size in found.bytes.items() for name in pair if name in backbones)
    return needs.model_copy(update={"gpu_memory": gpu_memory, "host_memory": processes + buffers})


def _lacks_devices(needs: Needs, policy: Policy) -> bool:
    return needs.devices > len(policy.gpus)


def _gpu_room(needs: Needs, policy: Policy) -> int:
    """The memory of the smallest GPU that the job would have to use. A cluster may give it any of them."""
    sizes = sorted(map(policy.memory_of, policy.gpus), reverse=True)
    if policy.runner.kind != "kubernetes":
        sizes = sizes[: needs.devices]
    return min(sizes, default=0)


def _on_a_gpu(policy: Policy, room: int, needs: Needs) -> int:
    if _lacks_devices(needs, policy) or (_gpu_room(needs, policy) < min(room, needs.gpu_memory)):
        raise InputError("there are too few GPUs of that size")
    return needs.gpu_memory


def _advice(config: Config, policy: Policy, room: int, measure: Callable[[Needs], int]) -> str:
    """Only changes that this provider would follow."""
    if not can_be_planned(config):
        return ""
    forced = PartyConfig.model_validate(policy.backbone)

    def needed(changed: Config) -> int:
        for name in topology_of(changed).at_site(PROVIDER):
            own = changed.party(name)
            is_overruled = any(getattr(own, key) != getattr(forced, key) for key in policy.backbone.keys() - {"engine"})
            engine = config.party(name).engine if "engine" in policy.backbone else own.engine
            if is_overruled or own.engine != engine or own.engine not in devices.usable_engines(policy):
                raise InputError("the policy rules it out")
        return measure(_needs(changed, policy))

    return f"; {remedy(config, BACKBONE, room, needed)}"
