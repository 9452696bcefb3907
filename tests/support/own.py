"""Small models of a user's own, on each engine. Their cuts carry a matrix, an integer tensor and a scalar."""

import numpy as np


def on_torch(role, classes=3):
    import torch
    from torch import nn

    class Embedding(nn.Sequential):
        def forward(self, **inputs):
            (x,) = inputs.values()
            hidden = super().forward(x.flatten(1)[:, :6])
            return {"hidden": hidden, "groups": (x.flatten(1)[:, 0] > 0).long(), "penalty": hidden.tanh().mean()}

    class Backbone(nn.Sequential):
        def forward(self, hidden, groups, penalty):
            return {"hidden": super().forward(hidden.relu_()).tanh() + groups[:, None], "penalty": penalty}

    class Head(nn.Linear):
        def forward(self, hidden, penalty, labels):
            scores = super().forward(hidden)
            return {"loss": torch.nn.functional.cross_entropy(scores, labels.long()) + 0.1 * penalty, "scores": scores}

    if role == "embedding":
        return Embedding(nn.Linear(6, 8, bias=False), nn.BatchNorm1d(8))
    if role == "backbone":  # A linear layer gives a view of three dimensions, which the next changes in place.
        return Backbone(nn.Unflatten(1, (1, 8)), nn.Linear(8, 8), nn.LeakyReLU(0.9, inplace=True), nn.Flatten())
    return Head(8, classes)


def on_mindspore(role, classes=3):
    import mindspore as ms
    from mindspore import nn, ops

    class Embedding(nn.SequentialCell):
        def construct(self, x):
            hidden = super().construct(x)
            return {"hidden": hidden, "groups": (x[:, 0] > 0).astype(ms.int32), "penalty": hidden.square().mean()}

    class Backbone(nn.Dense):
        def construct(self, hidden, groups, penalty):
            return {"hidden": super().construct(ops.relu(hidden)).tanh() + groups[:, None], "penalty": penalty}

    class Head(nn.Dense):
        def construct(self, hidden, penalty, labels):
            scores = super().construct(hidden)
            return {"loss": ops.cross_entropy(scores, labels.astype(ms.int32)) + 0.1 * penalty, "scores": scores}

    if role == "embedding":
        return Embedding(nn.Dense(6, 8, has_bias=False), nn.BatchNorm1d(8))
    return Backbone(8, 8) if role == "backbone" else Head(8, classes)


def mixed(role):
    return (on_torch if role == "backbone" else on_mindspore)(role)


def arrays(count, seed=0):
    x = np.random.default_rng(seed).standard_normal((count, 6), np.float32)
    return {"x": x, "labels": x[:, 1:4].argmax(1), "ids": np.array([f"row {row}" for row in range(count)])}


def own_job(folder, engine):
    """Five batches of training rows and three more, and held-out rows that end in a short batch."""
    np.savez(folder / "train.npz", **arrays(43))
    np.savez(folder / "eval.npz", **arrays(21, seed=1))
    return engine | {
        "model.family": f"tests.support.own:on_{engine['parties.head.engine']}",
        "data.train": str(folder / "train.npz"),
        "data.eval": str(folder / "eval.npz"),
        "data.shuffle": False,
        "train.batch_size": 8,
        "train.steps": 8,
        "optimizer.lr": 0.03,
        "optimizer.warmup_steps": 0,
    }
