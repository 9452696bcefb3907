"""The MindSpore engine."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from splitfl.core.errors import InputError
from splitfl.core.imports import import_mindspore
from splitfl.engines.group import Group
from splitfl.engines.stage import Contents, CustomStageSpec, LanguageStageSpec, Stage, StageSpec, quantised_as
from splitfl.job.schema import PartyConfig
from splitfl.job.topology import Party

# Autograd state is shared by a process's threads, so one stage computes at a time.
LOCK = threading.RLock()
_TARGETS = {"cpu": "CPU", "gpu": "GPU", "ascend": "Ascend"}
_device: str | None = None


def build(spec: StageSpec) -> Stage:
    if spec.local.precision == "bf16" and spec.local.device == "cpu":
        raise InputError(f"parties.{spec.party.name}.precision: MindSpore has no bf16 on a CPU; use fp32 or fp16")
    if any(quantised_as(spec.local, parameter) for parameter in spec.parameters.values()):
        raise InputError(
            f"parties.{spec.party.name}.frozen_precision: {spec.local.frozen_precision} needs engine: torch",
            public=True,
        )
    with LOCK:
        start(spec.local, f"parties.{spec.party.name}")
        from splitfl.engines.mindspore import custom, language

        if isinstance(spec, CustomStageSpec):
            return custom.CustomStage(spec)
        assert isinstance(spec, LanguageStageSpec)
        return language.LanguageStage(spec)


def build_module(party: Party, local: PartyConfig, factory: Callable[[], Any], seed: int) -> Contents:
    with LOCK:
        start(local, f"parties.{party.name}")
        from splitfl.engines.mindspore import custom

        return custom.build(party, local, factory, seed)


def join_group(name: str, local: PartyConfig, patience: float) -> Group:
    """msrun starts one more process, which never returns from here: it keeps the list of the others."""
    os.environ.setdefault("MS_CPU_COMM_OP_TIMEOUT", str(int(min(patience, 1e6))))
    start(local, f"parties.{name}")
    from splitfl.engines.mindspore.group import MindSporeGroup

    return MindSporeGroup()


def start(local: PartyConfig, key: str) -> None:
    """MindSpore takes one device and one thread count for a process: those of its first stage."""
    global _device
    if _device is None:
        # Or an Ascend device saturates on overflow, where splitfl looks for values that are not finite.
        os.environ.setdefault("MS_ASCEND_CHECK_OVERFLOW_MODE", "INFNAN_MODE")
        mindspore = import_mindspore(f"{key}.engine")
        target, earlier = _TARGETS[local.device], mindspore.get_current_device().device_target
        try:
            mindspore.set_device(target, local.device_id)
        except (RuntimeError, ValueError):
            # A program that has already computed on the CPU cannot choose it again, and has no need to.
            if not target == earlier == "CPU":
                raise InputError(f"{key}.device: this MindSpore installation cannot use '{local.device}'") from None
        if local.device == "cpu":
            # Or each operator passes through queues whose threads spin, and take the cores from the kernels.
            mindspore.runtime.launch_blocking()
        elif local.device == "ascend":
            mindspore.set_deterministic(local.deterministic is not False)
        if threads := _threads(local):
            with suppress(RuntimeError):  # The user's program has chosen a number already.
                mindspore.device_context.cpu.op_tuning.threads_num(threads)
        _device = local.device
    elif local.device != _device:
        raise InputError(f"{key}.device: one process holds one MindSpore device; use splitfl launch to mix devices")


def _threads(local: PartyConfig) -> int | None:
    """MindSpore divides an operator's values among its threads by timing, and `log` rounds by where they are cut."""
    if local.deterministic and local.device == "cpu":
        return 1
    usual = os.environ.get("OMP_NUM_THREADS", "")  # MindSpore does not read it by itself.
    return local.threads or (int(usual) if usual.isdecimal() else None)
