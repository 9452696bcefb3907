"""The gradients that a party file asks for, each from one output of the network."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import Any

from mindspore import ParameterTuple, Tensor, nn, ops

from splitfl.compat.vfl_utils import IthOutputCellInTuple, get_params_by_name

Batch = dict[str, Any] | None


def gather(entries: Iterable[dict[str, Any]], local: Batch, remote: Batch) -> list[Any]:
    """The tensors that `entries` name, in their order."""
    given = {**(local or {}), **(remote or {})}
    if absent := [entry["name"] for entry in entries if entry["name"] not in given]:
        raise ValueError(f"missing input data: {', '.join(absent)}")
    return [given[entry["name"]] for entry in entries]


class _Route:
    """One output, and what its backward starts from: a number, or the gradient that another party sent."""

    def __init__(self, route: dict[str, Any], net: nn.Cell, net_yaml: dict[str, Any]) -> None:
        self.output, self._source = route["output"]["name"], route.get("sens", 1)
        outputs = [entry["name"] for entry in net_yaml["outputs"]]
        self.cell = IthOutputCellInTuple(net, outputs.index(self.output)) if outputs[1:] else net
        self._forms: dict[tuple[Any, ...], Tensor] = {}

    def seed(self, inputs: Sequence[Any], sens: Batch) -> Tensor:
        if isinstance(self._source, str):
            if self.output not in (sens or {}).get(self._source, {}):
                raise ValueError(f"sens lacks ['{self._source}']['{self.output}']")
            return (sens or {})[self._source][self.output]
        shapes = tuple(getattr(tensor, "shape", None) for tensor in inputs)
        if shapes not in self._forms:
            self._forms[shapes] = ops.full_like(self.cell(*inputs), self._source)
        return self._forms[shapes]


class PartyGradOperation:
    """The gradients of weights."""

    def __init__(self, grad_yaml: dict[str, Any], net: nn.Cell, net_yaml: dict[str, Any], optim_params: Any) -> None:
        self._inputs, self._route = grad_yaml["inputs"], _Route(grad_yaml, net, net_yaml)
        self.weights = _chosen(grad_yaml, net, optim_params)
        self._differentiate = ops.GradOperation(get_by_list=True, sens_param=True)(self._route.cell, self.weights)

    def __call__(self, local_data_batch: Batch = None, remote_data_batch: Batch = None, sens: Batch = None) -> Any:
        inputs = gather(self._inputs, local_data_batch, remote_data_batch)
        return self._differentiate(*inputs, self._route.seed(inputs, sens))


class PartyGradScaler:
    """The gradients of inputs, for the party that sent them."""

    def __init__(self, grad_scale_yaml: dict[str, Any], net: nn.Cell, net_yaml: dict[str, Any]) -> None:
        self._inputs, self._route = net_yaml["inputs"], _Route(grad_scale_yaml, net, net_yaml)
        self._wanted = [entry["name"] for entry in grad_scale_yaml["inputs"]]
        self._differentiate = ops.GradOperation(get_all=True, sens_param=True)(self._route.cell)

    def __call__(self, local_data_batch: Batch = None, remote_data_batch: Batch = None, sens: Batch = None) -> Any:
        inputs = gather(self._inputs, local_data_batch, remote_data_batch)
        found = self._differentiate(*inputs, self._route.seed(inputs, sens))
        named = {entry["name"]: gradient for entry, gradient in zip(self._inputs, found, strict=True)}
        return OrderedDict((name, named[name]) for name in self._wanted)

    def grad_scale_name(self) -> str:
        return self._route.output


class PartyOptimizer:
    def __init__(
        self, optim_yaml: dict[str, Any], net: nn.Cell, net_yaml: dict[str, Any], optimizer: nn.Optimizer | None = None
    ) -> None:
        """`optimizer` takes the place of the one that the file names."""
        if optimizer is None:
            kind = getattr(nn.optim, optim_yaml["type"], None)
            if not (isinstance(kind, type) and issubclass(kind, nn.Optimizer)):
                raise ValueError(f"mindspore.nn has no optimizer {optim_yaml['type']}; pass yours as optimizers=")
            optimizer = kind(_chosen(optim_yaml, net, net.trainable_params()), **optim_yaml["hyper_parameters"])
        self.optimizer = optimizer
        self.grad_list = [PartyGradOperation(grad, net, net_yaml, optimizer.parameters) for grad in optim_yaml["grads"]]

    def __call__(
        self, local_data_batch: Batch = None, remote_data_batch: Batch = None, sens_dict: Batch = None
    ) -> None:
        totals: dict[str, Tensor] = {}
        for operation in self.grad_list:
            found = operation(local_data_batch, remote_data_batch, sens_dict)
            for weight, gradient in zip(operation.weights, found, strict=True):
                totals[weight.name] = totals[weight.name] + gradient if weight.name in totals else gradient
        self.optimizer(
            tuple(totals[w.name] if w.name in totals else ops.zeros_like(w) for w in self.optimizer.parameters)
        )


def _chosen(section: dict[str, Any], net: nn.Cell, default: Any) -> ParameterTuple:
    if "params" not in section:
        return ParameterTuple(default)
    names = [entry["name"] for entry in section["params"]]
    if not (found := get_params_by_name(net, names)):
        raise ValueError(f"the network has no parameter named like {' or '.join(names)}")
    return found
