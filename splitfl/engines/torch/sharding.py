"""A stage's weights, divided among its ranks by FSDP2. A block is whole only while it computes."""

import os
from collections.abc import Iterable, Iterator
from typing import Any, cast

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor, distribute_tensor

from splitfl.core.errors import InputError
from splitfl.engines.stage import LanguageStageSpec, StageSpec, TransformersStageSpec
from splitfl.engines.torch.arithmetic import TorchArithmetic
from splitfl.engines.torch.device import Device, host_tensor
from splitfl.models.families import family_of

# The most of a rank's memory that `reduce: auto` spends on whole gradients.
_GRADIENT_SHARE = 0.25


class Shards(TorchArithmetic):
    def __init__(self, spec: StageSpec, network: nn.Module, device: Device) -> None:
        super().__init__(device)
        assert spec.group
        if scalar := next((name for name, weight in network.named_parameters() if not weight.ndim), None):
            raise InputError(f"FSDP2 cannot shard the scalar parameter {scalar}; give it the shape (1,)", public=True)
        mesh = init_device_mesh(device.place.type, (spec.group.size,))
        # Gathered in the type of the matmuls. Autocast would make a copy, which backward would keep.
        narrow = MixedPrecisionPolicy(device.dtype, torch.float32, cast_forward_inputs=False)
        # The other parties' weights, which a network of transformers' holds as unknowns.
        others = set(getattr(network, "whole", network).parameters()) - set(network.parameters())
        for unit, is_narrow in _units(spec, network, device):
            policy = narrow if is_narrow else MixedPrecisionPolicy()
            if unit is not network and not isinstance(spec, LanguageStageSpec):
                unit.register_forward_hook(_without_view)
            sharded: Any = fully_shard(
                unit, mesh=mesh, reshard_after_forward=True, mp_policy=policy, ignored_params=others
            )
            sharded.set_gradient_divide_factor(1.0)
            sharded.set_force_sum_reduction_for_comms(True)
        assert isinstance(network, FSDPModule)
        # A network's `forward` takes arrays, and bypasses the hooks. Its `compute` has the tensors that FSDP2 follows.
        register_fsdp_forward_method(network, "compute")
        # That network decodes without `compute`, and no block may run before the root has.
        if isinstance(spec, TransformersStageSpec):
            register_fsdp_forward_method(network, "extend")
        self._root = network
        fits = spec.group.all_gather(np.array([_gradients_fit(network, device)], np.int32)).all()
        self._once = spec.local.reduce == "step" or (spec.local.reduce == "auto" and bool(fits))

    def array(self, tensor: Tensor) -> np.ndarray:
        tensor = tensor.detach()
        return super().array(tensor.full_tensor() if isinstance(tensor, DTensor) else tensor)

    def fill(self, target: Tensor, array: np.ndarray) -> None:
        value = host_tensor(array).to(self._device.place)
        if isinstance(target, DTensor):
            value = distribute_tensor(value, target.device_mesh, target.placements, src_data_rank=None)
        self.assign(target, value)

    def agree(self, buffers: Iterable[Tensor]) -> None:
        """Gives them rank 0's values."""
        for buffer in buffers:
            dist.broadcast(buffer, 0)

    def prepare_backward(self, last: bool) -> bool:
        """True if that backward will leave gradients that only a later one adds up across the ranks."""
        self._root.set_is_last_backward(last)
        self._root.set_requires_gradient_sync(last or not self._once)
        return self._once and not last

    def end_step(self) -> None:
        """Forgets any forward that has had no backward."""
        self._root.reset_iter_state()

    def _local(self, tensor: Tensor) -> Tensor:
        return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _units(spec: StageSpec, network: nn.Module, device: Device) -> Iterator[tuple[nn.Module, bool]]:
    """What is gathered at once, from the inside out, and whether in 16 bits."""
    narrow = device.dtype != torch.float32
    if isinstance(spec, LanguageStageSpec):
        for block in network.get_submodule(family_of(spec.model).blocks).children():
            norms = [module for module in block.modules() if type(module).__name__.endswith("Norm")]
            yield from ((norm, False) for norm in norms if narrow)
            yield block, narrow
    elif isinstance(spec, TransformersStageSpec):  # Its network also holds the other parties' weights, as unknowns.
        yield from ((block, False) for block in cast(Any, network).blocks)
    else:
        chains = [module for module in network.modules() if isinstance(module, nn.ModuleList | nn.Sequential)]
        links = dict.fromkeys(link for chain in reversed(chains) for link in chain.children())
        shared = len(list(network.parameters())) < len(list(network.named_parameters(remove_duplicate=False)))
        for link in () if shared else links:
            if list(link.parameters()) and not isinstance(link, nn.ModuleList | nn.ModuleDict):
                yield link, False
    yield network, False


def _without_view(_module: nn.Module, _inputs: object, output: object) -> object:
    """If the next layer changed a view in place, FSDP2 would miss the start of this one's backward."""
    return output.clone() if isinstance(output, Tensor) else output


def _gradients_fit(network: nn.Module, device: Device) -> bool:
    """By the memory that there is, and not by what is free, so that a replay adds up in the same order."""
    if device.place.type == "cuda":
        memory = torch.cuda.get_device_properties(device.place).total_memory
    else:
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // int(os.environ["LOCAL_WORLD_SIZE"])
    return 4 * sum(weight.numel() for weight in network.parameters() if weight.requires_grad) < _GRADIENT_SHARE * memory
