"""The PyTorch engine."""

import importlib.util
import os
import threading

from splitfl.engines.stage import Plan, Stage
from splitfl.errors import InputError

# Dropout draws from a generator that a process's threads share, so one stage computes at a time.
LOCK = threading.RLock()


def build(plan: Plan) -> Stage:
    key, site = f"parties.{plan.role}", plan.site
    if not all(map(importlib.util.find_spec, ("torch", "transformers", "peft"))):
        raise InputError(f"{key}.engine: the torch engine is not installed; run: pip install 'splitfl[torch]'")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    with LOCK:
        import torch

        from splitfl.engines.torch.stage import TorchStage

        if site.device == "ascend" or (site.device == "gpu" and not torch.cuda.is_available()):
            raise InputError(f"{key}.device: this PyTorch installation cannot use '{site.device}'")
        if site.device == "gpu":
            # Or a replayed step differs from the first attempt in its last bits.
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True)
        if site.threads:
            torch.set_num_threads(site.threads)
        return TorchStage(plan)
