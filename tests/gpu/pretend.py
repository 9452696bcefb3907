"""A pretend accelerator for torch's CPU build. It computes real values, and is as strict as CUDA about devices.

It refuses an operator on mixed devices, and counts each time that the host would have to wait. A copy to the host
that does not block holds nonsense until someone has waited for it. It knows nothing of CUDA's kernels or graphs.

Installing it changes torch for the whole process, so its tests run apart from the others.
"""

import functools
import threading
import traceback
from collections import Counter
from contextlib import contextmanager, nullcontext

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

NAME = "pretend"
# In bytes, as it reports its memory.
ROOM = 80 << 30
aten = torch.ops.aten

# Their result, or its shape, depends on values that are on the device.
_WAITING = {aten._local_scalar_dense, aten.equal, aten.is_nonzero, aten.masked_select, aten.nonzero, aten._unique2}
# CUDA lets these take their indices from the host.
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_FACTORIES = ("empty.memory_format", "empty_strided", "arange", "arange.start", "arange.start_step", "eye", "linspace")
_FACTORIES += ("full", "ones", "zeros", "scalar_tensor", "rand", "randn")
# What CUDA's autocast does to the operators that our models use.
_IN_SIXTEEN_BITS = ("linear", "matmul", "mm", "addmm", "bmm", "baddbmm", "conv1d", "conv2d")
_IN_SIXTEEN_BITS += ("scaled_dot_product_attention",)
_IN_FP32 = ("layer_norm", "softmax.int", "log_softmax.int", "rsqrt", "pow.Tensor_Scalar", "cross_entropy_loss", "cdist")

# By the line of splitfl that caused them.
waits = Counter()
_lock, _thread = threading.RLock(), threading.local()
# The copies to the host that are under way: where each goes, and its values.
_copies = []
_libraries = []


@contextmanager
def uncounted():
    before, _thread.is_uncounted = getattr(_thread, "is_uncounted", False), True
    try:
        yield
    finally:
        _thread.is_uncounted = before


def _wait():
    with _lock:
        while _copies:
            target, values = _copies.pop()
            target.copy_(values)
        if not getattr(_thread, "is_uncounted", False):
            ours = [frame for frame in traceback.extract_stack() if "/splitfl/engines/" in frame.filename]
            last = [frame for frame in ours if not frame.filename.endswith("device.py")][-1:]
            waits["".join(f"{frame.filename.rpartition('/engines/')[2]}:{frame.lineno}" for frame in last)] += 1


class Event:
    def __init__(self, **_):
        self._is_done = False

    def record(self):
        self._is_done = False

    def synchronize(self):
        with _lock:
            if not self._is_done:
                _wait()
            self._is_done = True

    def elapsed_time(self, end):
        assert end._is_done, "CUDA cannot time an event that has not happened"
        return 1.0


class _Module(_DummyBackendModule):
    Event = Event
    get_rng_state = staticmethod(lambda device=None: torch.get_rng_state())
    set_rng_state = staticmethod(lambda state, device=None: torch.set_rng_state(state))
    get_amp_supported_dtype = staticmethod(lambda: [torch.float16, torch.bfloat16])
    device = staticmethod(lambda device: nullcontext())


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        layout = values.shape, values.stride(), values.storage_offset()
        tensor = torch.Tensor._make_wrapper_subclass(cls, *layout, dtype=values.dtype, device=f"{NAME}:0")
        tensor.on_host = values
        return tensor

    def __repr__(self):
        return f"{self.on_host} on {self.device}"

    def numpy(self, *, force=False):
        if not force:
            raise TypeError(f"can't convert {self.device} device type tensor to numpy")
        return self.detach().cpu().numpy()

    def tolist(self):
        return self.numpy(force=True).tolist() if self.dtype != torch.bfloat16 else self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        if any(kind not in (cls, torch.Tensor, torch.nn.Parameter) for kind in types):
            return NotImplemented  # Such as a quantised matrix, which has rules of its own.
        kwargs = kwargs or {}
        _check(operator.overloadpacket, args, kwargs)
        host_args, host_kwargs = tree_map_only(cls, lambda x: x.on_host, (args, kwargs))
        place = host_kwargs.pop("device", None)
        if place is not None and place.type != NAME:
            return _leaving(operator, host_args, host_kwargs | {"device": place})
        with torch.autocast("cpu", enabled=False):
            result = _compute(operator, host_args, host_kwargs)
        if operator.is_view:
            return return_and_correct_aliasing(operator, args, kwargs, tree_map_only(torch.Tensor, cls, result))
        given = {id(x.on_host if isinstance(x, cls) else x): x for x in tree_leaves((args, kwargs))}
        return tree_map_only(torch.Tensor, lambda x: _returned(x, given), result)


def _returned(values, given):
    """An operator that writes into an argument gives that back, and may have changed its shape."""
    if id(values) not in given:
        return OnDevice(values)
    tensor = given[id(values)]
    if (tensor.shape, tensor.stride()) != (values.shape, values.stride()):
        tensor.data = OnDevice(values)
    return tensor


def _check(packet, args, kwargs):
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    on_host = [x for x in tensors if x.is_cpu and x.ndim]
    is_lookup = packet in _INDEXING and not args[0].is_cpu and not any(x.is_floating_point() for x in on_host)
    if on_host and not (is_lookup or packet is aten.copy_):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {packet} has {NAME}:0 and cpu")
    has_mask = packet is aten.index and any(x.dtype == torch.bool for x in tensors[1:])
    is_pinned = packet is aten.copy_ and args[2:] == (True,) and getattr(args[1], "is_pretend_pinned", False)
    if packet in _WAITING or has_mask or (on_host and not is_pinned):
        _wait()


def _leaving(operator, args, kwargs):
    result = operator(*args, **kwargs)
    if operator is aten._to_copy.default and result.is_cpu:
        if kwargs.get("non_blocking"):
            with _lock:
                _copies.append((result.detach(), result.clone()))
                result.fill_(0 if result.dtype == torch.bool else 99)
        else:
            _wait()
    return result


def _compute(operator, args, kwargs):
    if operator is aten.convolution_overrideable.default:
        return aten.convolution(*args)
    if operator is aten.convolution_backward_overrideable.default:
        return aten.convolution_backward(*args[:3], [len(args[2])], *args[3:])
    if operator is aten.histc.default and not args[0].is_floating_point():  # Only CUDA has that kernel.
        return operator(args[0].float(), *args[1:], **kwargs).to(args[0].dtype)
    return operator(*args, **kwargs)


def _operator(name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(aten, packet), overload or "default")


def _create(operator, *args, **kwargs):
    return OnDevice(operator(*args, **kwargs | {"device": "cpu"}))


def _copy_from_host(source, target, non_blocking=False):
    """`torch.tensor` comes this way."""
    _wait()
    target.on_host.copy_(source)
    return target


def _autocast(operator, is_narrow, *args, **kwargs):
    dtype = torch.get_autocast_dtype(NAME) if is_narrow else torch.float32
    with torch.autocast(NAME, enabled=False):
        args, kwargs = tree_map_only(
            torch.Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, (args, kwargs)
        )
        return operator(*args, **kwargs)


def _pinned_like(tensor):
    pinned = torch.empty(tensor.shape, dtype=tensor.dtype)
    pinned.is_pretend_pinned = True
    return pinned


def install():
    """From then on, it is what a torch party with `device: gpu` computes on."""
    from splitfl.engines.torch import gpu

    _setup_privateuseone_for_python_backend(NAME, _Module())
    kernels, fallbacks = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    _libraries.extend([kernels, fallbacks])
    for name in _FACTORIES:
        kernels.impl(name, functools.partial(_create, _operator(name)), "PrivateUse1")
    kernels.impl("_copy_from", _copy_from_host, "PrivateUse1")
    fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name in (*_IN_SIXTEEN_BITS, *_IN_FP32):
        cast = functools.partial(_autocast, _operator(name), name in _IN_SIXTEEN_BITS)
        kernels.impl(name, cast, "AutocastPrivateUse1")
    gpu.is_available = gpu.has_bf16 = lambda: True
    gpu.room = lambda: ROOM
    gpu.select, gpu.pinned_like = lambda *_: torch.device(NAME, 0), _pinned_like
