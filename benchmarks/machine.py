"""Which CPU this is, and how fast it multiplies matrices at best."""

import functools
import platform
import re
import time
from pathlib import Path

from splitfl.engines.torch import has_fast_bf16
from splitfl.launch.cores import available

_SIZE, _REPEATS = 2048, 12


def name() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{len(available())} cores of {found[1] if found else platform.processor()}"


def fastest_precision() -> str:
    """What `splitfl init` picks."""
    return "bf16" if has_fast_bf16("cpu") else "fp32"


@functools.cache
def matmul_peak(precision: str = "fp32") -> float:
    """Operations a second, in the fastest of some large matmuls on all the cores."""
    import torch

    from splitfl.engines.torch.matmul import linear

    x, seconds = torch.randn(_SIZE, _SIZE, dtype=torch.bfloat16 if precision == "bf16" else torch.float32), []
    for _ in range(_REPEATS):
        began = time.perf_counter()
        linear(x, x)
        seconds.append(time.perf_counter() - began)
    return 2 * _SIZE**3 / min(seconds)
