"""PanGu-alpha in the loop of a MindSpore Federated script: python -m examples.upstream_loop"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn

from examples.upstream_loop import networks
from examples.upstream_loop.networks import LENGTH
from splitfl.compat import FLModel, FLYamlData

BATCH = 16


class Perplexity:
    def __init__(self) -> None:
        self.losses: list[float] = []

    def update(self, log_probs: Tensor, input_ids: Tensor) -> None:
        labels = input_ids.asnumpy()[:, 1:].reshape(-1)
        self.losses.append(-log_probs.asnumpy()[np.arange(len(labels)), labels].mean())

    def take(self) -> float:
        losses, self.losses = self.losses, []
        return float(np.exp(np.mean(losses)))


def batch_of(rows: np.ndarray) -> dict[str, Tensor]:
    return {
        "input_ids": Tensor(rows),
        "position_id": Tensor(np.tile(np.arange(LENGTH, dtype=np.int32), (len(rows), 1))),
        "attention_mask": Tensor(np.tile(np.tri(LENGTH, dtype=np.float32), (len(rows), 1, 1))),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parties", type=Path, default=Path(__file__).parent, help="the folder of the three files")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--out", default="runs/upstream-loop")
    options = parser.parse_args()
    ms.set_seed(0)
    text = np.frombuffer("".join(topics.values()).encode(), np.uint8).astype(np.int32)
    rows = np.random.default_rng(0).permutation(text[: -(len(text) % (LENGTH + 1)) or None].reshape(-1, LENGTH + 1))

    def party(name: str, network: nn.Cell, **more: Any) -> FLModel:
        file = FLYamlData(options.parties / f"{name}.yaml")
        # Upstream's own files name an optimizer that its script supplies.
        supplied = (
            None if hasattr(nn, file.opts[0]["type"]) else nn.Adam(network.trainable_params(), 3e-3, loss_scale=1024.0)
        )
        return FLModel(file, network, optimizers=supplied, **more)

    scores, perplexity = networks.LogProbabilities(), Perplexity()
    embedding, backbone = party("embedding", networks.Embedding()), party("backbone", networks.Backbone())
    head = party("head", networks.Loss(scores), metrics=perplexity, eval_network=scores)

    def evaluate() -> None:
        batch = batch_of(rows[-4 * BATCH :])
        head.eval_one_step(batch, backbone.forward_one_step(batch, embedding.forward_one_step(batch)))
        print(f"perplexity {perplexity.take():.2f}")

    evaluate()
    for step in range(options.steps):
        batch = batch_of(rows[: -4 * BATCH].take(range(step * BATCH, (step + 1) * BATCH), 0, mode="wrap"))
        embedded = embedding.forward_one_step(batch)
        hidden = backbone.forward_one_step(batch, embedded)
        print(f"step {step + 1}: loss {float(head.forward_one_step(batch, hidden)['output']):.4f}")
        from_head = head.backward_one_step(batch, hidden)
        from_backbone = backbone.backward_one_step(batch, embedded, sens=from_head)
        embedding.backward_one_step(batch, sens=from_backbone)
    for model in (embedding, backbone, head):
        model.save_ckpt(options.out)
    evaluate()


main()
