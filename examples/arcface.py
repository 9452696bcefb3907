"""A residual network with an ArcFace head, on MindSpore: python -m examples.arcface"""

from pathlib import Path

import mindspore as ms
from mindspore import Tensor, nn, ops

import splitfl
from examples import digits

JOB = {
    "model.family": "examples.arcface:build",
    "train": {"epochs": 5, "batch_size": 32, "eval_every": 44},
    "optimizer": {"type": "sgd", "lr": 0.05, "weight_decay": 5e-4, "schedule": "polynomial", "decay_steps": 220},
}


def convolution(inputs: int, outputs: int, stride: int = 1) -> nn.Cell:
    return nn.SequentialCell(nn.Conv2d(inputs, outputs, 3, stride), nn.BatchNorm2d(outputs))


class Stem(nn.Cell):
    def __init__(self) -> None:
        super().__init__()
        self.layer = convolution(1, 16)

    def construct(self, images: Tensor) -> dict[str, Tensor]:
        return {"maps": ops.relu(self.layer(images))}


class Residual(nn.Cell):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.body = nn.SequentialCell(convolution(inputs, outputs, stride), nn.ReLU(), convolution(outputs, outputs))
        self.shortcut = nn.Conv2d(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def construct(self, x: Tensor) -> Tensor:
        return ops.relu(self.body(x) + self.shortcut(x))


class Trunk(nn.Cell):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.SequentialCell(Residual(16, 16, 1), Residual(16, 32, 2), nn.Flatten(), nn.Dense(32 * 16, 32))

    def construct(self, maps: Tensor) -> dict[str, Tensor]:
        return {"features": self.layers(maps)}


class ArcFace(nn.Cell):
    """Deng et al., 2019: the angle to the true class's centre must win by a margin."""

    def __init__(self, margin: float = 0.3, scale: float = 16.0) -> None:
        super().__init__()
        self.centres = nn.Dense(32, 10, has_bias=False)
        self.margin, self.scale, self.unit = margin, scale, ops.L2Normalize(1)

    def construct(self, features: Tensor, labels: Tensor) -> dict[str, Tensor]:
        cosines = self.unit(features) @ self.unit(self.centres.weight).T
        angles = ops.acos(cosines.clip(-0.9999, 0.9999)) + self.margin * ops.one_hot(labels, 10).astype(ms.float32)
        loss = ops.cross_entropy(self.scale * ops.cos(angles), labels, reduction="none")
        return {"loss": loss, "scores": self.scale * cosines}


def build(role: str) -> nn.Cell:
    return {"embedding": Stem, "backbone": Trunk, "head": ArcFace}[role]()


if __name__ == "__main__":
    splitfl.train(JOB, digits.write(Path("runs/digits")), out="runs/arcface", processes=True)
