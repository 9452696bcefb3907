"""The splitfl command, with faults at one rank: python -m tests.support.rigged FOLDER FAULTS ARGUMENTS...

FAULTS is JSON, from a step to what befalls rank 1 in that step's last backward. Each leaves a file in FOLDER.
"""

import gc
import json
import os
import signal
import sys
from pathlib import Path

import numpy as np

from splitfl.cli.main import main
from splitfl.engines.ranks import worker
from splitfl.engines.stage import build_stage

folder, faults = Path(sys.argv.pop(1)), json.loads(sys.argv.pop(1))


class Rig:
    """Replaces three methods of a real stage, which so keeps its optional interfaces."""

    def __init__(self, spec):
        self._rank, self._micros = spec.group.rank, {}
        self.stage = stage = build_stage(spec)
        self._forward, self._backward, self._apply = stage.forward, stage.backward, stage.apply
        stage.forward, stage.backward, stage.apply = self.forward, self.backward, self.apply

    def forward(self, micro, inputs):
        self._micros[micro.index] = micro
        return self._forward(micro, inputs)

    def backward(self, index, gradients):
        micro = self._micros[index]
        fault = faults.get(str(micro.step)) if self._rank == 1 and micro.last else None
        if fault == "overflow":
            gradients = {name: np.full_like(array, np.inf) for name, array in gradients.items()}
        if fault and not (folder / fault).exists():
            (folder / fault).touch()
            if fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
        return self._backward(index, gradients)

    def apply(self, update):
        self._apply(update)
        if faults.get("weigh"):
            (folder / f"bytes-{self._rank}").write_text(str(bytes_held()))


def bytes_held():
    """By all of the process's torch tensors, whoever holds them."""
    import torch

    gc.collect()
    tensors = [getattr(one, "_local_tensor", one) for one in gc.get_objects() if issubclass(type(one), torch.Tensor)]
    storages = [tensor.untyped_storage() for tensor in tensors if not tensor.is_meta]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


worker.build_stage = lambda spec: Rig(spec).stage
main()
