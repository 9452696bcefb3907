"""The PyTorch engine."""

import importlib.util
import os
import threading
from collections.abc import Callable
from typing import Any

from splitfl.core.errors import InputError
from splitfl.engines.group import Group
from splitfl.engines.stage import Contents, Stage, StageSpec
from splitfl.job.schema import PartyConfig
from splitfl.job.topology import Party

# Dropout draws from a generator that a process's threads share, so one stage computes at a time.
LOCK = threading.RLock()


def build(spec: StageSpec) -> Stage:
    with LOCK:
        _start(spec.local, f"parties.{spec.party.name}")
        from splitfl.engines.torch.stage import stage_of

        return stage_of(spec)


def build_module(party: Party, local: PartyConfig, factory: Callable[[], Any], seed: int) -> Contents:
    with LOCK:
        _start(local, f"parties.{party.name}")
        from splitfl.engines.torch import custom

        return custom.build(party, factory, seed)


def join_group(name: str, local: PartyConfig, patience: float) -> Group:
    _start(local, f"parties.{name}")
    from splitfl.engines.torch.group import TorchGroup

    return TorchGroup(local, patience)


def is_installed() -> bool:
    return all(map(importlib.util.find_spec, ("torch", "transformers", "peft")))


def has_fast_bf16(device: str) -> bool:
    """A GPU that is not in this machine is taken to have it."""
    if not is_installed():
        return device == "gpu"
    import torch

    from splitfl.engines.torch import gpu

    if device == "gpu":
        return not gpu.is_available() or gpu.has_bf16()
    return any(torch.cpu.get_capabilities().get(feature) for feature in ("avx512_bf16", "amx_bf16"))


def require(subject: str) -> None:
    if not is_installed():
        raise InputError(f"{subject} is not installed; run: pip install 'splitfl[torch]'")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")


def _start(local: PartyConfig, key: str) -> None:
    require(f"{key}.engine: the torch engine")
    import torch

    from splitfl.engines.torch import gpu

    if local.device == "ascend" or (local.device == "gpu" and not gpu.is_available()):
        raise InputError(f"{key}.device: this PyTorch installation cannot use '{local.device}'; set it to cpu")
    if local.device == "gpu":
        gpu.configure(local)
    if local.threads:
        torch.set_num_threads(local.threads)
