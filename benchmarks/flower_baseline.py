"""Federated LoRA on Flower: FedAvg over its own gRPC, with transformers and peft at each client.

python benchmarks/flower_baseline.py server FOLDER PORT LOCAL_STEPS
python benchmarks/flower_baseline.py OWNER FOLDER PORT LOCAL_STEPS
python benchmarks/flower_baseline.py evaluate FOLDER ROUND...

It imports no splitfl, because Flower needs an environment of its own. FOLDER has job.json and each owner's rows.
"""

import json
import math
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np


def _model(job: dict[str, Any]) -> Any:
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(job["model"], attn_pdrop=0, embd_pdrop=0, resid_pdrop=0)
    lora = LoraConfig(r=job["rank"], lora_alpha=2 * job["rank"], target_modules="all-linear", fan_in_fan_out=True)
    return get_peft_model(base, lora)


def _trained(model: Any) -> list[Any]:
    return [weight for weight in model.parameters() if weight.requires_grad]


def _assign(model: Any, arrays: list[np.ndarray]) -> None:
    import torch

    for weight, array in zip(_trained(model), arrays, strict=True):
        weight.data.copy_(torch.from_numpy(array))


def _loss(model: Any, rows: np.ndarray) -> Any:
    import torch

    ids = torch.from_numpy(rows).long()
    logits = model(ids[:, :-1], use_cache=False).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())


def client(owner: str, folder: Path, address: str, local_steps: int, job: dict[str, Any]) -> None:
    """Adam's moments last from round to round, which learns faster than Flower's examples do."""
    import torch
    from flwr.client import NumPyClient
    from flwr.compat.client.app import start_client

    model, rows = _model(job).train(), np.load(folder / f"{owner}.npy")
    optimizer = torch.optim.AdamW(_trained(model), job["lr"], (0.9, 0.95), weight_decay=0, fused=True)
    batches = iter(np.split(rows, len(rows) // job["batch_size"]))

    class Client(NumPyClient):
        def get_parameters(self, config: Any) -> list[np.ndarray]:
            return [weight.detach().numpy() for weight in _trained(model)]

        def fit(self, parameters: list[np.ndarray], config: Any) -> tuple[list[np.ndarray], int, dict[str, Any]]:
            _assign(model, parameters)
            for _ in range(local_steps):
                _loss(model, next(batches)).backward()
                torch.nn.utils.clip_grad_norm_(_trained(model), 1.0)
                optimizer.step()
                optimizer.zero_grad()
            return self.get_parameters({}), len(rows), {}

    start_client(server_address=address, client=Client().to_client(), insecure=True)


def server(folder: Path, address: str, local_steps: int, job: dict[str, Any]) -> None:
    """Keeps each round's adapters, with its seconds and the bytes that one client sent and got."""
    from flwr.common import parameters_to_ndarrays
    from flwr.compat.server.app import start_server
    from flwr.server import ServerConfig
    from flwr.server.strategy import FedAvg

    rounds = []

    class Timed(FedAvg):
        def configure_fit(self, *arguments: Any, **options: Any) -> Any:
            chosen = super().configure_fit(*arguments, **options)  # It waits for the clients to start.
            self.began = time.perf_counter()
            return chosen

        def aggregate_fit(self, number: int, *results: Any) -> Any:
            mean, figures = super().aggregate_fit(number, *results)
            rounds.append({"seconds": time.perf_counter() - self.began, "bytes": 2 * sum(map(len, mean.tensors))})
            np.savez(folder / f"round-{number}.npz", *parameters_to_ndarrays(mean))
            return mean, figures

    count = len(job["owners"])
    strategy = Timed(fraction_evaluate=0, min_fit_clients=count, min_available_clients=count)
    start_server(server_address=address, config=ServerConfig(job["steps"] // local_steps), strategy=strategy)
    (folder / "rounds.json").write_text(json.dumps(rounds))


def evaluate(folder: Path, rounds: list[str], job: dict[str, Any]) -> None:
    """Prints each round's perplexity."""
    import torch

    model, rows, found = _model(job).eval(), np.load(folder / "eval.npy"), []
    for number in rounds:
        _assign(model, list(np.load(folder / f"round-{number}.npz").values()))
        with torch.no_grad():
            found.append(math.exp(np.mean([_loss(model, some).item() for some in np.split(rows, len(rows) // 4)])))
    print(json.dumps(found))


def main() -> None:
    role, folder, *rest = sys.argv[1:]
    job = json.loads(Path(folder, "job.json").read_text())
    if role == "evaluate":
        evaluate(Path(folder), rest, job)
    elif role == "server":
        server(Path(folder), f"127.0.0.1:{rest[0]}", int(rest[1]), job)
    else:
        client(role, Path(folder), f"127.0.0.1:{rest[0]}", int(rest[1]), job)


if __name__ == "__main__":
    main()
