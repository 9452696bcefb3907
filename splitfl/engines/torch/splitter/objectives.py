"""For each of transformers' auto classes: what the model is called with, and what is made of its output."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from splitfl.core import seeds
from splitfl.core.tensors import (
    BOXES,
    EXTENTS,
    IDS,
    LABELS,
    LOSSES,
    NO_LABEL,
    PIXELS,
    PREDICTED,
    SCORES,
    SEGMENTS,
    STARTS,
    WEIGHTS,
    Tensors,
)
from splitfl.engines import sequence
from splitfl.engines.torch.device import to_device
from splitfl.engines.torch.splitter.unknown import Unknown, known
from splitfl.models.auto import AutoModel

# Of the batch on which a model is traced and checked. No other size of a model is likely to be one of these.
SAMPLE_ROWS, SAMPLE_LENGTH = 3, 13
SAMPLE_SIDE = 64
# Beams and penalties choose among far fewer of the likeliest tokens than this.
_SEARCHED_TOKENS = 64
Given = dict[str, Tensor]
# These stay on the host, which would otherwise wait for the device to read them.
ON_HOST = (STARTS, EXTENTS)


class Objective:
    """As it stands, it classifies texts."""

    # What a backbone is never given.
    secrets = frozenset({IDS, SEGMENTS, PIXELS})

    def table(self, model: Any) -> Tensor | None:
        return model.get_input_embeddings().weight

    def sample(self, config: Any) -> Tensors:
        shape, size = (SAMPLE_ROWS, SAMPLE_LENGTH), min(100, config.get_text_config().vocab_size)
        extents = np.array([[SAMPLE_LENGTH - 2 * row, SAMPLE_LENGTH] for row in range(SAMPLE_ROWS)])
        ids = seeds.generator("sample").integers(min(5, size - 1), size, shape)
        end = getattr(config, "eos_token_id", None)
        if getattr(config, "is_encoder_decoder", False) and isinstance(end, int):
            ids[:, SAMPLE_LENGTH // 2] = end  # Such a model classifies a text by its end.
        return {IDS: ids, EXTENTS: extents} | _targets(np.arange(SAMPLE_ROWS) % 2)

    def arguments(self, model: Any, given: Given, device: torch.device) -> dict[str, Any]:
        mask = _mask(given[EXTENTS], device)
        segments = {SEGMENTS: given[SEGMENTS].long()} if SEGMENTS in given else {}
        found = {IDS: _ids(given, mask.shape, device), "attention_mask": mask} | segments | _no_cache(model)
        if getattr(model.config, "is_encoder_decoder", False) and LABELS not in given:  # It stops before the decoder.
            found["decoder_input_ids"] = Unknown((len(mask), 1), torch.long, device, LABELS)
        return found

    def score(self, output: Any, given: Given) -> Given:
        """The losses, in the shape of their weights, and what predictions are made from."""
        scores = known(output.logits).float()
        return {LOSSES: F.cross_entropy(scores, given[LABELS].long(), reduction="none"), SCORES: scores}


class Scoring(Objective):
    """A task's own loss for a text, whose labels have a number for each of the head's outputs."""

    def __init__(self, losses: Callable[[Tensor, Tensor], Tensor]) -> None:
        self._losses = losses

    def sample(self, config: Any) -> Tensors:
        return super().sample(config) | {LABELS: np.eye(SAMPLE_ROWS, config.num_labels, dtype=np.float32)}

    def score(self, output: Any, given: Given) -> Given:
        scores = known(output.logits).float()
        return {LOSSES: self._losses(scores, given[LABELS]), SCORES: scores}


class Tagging(Objective):
    def sample(self, config: Any) -> Tensors:
        return (found := super().sample(config)) | _targets(found[IDS] % 2)

    def score(self, output: Any, given: Given) -> Given:
        logits = known(output.logits)
        labels, rest = given[LABELS][:, : logits.shape[1]].long(), (0, given[LABELS].shape[1] - logits.shape[1])
        losses = F.cross_entropy(
            logits.float().flatten(0, 1), labels.flatten(), ignore_index=NO_LABEL, reduction="none"
        )
        return {LOSSES: F.pad(losses.view_as(labels), rest), PREDICTED: F.pad(logits.argmax(-1), rest)}


class Translating(Tagging):
    def arguments(self, model: Any, given: Given, device: torch.device) -> dict[str, Any]:
        found = super().arguments(model, given, device)
        if LABELS not in given:
            return found
        return found | {LABELS: given[LABELS][:, : int((given[LABELS] != NO_LABEL).sum(1).max())].long().contiguous()}


class NextToken(Objective):
    def sample(self, config: Any) -> Tensors:
        ids = super().sample(config)[IDS]
        return {IDS: ids, STARTS: np.zeros(ids.shape, np.uint8)} | _targets(np.roll(ids, -1, 1))

    def arguments(self, model: Any, given: Given, device: torch.device) -> dict[str, Any]:
        starts = given[STARTS]
        found = {IDS: _ids(given, starts.shape, device), "use_cache": False}
        if starts[:, 1:].any():  # transformers finds packed documents by their positions, where there is no mask.
            found["position_ids"] = to_device(sequence.positions(starts.numpy()), device).long()
        else:
            found["attention_mask"] = torch.ones(starts.shape, dtype=torch.long, device=device)
        if LABELS in given and getattr(model.config.get_text_config(), "output_router_logits", False):
            # The model then gives what it adds to the cross-entropy: the loss that balances its experts.
            model.loss_function, found[LABELS] = lambda *_, **__: torch.zeros((), device=device), given[LABELS]
        return found

    def score(self, output: Any, given: Given) -> Given:
        if LABELS not in given:
            return {SCORES: known(output.logits)}
        labels = given[LABELS].long()
        losses = F.cross_entropy(known(output.logits).float().flatten(0, 1), labels.flatten(), reduction="none")
        return {LOSSES: losses.view_as(labels) + (0 if output.loss is None else known(output.loss))}


class Seeing(Objective):
    def table(self, model: Any) -> Tensor | None:
        return None

    def sample(self, config: Any) -> Tensors:
        side = getattr(config, "image_size", None) or SAMPLE_SIDE
        size = (side, side) if isinstance(side, int) else tuple(side)
        pixels = seeds.Seeded(0).normal((SAMPLE_ROWS, getattr(config, "num_channels", 3), *size), "sample")
        return {PIXELS: pixels, EXTENTS: np.tile(size, (SAMPLE_ROWS, 2))} | _targets(np.arange(SAMPLE_ROWS) % 2)

    def arguments(self, model: Any, given: Given, device: torch.device) -> dict[str, Any]:
        shape = len(given[EXTENTS]), getattr(model.config, "num_channels", 3), *given[EXTENTS][0, 2:].tolist()
        return {PIXELS: given[PIXELS] if PIXELS in given else Unknown(shape, torch.float32, device, PIXELS)}


class Detecting(Seeing):
    """Its labels are (rows, objects), with `NO_LABEL` where a row has fewer, and its boxes are (rows, objects, 4)."""

    def sample(self, config: Any) -> Tensors:
        found, boxes = super().sample(config), np.full((SAMPLE_ROWS, 1, 4), 0.4, np.float32)
        return found | {LABELS: np.zeros((SAMPLE_ROWS, 1), np.int64), BOXES: boxes}

    def arguments(self, model: Any, given: Given, device: torch.device) -> dict[str, Any]:
        found = super().arguments(model, given, device) | {"pixel_mask": _mask(given[EXTENTS], device)}
        if LABELS in given:
            rows = zip(given[LABELS].long(), given[BOXES], given[LABELS] != NO_LABEL, strict=True)
            found[LABELS] = [{"class_labels": labels[real], "boxes": boxes[real]} for labels, boxes, real in rows]
        return found

    def score(self, output: Any, given: Given) -> Given:
        """The model's own loss is a mean over the objects of all the rows."""
        losses = known(output.loss).expand(len(given[LABELS]))
        return {LOSSES: losses, SCORES: output.logits, BOXES: output.pred_boxes}


_BY_AUTO_CLASS: dict[str, type[Objective]] = {
    "AutoModelForCausalLM": NextToken,
    "AutoModelForSeq2SeqLM": Translating,
    "AutoModelForSequenceClassification": Objective,
    "AutoModelForTokenClassification": Tagging,
    "AutoModelForImageClassification": Seeing,
    "AutoModelForObjectDetection": Detecting,
}


def objective_of(model: AutoModel) -> Objective:
    return Scoring(model.losses) if model.losses else _BY_AUTO_CLASS[model.auto_class]()


def may_be_written(output: Any, given: Given) -> bool:
    """Whether a search could write the target of any row. If not, an evaluation need not wait for it.

    A target's first token is often forced, and a row that is to be predicted has no other.
    """
    logits = known(output.logits)[:, 1:]
    labels = given[LABELS][:, 1 : 1 + logits.shape[1]].long()
    ranks = (logits > logits.gather(-1, labels.clamp(min=0)[..., None])).sum(-1)
    return bool(((ranks < _SEARCHED_TOKENS) | (labels == NO_LABEL)).all(1).any())


def _targets(labels: np.ndarray) -> Tensors:
    return {LABELS: labels, WEIGHTS: np.ones(labels.shape, np.float32)}


def _ids(given: Given, shape: torch.Size, device: torch.device) -> Tensor:
    return given[IDS].long() if IDS in given else Unknown(shape, torch.long, device, IDS)


def _mask(extents: Tensor, device: torch.device) -> Tensor:
    """1 where there is no padding."""
    rank = extents.shape[1] // 2
    mask = np.zeros((len(extents), *extents[0, rank:].tolist()), np.uint8)
    for row, sizes in zip(mask, extents[:, :rank].tolist(), strict=True):
        row[tuple(map(slice, sizes))] = 1
    return to_device(mask, device).long()


def _no_cache(model: Any) -> dict[str, Any]:
    return {"use_cache": False} if getattr(model.config, "use_cache", False) else {}
