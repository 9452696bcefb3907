"""Builds the modules of a slice, with no memory behind them yet, at the paths that their parameters are named by."""

import torch
from torch import nn

from splitfl.engines.stage import LanguageStageSpec, frozen_type
from splitfl.engines.torch.fused.layer import Layer, Norm
from splitfl.engines.torch.matmul import Projector, WeightGradients
from splitfl.models.families import QUERY_LAYER, family_of


def attach_slice(root: nn.Module, spec: LanguageStageSpec, deferred: WeightGradients) -> None:
    model, family = spec.model, family_of(spec.model)
    project = Projector(None if spec.group else deferred, family.transposed, spec.lora_scale)
    layers = {f"{family.blocks}.{index}": index for index in spec.part.blocks} | {QUERY_LAYER: model.num_layers - 1}
    norms = (family.final_norm, *(f".{path}" for kind, path in family.modules.items() if "norm" in kind))
    for name, parameter in spec.parameters.items():
        module, (*parents, leaf) = root, name.split(".")
        for depth, child in enumerate(parents, 1):
            if not hasattr(module, child):
                path = ".".join(parents[:depth])
                made = Norm(model.norm_eps) if path.endswith(norms) else nn.Module()
                module.add_module(child, Layer(model, layers[path], path, project) if path in layers else made)
            module = getattr(module, child)
        # A frozen matrix needs no master copy.
        dtype = getattr(torch, frozen_type(spec.local, len(parameter.shape))) if parameter.frozen else torch.float32
        module.register_parameter(leaf, nn.Parameter(torch.empty(parameter.shape, dtype=dtype, device="meta")))
