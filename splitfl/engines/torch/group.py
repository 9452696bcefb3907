"""The ranks that torchrun has started. What the host holds goes over gloo, and what a GPU holds over NCCL."""

import os
from datetime import timedelta

import numpy as np
import torch
import torch.distributed as dist

from splitfl.core.errors import InputError
from splitfl.job.schema import PartyConfig


class TorchGroup:
    def __init__(self, local: PartyConfig, patience: float) -> None:
        if local.device == "gpu" and int(os.environ["LOCAL_WORLD_SIZE"]) > torch.cuda.device_count():
            raise InputError(f"this machine has {torch.cuda.device_count()} GPUs; lower torchrun's --nproc-per-node")
        timeout = timedelta(seconds=min(patience, 1e6))
        store, self.rank, self.size = next(dist.rendezvous("env://", timeout=timeout))
        # torchrun keeps its store through a restart, and with it the addresses of the ranks that died.
        fresh = dist.PrefixStore(f"splitfl/{os.environ['TORCHELASTIC_RESTART_COUNT']}", store)
        backend = "cpu:gloo,cuda:nccl" if local.device == "gpu" else "gloo"
        dist.init_process_group(backend, store=fresh, rank=self.rank, world_size=self.size, timeout=timeout)

    def broadcast(self, words: np.ndarray) -> np.ndarray:
        dist.broadcast(torch.from_numpy(words), 0)
        return words

    def scatter(self, words: np.ndarray | None, length: int) -> np.ndarray:
        own = np.empty(length, np.int32)
        dist.scatter(torch.from_numpy(own), None if words is None else list(torch.from_numpy(words)), 0)
        return own

    def all_gather(self, words: np.ndarray) -> np.ndarray:
        gathered = np.empty((self.size, len(words)), words.dtype)
        dist.all_gather(list(torch.from_numpy(gathered)), torch.from_numpy(words))
        return gathered

    def gather(self, words: np.ndarray) -> np.ndarray:
        gathered = np.empty((0 if self.rank else self.size, len(words)), words.dtype)
        dist.gather(torch.from_numpy(words), None if self.rank else list(torch.from_numpy(gathered)), 0)
        return gathered

    def leave(self) -> None:
        dist.destroy_process_group()
