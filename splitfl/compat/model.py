"""One party's network, driven a step at a time by the user's own loop."""

import re
from collections import OrderedDict
from pathlib import Path
from typing import Any

import mindspore as ms
from mindspore import nn

from splitfl.compat.communicator import CompressConfig
from splitfl.compat.gradients import Batch, PartyGradScaler, PartyOptimizer, gather
from splitfl.compat.vfl_utils import FLYamlData


class FLModel:
    def __init__(
        self,
        yaml_data: FLYamlData,
        network: nn.Cell,
        loss_fn: nn.Cell | None = None,
        optimizers: Any = None,
        metrics: Any = None,
        eval_network: nn.Cell | None = None,
    ) -> None:
        """Each of `optimizers` is called with the network's inputs and `sens`, as upstream calls it.

        A bare `nn.Optimizer` is also taken, and gets the gradients that the file lists in its place.
        """
        if not all(isinstance(net, nn.Cell) for net in (network, network if eval_network is None else eval_network)):
            raise TypeError("network and eval_network should be of the class mindspore.nn.Cell")
        self.global_step = 0
        self._party, self._metrics, self._folder = yaml_data, metrics, Path(yaml_data.ckpt_path)
        self._eval_network = eval_network
        self._train_network = net = network if loss_fn is None else nn.WithLossCell(network, loss_fn)
        net.set_train()
        given = [None] * len(yaml_data.opts) if optimizers is None else optimizers
        self._optimizers = [
            PartyOptimizer(yaml_data.opts[index], net, yaml_data.train_net, one)
            if isinstance(one, nn.Optimizer | None)
            else one
            for index, one in enumerate(given if isinstance(given, list) else [given])
        ]
        self._scalers = [PartyGradScaler(route, net, yaml_data.train_net) for route in yaml_data.grad_scalers or ()]

    def forward_one_step(self, local_data_batch: Batch = None, remote_data_batch: Batch = None) -> Any:
        inputs = gather(self._party.train_net_ins, local_data_batch, remote_data_batch)
        return _named(self._party.train_net_outs, self._train_network(*inputs))

    def backward_one_step(
        self, local_data_batch: Batch = None, remote_data_batch: Batch = None, sens: Batch = None
    ) -> Any:
        """Updates the weights, and returns the inputs' gradients from before the update."""
        batches = local_data_batch, remote_data_batch
        onward = {scaler.grad_scale_name(): scaler(*batches, sens) for scaler in self._scalers}
        for optimizer in self._optimizers:
            if isinstance(optimizer, PartyOptimizer):
                optimizer(*batches, sens)
            else:
                optimizer(*gather(self._party.train_net_ins, *batches), **{"sens": sens} if sens else {})
        self.global_step += 1
        return onward

    def eval_one_step(self, local_data_batch: Batch = None, remote_data_batch: Batch = None) -> Any:
        if self._eval_network is None:
            raise AttributeError("eval_one_step needs an FLModel that was given an eval_network")
        batches = local_data_batch, remote_data_batch
        outputs = _named(self._party.eval_net_outs, self._eval_network(*gather(self._party.eval_net_ins, *batches)))
        if self._metrics is not None:
            self._metrics.update(*outputs.values(), *gather([{"name": self._party.eval_net_gt}], *batches))
        return outputs

    def get_compress_configs(self) -> dict[str, CompressConfig]:
        party = self._party
        return {
            entry["name"]: CompressConfig(entry["compress_type"], entry.get("bit_num", 8))
            for entry in (*party.train_net_ins, *party.train_net_outs, *party.eval_net_ins, *party.eval_net_outs)
            if entry.get("compress_type", "no_compress") != "no_compress"
        }

    def save_ckpt(self, path: str | None = None) -> None:
        self._folder = Path(path or self._folder).absolute()
        self._folder.mkdir(parents=True, exist_ok=True)
        file = self._folder / f"{self._party.train_net['name']}_step_{self.global_step}.ckpt"
        ms.save_checkpoint(self._train_network, str(file), append_dict={"global_step": self.global_step})

    def load_ckpt(self, phrase: str = "eval", path: str | None = None) -> None:
        """From a file, or from this party's newest in a folder. A parameter that it lacks is an error."""
        net = {"train": self._train_network, "eval": self._eval_network}.get(phrase)
        if net is None:
            raise AttributeError("phrase should be 'train', or 'eval' for an FLModel that has an eval_network")
        place, pattern = Path(path or self._folder), re.escape(self._party.train_net["name"]) + r"_step_\d+\.ckpt"
        files = [place] if place.is_file() else [one for one in place.glob("*") if re.fullmatch(pattern, one.name)]
        if not files:
            raise AttributeError(f"there is no checkpoint of {self._party.train_net['name']} at {place}")
        newest = max(files, key=lambda one: (one.stat().st_mtime_ns, len(one.name), one.name))
        stored = ms.load_checkpoint(str(newest))
        if absent := [weight.name for weight in net.trainable_params() if weight.name not in stored]:
            raise ValueError(f"{newest} lacks the parameter {absent[0]}")
        ms.load_param_into_net(net, stored, strict_load=True)
        if phrase == "train":
            self.global_step = int(stored["global_step"].asnumpy())
            for inner in (getattr(optimizer, "optimizer", None) for optimizer in self._optimizers):
                if isinstance(inner, nn.Optimizer):
                    inner.global_step.set_data(ms.Tensor([self.global_step], ms.int32))


def _named(entries: list[dict[str, Any]], result: Any) -> OrderedDict[str, Any]:
    outputs = result if isinstance(result, tuple | list) else (result,)
    if len(outputs) != len(entries):
        raise ValueError(f"the network gave {len(outputs)} outputs, and its file lists {len(entries)}")
    return OrderedDict((entry["name"], output) for entry, output in zip(entries, outputs, strict=True))
