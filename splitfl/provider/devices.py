"""What the runner has to run a job with: its engines, and the memory of its GPUs."""

import importlib.util
import json
import os
import subprocess
import sys

from pydantic import ByteSize

from splitfl.core.errors import InputError
from splitfl.engines import torch
from splitfl.job.load import Settings
from splitfl.job.names import PROVIDER
from splitfl.job.schema import Config
from splitfl.job.topology import topology_of
from splitfl.provider.policy import Policy
from splitfl.transport.wire import splitfl_pb2 as pb

_PROBE = "import torch; print(*(torch.cuda.get_device_properties(n).total_memory for n in range({count})))"


def with_gpu_memory(policy: Policy) -> Policy:
    """Where the policy does not state it, this machine's PyTorch does."""
    if policy.gpu_memory or not policy.gpus:
        return policy
    # In a process of its own, which numbers the GPUs as a job's does, and leaves no CUDA context behind.
    probe = subprocess.run(
        [sys.executable, "-c", _PROBE.format(count=len(policy.gpus))],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ",".join(policy.gpus)},
        capture_output=True,
        text=True,
    )
    if probe.returncode:
        cause = probe.stderr.strip().rpartition("\n")[2]
        raise InputError(
            f"devices: PyTorch cannot use gpu:{', gpu:'.join(policy.gpus)} here ({cause:.300});"
            " install splitfl[torch] with CUDA, or list only this machine's devices"
        )
    sizes = probe.stdout.split()[-len(policy.gpus) :]
    found = {f"gpu:{gpu}": ByteSize(size) for gpu, size in zip(policy.gpus, sizes, strict=True)}
    return policy.model_copy(update={"gpu_memory": found})


def usable_engines(policy: Policy) -> list[str]:
    """Of the image that pods run, nothing is known but what the policy says."""
    if policy.runner.kind == "kubernetes":
        return policy.allowed_engines
    return [engine for engine in policy.allowed_engines if _is_installed(engine)]


def engine_change(config: Config, name: str, policy: Policy) -> Settings:
    """What that backbone needs in order to run here. Every built-in model runs on torch, with the same checkpoints."""
    key, engine, usable = f"parties.{name}.engine", config.party(name).engine, usable_engines(policy)
    if engine in usable:
        return {}
    if "torch" in usable and not config.model.is_custom:
        return {key: "torch"}
    if not usable:
        raise InputError("it has no engine installed that can use its devices; ask it to install splitfl[torch]")
    others, devices = " or ".join(usable), "GPUs" if policy.gpus else "CPUs"
    remedy = f"set it to {others}"
    if config.model.is_custom:
        remedy += ", for a backbone that is written in that framework"
    raise InputError(f"{key} is {engine}, and on the provider's {devices} only {others} runs; {remedy}")


def substitution(submission: pb.Submission, admitted: Config) -> str:
    """What the tenant is told if a backbone runs on another engine than it has asked for."""
    for name in topology_of(admitted).at_site(PROVIDER):
        asked = json.loads(submission.requested_settings.get(name, "{}")).get("engine")
        engine = admitted.party(name).engine
        if asked and str(asked).lower() != engine:
            return f"the {name} runs on {engine} there, not on {asked!s:.20}"
    return ""


def _is_installed(engine: str) -> bool:
    return torch.is_installed() if engine == "torch" else bool(importlib.util.find_spec(engine))
