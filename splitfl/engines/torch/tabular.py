"""The tabular family's modules on PyTorch. `splitfl.tasks.tabular` describes them, and sets their first weights."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn


class Embedding(nn.Module):
    def __init__(self, sizes: Sequence[int], table: tuple[int, int] | None = None) -> None:
        super().__init__()
        self.dense = nn.Linear(sizes[0], sizes[1])
        if table:
            self.table = nn.Parameter(torch.zeros(table))

    def forward(self, features: Tensor, categories: Tensor | None = None) -> Tensor:
        if categories is not None:
            features = torch.cat([features, nn.functional.embedding(categories, self.table).flatten(1)], 1)
        return torch.tanh(self.dense(features))


class Backbone(nn.Module):
    def __init__(self, sizes: Sequence[int]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in pairwise(sizes))

    def forward(self, **parts: Tensor) -> Tensor:
        hidden = torch.cat([parts[name] for name in sorted(parts)], 1)
        for layer in self.layers:
            hidden = torch.relu(layer(hidden))
        return hidden


class Head(nn.Module):
    def __init__(self, sizes: Sequence[int]) -> None:
        super().__init__()
        self.dense = nn.Linear(sizes[0], sizes[1])

    def forward(self, hidden: Tensor, labels: Tensor, weights: Tensor | None = None) -> dict[str, Tensor]:
        scores = self.dense(hidden).float()
        if labels.is_floating_point():
            loss = (scores[:, 0] - labels).square()
        else:
            is_right = labels[:, None] == torch.arange(scores.shape[1], device=labels.device)
            loss = -(scores.log_softmax(1) * is_right).sum(1)
        return {"loss": loss if weights is None else loss * weights, "scores": scores}
