"""Takes a GPU into use, so that a replayed step gives the same bits on it."""

import functools
import os
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from splitfl.job.schema import PartyConfig

# CUDA has no deterministic kernel for these, or for some of their arguments.
_UNORDERED_OPERATORS = (
    "_adaptive_avg_pool2d_backward",
    "_adaptive_avg_pool3d_backward",
    "_ctc_loss_backward",
    "_embedding_bag_dense_backward",
    "_upsample_bicubic2d_aa_backward",
    "_upsample_bilinear2d_aa_backward",
    "adaptive_max_pool2d_backward",
    "adaptive_max_pool3d_backward",
    "avg_pool3d_backward",
    "bincount",
    "fractional_max_pool2d_backward",
    "fractional_max_pool3d_backward",
    "grid_sampler_2d_backward",
    "grid_sampler_3d_backward",
    "histc",
    "max_pool3d_with_indices_backward",
    "max_unpool2d",
    "max_unpool3d",
    "median.dim",
    "nll_loss2d_forward",
    "reflection_pad1d_backward",
    "reflection_pad2d_backward",
    "reflection_pad3d_backward",
    "upsample_bicubic2d_backward",
    "upsample_bilinear2d_backward",
    "upsample_linear1d_backward",
    "upsample_trilinear3d_backward",
)


def is_available() -> bool:
    return torch.cuda.is_available()


def has_bf16() -> bool:
    return torch.cuda.is_bf16_supported(including_emulation=False)


def select(local: PartyConfig, is_a_rank: bool) -> torch.device:
    """For the calling thread."""
    index = int(os.environ["LOCAL_RANK"]) if is_a_rank else (local.device_id or 0) % torch.cuda.device_count()
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def room() -> int:
    """The memory of this thread's GPU that other processes leave to this one, or 0 if it cannot be asked."""
    if not torch.cuda.is_initialized():
        return 0
    try:
        free, total = torch.cuda.mem_get_info()
    except RuntimeError:  # There was not even room for CUDA itself.
        return 0
    return min(free + torch.cuda.memory_reserved(), round(total * torch.cuda.get_per_process_memory_fraction()))


def pinned_like(tensor: Tensor) -> Tensor:
    """Host memory that a GPU can read while the host goes on. torch reuses it only once the copy is done."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)


def configure(local: PartyConfig) -> None:
    """These hold for the whole process."""
    # Never with `warn_only`, under which attention takes a backward that differs from one run to the next.
    torch.use_deterministic_algorithms(local.deterministic is not False)
    # Or each new tensor is first filled with NaN.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    # Or convolutions in FP32 keep only ten bits of their inputs.
    torch.backends.cudnn.allow_tf32 = False
    _compile_nothing()
    _fall_back_on_the_cpu()


def _compile_nothing() -> None:
    """PyTorch has some kernels compiled at their first use, by a C compiler that a server often lacks."""
    native = getattr(torch.backends, "python_native", None)
    for language in native.available_dsls if native else ():
        getattr(native, language).enabled = False


@functools.cache
def _fall_back_on_the_cpu() -> torch.library.Library:
    """For an operator that refuses to run deterministically on the GPU. It holds while the result is kept."""
    library = torch.library.Library("aten", "IMPL")
    for name in _UNORDERED_OPERATORS if torch.cuda.is_available() else ():
        packet, _, overload = name.partition(".")
        operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
        kernel = functools.partial(_on_either, torch.library.get_kernel(operator, "CUDA"), operator)
        with warnings.catch_warnings(action="ignore"):  # That a kernel is replaced.
            library.impl(operator, kernel, "CUDA", with_keyset=True, allow_override=True)
    return library


def _on_either(on_gpu: Any, operator: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return on_gpu.call_boxed(keys, *args, **kwargs)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:  # If the arguments are at fault, the CPU says so too.
        first = next(x for x in tree_leaves(args) if isinstance(x, Tensor) and x.is_cuda)
        results = operator(*tree_map_only(Tensor, _on_cpu, args), **tree_map_only(Tensor, _on_cpu, kwargs))
        dtype = first.dtype if first.is_floating_point() else None
        return tree_map_only(Tensor, lambda x: x.to(first.device, dtype if x.is_floating_point() else None), results)


def _on_cpu(x: Tensor) -> Tensor:
    """Many of a CPU's kernels take no 16-bit floats."""
    return x.cpu().float() if x.dtype in (torch.float16, torch.bfloat16) else x.cpu()
