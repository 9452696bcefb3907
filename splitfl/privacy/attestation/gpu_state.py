"""Whether this machine's GPUs are in their confidential mode, as NVIDIA's driver says through NVML."""

import ctypes
from pathlib import Path
from typing import Any

from splitfl.core.errors import InputError
from splitfl.privacy.attestation.evidence import Gpu, GpuMode

DEVICES = Path("/dev")


def gpus() -> tuple[Gpu, ...]:
    found = []
    if (DEVICES / "nvidiactl").exists():
        found += _nvidia()
    # PyTorch would take it for a GPU like any other, and it has no confidential mode.
    if (DEVICES / "kfd").exists():
        found.append(Gpu(name="AMD GPU", mode="off"))
    return tuple(found)


def _nvidia() -> list[Gpu]:
    try:
        import pynvml as nvml
    except ModuleNotFoundError:
        raise InputError(
            "the provider needs nvidia-ml-py to check its GPUs; run: pip install 'splitfl[attestation]'", public=True
        ) from None
    try:
        nvml.nvmlInit()
        try:
            mode = _mode(nvml)
            handles = map(nvml.nvmlDeviceGetHandleByIndex, range(nvml.nvmlDeviceGetCount()))
            return [Gpu(name=nvml.nvmlDeviceGetName(handle), mode=mode) for handle in handles]
        finally:
            nvml.nvmlShutdown()
    except nvml.NVMLError as error:
        raise InputError(
            f"the provider cannot read its GPUs' mode ({error}); repair NVIDIA's driver, or detach them", public=True
        ) from None


def _mode(nvml: Any) -> GpuMode:
    """The driver has one mode for all its GPUs."""
    settings = nvml.c_nvmlSystemConfComputeSettings_v1_t()
    try:
        nvml.nvmlSystemGetConfComputeSettings(ctypes.byref(settings))
    except (nvml.NVMLError_NotSupported, nvml.NVMLError_FunctionNotFound):
        return "off"
    if settings.multiGpuMode == nvml.NVML_CC_SYSTEM_MULTIGPU_PROTECTED_PCIE:
        return "unprotected links"
    if settings.ccFeature != nvml.NVML_CC_SYSTEM_FEATURE_ENABLED:
        return "off"
    if settings.devToolsMode != nvml.NVML_CC_SYSTEM_DEVTOOLS_MODE_OFF:
        return "devtools"
    if settings.environment != nvml.NVML_CC_SYSTEM_ENVIRONMENT_PROD:
        return "simulation"
    # The guest's OS makes a GPU ready, once it has checked the GPU's own report.
    if nvml.nvmlSystemGetConfComputeGpusReadyState() != nvml.NVML_CC_ACCEPTING_CLIENT_REQUESTS_TRUE:
        return "not ready"
    return "confidential"
