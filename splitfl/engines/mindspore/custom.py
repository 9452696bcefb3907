"""The user's own cells on MindSpore."""

from collections.abc import Callable
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn

from splitfl.core.tensors import Tensors
from splitfl.engines import custom
from splitfl.engines.mindspore import autograd, layers, randomness
from splitfl.engines.mindspore.stage import MindSporeStage
from splitfl.engines.stage import Contents, CustomStageSpec, Graph, MicroBatch
from splitfl.job.schema import PartyConfig
from splitfl.job.topology import Party


def build(party: Party, local: PartyConfig, factory: Callable[[], Any], seed: int) -> Contents:
    ms.set_seed(seed)
    cell = factory()
    if not isinstance(cell, nn.Cell):
        raise custom.wrong_framework(party, cell, "mindspore.nn.Cell")
    cell.init_parameters_data()
    named = _parameters(party, cell)
    trained = {name for name, weight in named.items() if weight.requires_grad}
    values = {name: weight.asnumpy().copy() for name, weight in named.items()}
    if local.precision != "fp32":
        for _, inner in cell.cells_and_names():
            if isinstance(inner, nn.Dense | nn.Conv1d | nn.Conv2d | nn.Conv3d):
                inner.to_float(layers.DTYPES[local.precision])
                inner.register_forward_hook(lambda _, __, output: output.astype(ms.float32))
    return Contents(cell, values, trained, named.keys() - trained)


class CustomStage(MindSporeStage):
    _spec: CustomStageSpec

    def __init__(self, spec: CustomStageSpec) -> None:
        values = {name: x for party, cell in spec.modules.items() for name, x in _parameters(party, cell).items()}
        super().__init__(spec, values)
        self._trained = {name: values[name] for name, parameter in spec.parameters.items() if parameter.trained}

    def _forward(self, micro: MicroBatch, inputs: Tensors) -> tuple[Tensors, Graph]:
        for cell in self._spec.modules.values():
            if cell.training != micro.training:
                cell.set_train(micro.training)
        cut = {name: Tensor(array) for name, array in custom.cut_of(inputs).items()}
        leaves = {name: x for name, x in cut.items() if self._spec.input_gradients and x.is_floating_point()}
        with (
            randomness.seeded(self._spec.seed, "layers", self._spec.party.module, micro.step, micro.rows.start),
            autograd.recording(leaves.values(), micro.training and self._spec.output_gradients),
        ):
            outputs = custom.call(self._spec.modules, cut, inputs, Tensor, Tensor)
        results, seeds = custom.results(self._spec.scores, {name: _array(x) for name, x in outputs.items()}, inputs)
        return results, Graph(leaves, outputs, seeds)

    def _backward(self, kept: Graph, gradients: Tensors) -> Tensors:
        seeds = {
            name: seed for name, seed in (kept.seeds | gradients).items() if autograd.is_recorded(kept.outputs[name])
        }
        onward = {name: np.zeros(x.shape, np.float32) for name, x in kept.inputs.items()}
        if seeds and self._spec.output_gradients:
            outputs, leaves = [kept.outputs[name] for name in seeds], kept.inputs | self._trained
            starts = [Tensor(seed, kept.outputs[name].dtype) for name, seed in seeds.items()]
            for name, found in zip(leaves, autograd.gradients(outputs, starts, list(leaves.values())), strict=True):
                if found is not None and name in onward:
                    onward[name] = _array(found)
                elif found is not None:
                    self._accumulate(name, found, is_shared=True)
        return onward


def _parameters(party: Party, cell: nn.Cell) -> dict[str, ms.Parameter]:
    return {f"{party.module}.{name}": weight for name, weight in cell.parameters_and_names()}


def _array(tensor: Tensor) -> np.ndarray:
    array = tensor.asnumpy()
    return array.astype(np.float32 if tensor.is_floating_point() else array.dtype)
