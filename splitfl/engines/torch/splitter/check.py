"""Tries a split on a tiny version of the model, against the whole of that version."""

import copy
import functools
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from splitfl.core.tensors import EXTENTS, HIDDEN, IDS, LOSSES, PIXELS, STARTS
from splitfl.engines.sequence import Run
from splitfl.engines.torch.splitter import cuts
from splitfl.engines.torch.splitter.blocks import Stack
from splitfl.engines.torch.splitter.decoding import DECODERS, Packed
from splitfl.engines.torch.splitter.logits import OutputLayer
from splitfl.engines.torch.splitter.objectives import SAMPLE_LENGTH, Given, Objective
from splitfl.engines.torch.splitter.slice import Slice
from splitfl.models.spec import Part

TOLERANCE = 1e-5
# Generation, and a packed row, add in another order than the whole model does.
_ROUNDING = 1e-4
_CPU = torch.device("cpu")
# Two texts take turns and change places, and one of them ends.
_ROUNDS = (
    [Run(0, 0, 5)],
    [Run(1, 0, 3), Run(0, 5, 3)],
    [Run(0, 8, 1), Run(1, 3, 1)],
    [Run(0, 0, 0), Run(1, 4, 1)],
)
_LONG_CACHE = 1 << 15


class Differs(Exception):
    pass


class Abilities(NamedTuple):
    """Of a causal language model, once it is split."""

    # It keeps apart the documents of one row.
    packs: bool = False
    # Its loss can be computed a few tokens at a time.
    chunks: bool = False
    # The first of `DECODERS` that gives its logits. None: it cannot generate.
    decoder: str | None = None

    @property
    def rewinds(self) -> bool:
        """Whether a text can go on from an earlier token, or from one of another text."""
        return self.decoder == "packed"


class Trial:
    def __init__(self, whole: Any, stack: Stack, objective: Objective, parts: Sequence[Part]) -> None:
        """Each part is a model of its own, which shares nothing with the whole but its weights."""
        self._whole, self._objective, self._sample = whole, objective, sample_of(whole, objective)
        # Other data than `whole` has run on, so that nothing that it has kept from then can stand in for a cut.
        self._sample |= {name: x.flip(-1) for name, x in self._sample.items() if name in objective.secrets}
        found = cuts.find(self._twin(), stack, objective)
        self._slices = [Slice(self._twin(), found, part, _CPU) for part in parts]
        self._tied = whole.get_parameter(found.tied) if found.tied else None

    def check_training(self) -> None:
        weights = {name: weight for name, weight in self._whole.named_parameters() if weight.requires_grad}
        ours, theirs = self._split_losses(self._sample), losses_of(self._whole, self._objective, self._sample)
        _compare("its loss", ours, theirs, TOLERANCE)
        gradients = [
            torch.autograd.grad(losses.mean(), list(weights.values()), allow_unused=True, materialize_grads=True)
            for losses in (ours, theirs)
        ]
        scale = max(float(gradient.norm()) for gradient in gradients[1])
        for name, one, other in zip(weights, *gradients, strict=True):
            _compare(f"the gradient of {name}", one, other, TOLERANCE, scale)

    @torch.no_grad()
    def abilities(self) -> Abilities:
        """Raises `Differs` if the model is not causal."""
        ids, half = self._sample[IDS], SAMPLE_LENGTH // 2
        changed = torch.cat([ids[:, :half], ids.roll(1, 0)[:, half:]], 1)
        logits = [self._whole(input_ids=one, use_cache=False).logits[:, :half] for one in (ids, changed)]
        if not _passes(lambda: _compare("", logits[0], logits[1], 10 * _ROUNDING)):
            raise Differs("a token sees those after it, so it is no causal language model")
        decoder = next((name for name in DECODERS if _passes(functools.partial(self._check_decoding, name))), None)
        return Abilities(_passes(self._check_packing), _passes(self._check_chunks), decoder)

    def _check_packing(self) -> None:
        starts, at = torch.zeros_like(self._sample[STARTS]), SAMPLE_LENGTH // 2
        starts[:, at] = 1
        packed = self._through(self._sample | {STARTS: starts}).logits[:, at:]
        alone = {name: x[:, at:] for name, x in self._sample.items()}
        _compare("", packed, self._whole(**self._objective.arguments(self._whole, alone, _CPU)).logits, _ROUNDING)

    @torch.enable_grad()
    def _check_chunks(self) -> None:
        layer = OutputLayer(self._slices[-1].model)
        hidden = layer.run_without(lambda: self._through(self._sample))[HIDDEN].detach().flatten(0, 1)
        whole = self._whole(**self._objective.arguments(self._whole, self._sample, _CPU)).logits.flatten(0, 1)
        for chunk in (slice(1), slice(1, SAMPLE_LENGTH + 2)):
            logits = (hidden[chunk] @ layer.table.detach().T).requires_grad_()
            if layer.finish:
                logits = layer.finish(logits)
            _compare("", logits, whole[chunk], _ROUNDING)
            logits.sum().backward()  # The second fails if the chunks share a part of their graphs.

    def _check_decoding(self, name: str) -> None:
        if not all(port.axes for part in self._slices for port in part.onward.values()):
            raise Differs
        ids, decoders = self._sample[IDS], [DECODERS[name](part) for part in self._slices]
        for decoder in decoders:
            if isinstance(decoder, Packed):  # A model that goes by the cache's length may show it only in a long text.
                vars(decoder.cache)["get_seq_length"] = lambda *_, **__: _LONG_CACHE
        for runs in _ROUNDS:
            texts = [(ids[run.text, None, : run.past + run.count], run.past) for run in runs if run.count]
            flowing = self._first({IDS: torch.cat([text[:, past:] for text, past in texts], 1)})
            for decoder in decoders:
                flowing = decoder.extend(flowing, runs, False)
            alone = [self._whole(input_ids=text, use_cache=False).logits[:, -1] for text, _ in texts]
            _compare("", flowing[HIDDEN], torch.cat(alone), _ROUNDING)

    def _split_losses(self, given: Given) -> Tensor:
        return self._objective.score(self._through(given), given)[LOSSES]

    def _through(self, given: Given) -> Any:
        """Each part is given what its party would have."""
        flowing = self._first(given)
        for one in self._slices:
            names = {STARTS, EXTENTS} | (self._objective.secrets if one.part.embeds else set())
            own = {name: x for name, x in given.items() if name in names or (one.part.scores and name != PIXELS)}
            flowing = one.run(one.model, self._objective.arguments(one.model, own, _CPU), flowing)
        return flowing

    def _first(self, given: Given) -> Given:
        if self._tied is None:
            return {name: x for name, x in given.items() if name == IDS}
        padding = getattr(self._whole.get_input_embeddings(), "padding_idx", None)
        return {IDS: given[IDS], HIDDEN: torch.nn.functional.embedding(given[IDS], self._tied, padding)}

    def _twin(self) -> Any:
        return copy.deepcopy(self._whole, {id(weight): weight for weight in self._whole.parameters()})


def sample_of(model: Any, objective: Objective) -> Given:
    return {name: torch.from_numpy(array) for name, array in objective.sample(model.config).items()}


def losses_of(model: Any, objective: Objective, given: Given) -> Tensor:
    return objective.score(model(**objective.arguments(model, given, _CPU)), given)[LOSSES]


def _compare(what: str, ours: Tensor, theirs: Tensor, tolerance: float, scale: float = 0.0) -> None:
    gap = float((ours - theirs).detach().norm()) / max(scale, float(theirs.detach().norm()), 1e-30)
    if not gap <= tolerance:
        raise Differs(f"{what} differs from the whole model's by {gap:.1e}")


def _passes(check: Callable[[], None]) -> bool:
    with suppress(Exception):  # A model that lacks an ability fails in any way at all.
        check()
        return True
    return False
