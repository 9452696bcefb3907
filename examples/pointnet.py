"""PointNet (Qi et al., 2017) on digits as clouds of points, on PyTorch: python -m examples.pointnet

The penalty on its feature transform arises in the embedding. It travels with the cut to the head, which adds it to the
loss.
"""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import splitfl
from examples import digits

JOB = {
    "model.family": "examples.pointnet:build",
    "train": {"epochs": 15, "batch_size": 32, "eval_every": 220},
    "optimizer": {"lr": 5e-3, "weight_decay": 0.01, "decay_steps": 660},
    "parties": {role: {"engine": "torch"} for role in ("embedding", "backbone", "head")},
}
WIDTH = 16


def per_point(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Conv1d(inputs, outputs, 1, bias=False), nn.BatchNorm1d(outputs), nn.ReLU())


class Transformed(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.features, self.summary = per_point(3, WIDTH), per_point(WIDTH, 32)
        self.transform = nn.Linear(32, WIDTH * WIDTH)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        places = torch.cartesian_prod(*[torch.linspace(-1, 1, 8, device=images.device)] * 2).T
        x = self.features(torch.cat([places.expand(len(images), -1, -1), images.flatten(2)], 1))
        identity = torch.eye(WIDTH, device=images.device)
        matrix = identity + 0.1 * self.transform(self.summary(x).amax(2)).unflatten(1, (WIDTH, WIDTH))
        return {"points": matrix @ x, "penalty": (matrix @ matrix.mT - identity).square().sum((1, 2))}


class Pooled(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(per_point(WIDTH, 64), per_point(64, 192))

    def forward(self, points: Tensor, penalty: Tensor) -> dict[str, Tensor]:
        return {"shape": self.layers(points).amax(2), "penalty": penalty}


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(192, 128, bias=False), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, 10))

    def forward(self, shape: Tensor, penalty: Tensor, labels: Tensor) -> dict[str, Tensor]:
        scores = self.layers(shape)
        return {"loss": F.cross_entropy(scores, labels.long(), reduction="none") + 1e-3 * penalty, "scores": scores}


def build(role: str) -> nn.Module:
    return {"embedding": Transformed, "backbone": Pooled, "head": Classifier}[role]()


if __name__ == "__main__":
    splitfl.train(JOB, digits.write(Path("runs/digits")), out="runs/pointnet", processes=True)
