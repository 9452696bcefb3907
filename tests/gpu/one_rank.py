"""Under torchrun: a sharded backbone on one GPU. It prints what differs from a whole one, and where it listens."""

import json
import sys
from dataclasses import replace

import numpy as np
import psutil
import torch

from splitfl.core.tensors import Lazy
from splitfl.engines.group import join_group
from splitfl.engines.stage import MicroBatch, build_stage
from tests.support.stages import task_of

task = task_of(json.loads(sys.argv[1]), "backbone")
group = join_group("backbone", task.spec.local, 60)
torch.distributed.all_reduce(torch.ones(1, device="cuda"))  # NCCL opens its sockets at its first use.
hidden, norms = np.random.default_rng(0).standard_normal((4, 16, 32), np.float32), []
for spec in (task.spec, replace(task.spec, group=group)):
    stage = build_stage(spec)
    stage.load(task.first_weights(), Lazy.of({}))
    stage.forward(MicroBatch(1, 0, range(4), True), {"hidden": hidden, "starts": np.zeros((4, 16), np.uint8)})
    stage.backward(0, {"hidden": hidden})
    stage.backward_weights()
    norms.append(stage.squared_norms(1.0)["backbone"])
hosts = [one.laddr.ip for one in psutil.Process().net_connections("inet") if one.status == psutil.CONN_LISTEN]
print("found:", json.dumps({"norms": norms, "hosts": hosts}), flush=True)
group.leave()
