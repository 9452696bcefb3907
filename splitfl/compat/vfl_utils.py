"""Upstream's party file, and the helpers that scripts use beside it."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NoReturn

from mindspore import ParameterTuple, nn

from splitfl.compat.privacy import checked_epsilon
from splitfl.core.errors import InputError
from splitfl.job import yaml_text


class FLYamlData:
    def __init__(self, yaml_path: str | os.PathLike[str]) -> None:
        self._path = Path(yaml_path)
        try:
            self.yaml_data = yaml_text.read(self._path)
        except InputError as error:
            raise ValueError(str(error)) from None
        top = self.yaml_data
        self.role = str(self._need(top, "role")).lower()
        if self.role not in ("leader", "follower"):
            self._refuse(f"role should be leader or follower, not {self.role}")
        self.model_data, self.opts = self._need(top, "model"), self._need(top, "opts", empty=True) or []
        self.train_net, self.eval_net = (self._need(self.model_data, net) for net in ("train_net", "eval_net"))
        self.train_net_ins, self.train_net_outs = (self._need(self.train_net, end) for end in ("inputs", "outputs"))
        self.eval_net_ins, self.eval_net_outs = (self._need(self.eval_net, end) for end in ("inputs", "outputs"))
        self.train_net_in_names, self.train_net_out_names = map(self._names, (self.train_net_ins, self.train_net_outs))
        self.eval_net_gt = self.eval_net.get("gt")
        self.grad_scalers = top.get("grad_scalers")
        for route in [*(grad for opt in self.opts for grad in self._need(opt, "grads")), *(self.grad_scalers or ())]:
            unknown = set(self._names(self._need(route, "inputs"))) - set(self.train_net_in_names)
            unknown |= set(self._names([self._need(route, "output")])) - set(self.train_net_out_names)
            if unknown:
                self._refuse(f"a gradient names {', '.join(sorted(unknown))}, which train_net does not have")
        dataset, schedule = top.get("dataset") or {}, top.get("hyper_parameters") or {}
        self.dataset_name = dataset.get("name", "")
        self.features, self.labels = dataset.get("features", []), dataset.get("labels", [])
        self.epochs, self.batch_size = schedule.get("epochs", 1), schedule.get("batch_size", 1)
        self.is_eval = schedule.get("is_eval", False)
        self.ckpt_path = top.get("ckpt_path", "./checkpoints")
        # Scripts ask `hasattr` for these, so they are absent unless the file has them.
        for scheme, settings in (top.get("privacy") or {}).items():
            if scheme not in ("embedding_dp", "label_dp"):
                self._refuse(f"privacy takes embedding_dp and label_dp, not {scheme}")
            eps = self._need(settings, "eps", empty=scheme == "embedding_dp")
            setattr(self, f"{scheme}_eps", None if eps is None else checked_epsilon(eps))

    def _need(self, section: Any, key: str, empty: bool = False) -> Any:
        if not isinstance(section, dict) or key not in section or (section[key] in (None, [], {}) and not empty):
            self._refuse(f"{key} is missing")
        return section[key]

    def _names(self, entries: Iterable[Any]) -> list[str]:
        return [self._need(entry, "name") for entry in entries]

    def _refuse(self, problem: str) -> NoReturn:
        raise ValueError(f"{self._path}: {problem}")


def get_params_by_name(net: nn.Cell, weight_name_list: Iterable[str]) -> ParameterTuple:
    """The trained parameters that have one of the names anywhere in their own."""
    found = {
        weight.name: weight for part in weight_name_list for weight in net.trainable_params() if part in weight.name
    }
    return ParameterTuple(found.values())


class IthOutputCellInTuple(nn.Cell):
    def __init__(self, network: nn.Cell, output_index: int) -> None:
        super().__init__(auto_prefix=False)
        self.network, self.output_index = network, output_index

    def construct(self, *inputs: Any) -> Any:
        return self.network(*inputs)[self.output_index]
