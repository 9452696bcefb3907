"""The baselines on PyTorch: PanGu-alpha from stock modules, as one model or as three ranks under 1F1B.

python -m benchmarks.torch_baselines STEPS MICRO_BATCHES [RANK FOLDER]
"""

import json
import sys
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks import shape
from benchmarks.shape import BATCH, FFN, HEADS, HIDDEN, LAYERS, LENGTH, VOCAB


class Layer(nn.Module):
    def __init__(self, asks: bool = False) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(HIDDEN), nn.LayerNorm(HIDDEN)
        self.asking = nn.Sequential(nn.Embedding(LENGTH, HIDDEN), nn.Linear(HIDDEN, HIDDEN)) if asks else None
        self.inputs, self.output = nn.Linear(HIDDEN, (3 - asks) * HIDDEN), nn.Linear(HIDDEN, HIDDEN)
        self.up, self.down = nn.Linear(HIDDEN, FFN), nn.Linear(FFN, HIDDEN)

    def forward(self, x: Tensor) -> Tensor:
        parts = list(self.inputs(self.norm1(x)).split(HIDDEN, -1))
        if self.asking:
            parts.insert(0, self.asking(torch.arange(LENGTH).expand(len(x), -1)))
        query, key, value = (part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in parts)
        x = x + self.output(
            F.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2).flatten(2)
        )
        inner = self.up(self.norm2(x))
        return x + self.down(inner * torch.sigmoid(1.702 * inner))


class Embedding(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.places = (nn.Parameter(0.04 * torch.randn(count, HIDDEN)) for count in (VOCAB, LENGTH))

    def forward(self, ids: Tensor) -> Tensor:
        return F.embedding(ids, self.words) + self.places


def parts() -> tuple[list[nn.Module], list[nn.Parameter]]:
    """The three slices, and the embedding table as the first and the last hold it."""
    torch.manual_seed(0)
    embedding, scores = Embedding(), nn.Linear(HIDDEN, VOCAB, bias=False)
    scores.weight = embedding.words
    backbone = nn.Sequential(*(Layer() for _ in range(LAYERS - 1)))
    return [embedding, backbone, nn.Sequential(nn.LayerNorm(HIDDEN), Layer(asks=True), scores)], [embedding.words]


def loss_of(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())


def timed(model: nn.Module, steps: int, gradients: Callable[[Tensor, Tensor], None]) -> list[float]:
    optimizer = torch.optim.AdamW(model.parameters(), shape.LR, shape.BETAS, weight_decay=shape.DECAY, fused=True)
    times = []
    for batch in torch.from_numpy(shape.rows(steps * BATCH)).long().view(steps, BATCH, -1):
        began = time.perf_counter()
        gradients(batch[:, :-1].contiguous(), batch[:, 1:].contiguous())
        optimizer.step()
        optimizer.zero_grad()
        times.append(time.perf_counter() - began)
    return times


def unsplit(steps: int, micro_batches: int) -> list[float]:
    model = nn.Sequential(*parts()[0])

    def gradients(inputs: Tensor, labels: Tensor) -> None:
        for some, theirs in zip(inputs.chunk(micro_batches), labels.chunk(micro_batches), strict=True):
            (loss_of(model(some), theirs) / micro_batches).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)

    return timed(model, steps, gradients)


def pipelined(steps: int, micro_batches: int, rank: int, folder: str) -> list[float]:
    """The two ends each hold the tied table and add up its gradient, as Megatron does."""
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=3)
    ends, (slices, (table,)) = dist.new_group([0, 2]), parts()
    model = slices[rank]
    schedule = Schedule1F1B(PipelineStage(model, rank, 3, torch.device("cpu")), micro_batches, loss_of)
    counted = [weight for weight in model.parameters() if rank == 0 or weight is not table]

    def gradients(inputs: Tensor, labels: Tensor) -> None:
        schedule.step(*[inputs] * (rank == 0), target=labels if rank == 2 else None, return_outputs=False)
        if rank != 1:
            dist.all_reduce(table.grad, group=ends)
        squared = nn.utils.get_total_norm([weight.grad for weight in counted if weight.grad is not None]) ** 2
        dist.all_reduce(squared)
        nn.utils.clip_grads_with_norm_(model.parameters(), 1.0, squared.sqrt())

    times = timed(model, steps, gradients)
    dist.destroy_process_group()
    return times


if __name__ == "__main__":
    count, micro, *place = sys.argv[1:]
    print(
        json.dumps(
            pipelined(int(count), int(micro), int(place[0]), place[1]) if place else unsplit(int(count), int(micro))
        )
    )
