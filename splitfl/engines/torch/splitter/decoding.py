"""Generation through a slice. A decoder takes and gives tensors of (1, tokens, ...), with the runs' tokens in order.

Its `extend` is as a stage's: the last part gives each run's `scored` logits. If no run has tokens, it gives nothing.
What crosses a cut is the same for every kind of decoder.
"""

import functools
import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

from splitfl.core.tensors import HIDDEN, IDS
from splitfl.engines.sequence import CacheIndex, Run
from splitfl.engines.torch.device import to_device
from splitfl.engines.torch.splitter import skeleton
from splitfl.engines.torch.splitter.objectives import Given
from splitfl.engines.torch.splitter.slice import Slice
from splitfl.engines.torch.splitter.unknown import Unknown, known

_CACHE_KEYWORDS = ("cache", "past_key_values", "cache_params")


class Packed:
    """All the texts go through the model at once, and share a KV cache as they do on the fused kernels."""

    def __init__(self, part: Slice) -> None:
        self._slice, self._index = part, CacheIndex()
        self.cache = DynamicCache(config=part.model.config)
        if not _may_share(part.model, self.cache):
            raise TypeError("the model's texts cannot share a cache")
        # The last entries are not any one text's last, so a window is left to the mask.
        self.cache.layers = [DynamicLayer() for _ in self.cache.layers]

    def extend(self, given: Given, runs: Sequence[Run], fresh: bool) -> Given:
        device, stay = next(iter(given.values())).device, self._index.advance(runs, fresh)
        if stay is not None:
            kept = to_device(stay, device)
            for layer in self.cache.layers:
                if layer.is_initialized:
                    own = kept if layer.keys.device == device else stay  # Another party's is counted on the host.
                    layer.keys, layer.values = layer.keys[:, :, own], layer.values[:, :, own]
        if not any(run.count for run in runs):
            return {}
        positions, ends = (to_device(x, device).long() for x in (self._index.positions, self._index.ends))
        with self._masking(device):
            return _run(self._slice, given, self.cache, ends, position_ids=positions)

    @contextmanager
    def _masking(self, device: torch.device) -> Iterator[None]:
        """Each of the model's own rules, such as a window, is applied to the tokens' places within their texts."""
        configs = list(skeleton.parts_of(self._slice.model.config))
        kind = self._slice.model.config.get_text_config()._attn_implementation
        plain = ALL_MASK_ATTENTION_FUNCTIONS[kind]
        visible = to_device(self._index.visible()[0, 0], device)
        keys = to_device(self._index.places, device).long()
        queries = keys[-len(visible) :]

        def make_mask(**options: Any) -> Any:
            if not any(options.get("config") is config for config in configs):  # Another thread's model.
                return plain(**options)

            def sees(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
                return visible[query, key] & options["mask_function"](row, head, queries[query], keys[key])

            return plain(**options | {"mask_function": sees, "q_offset": 0, "allow_is_causal_skip": False})

        ALL_MASK_ATTENTION_FUNCTIONS[kind] = make_mask
        try:
            yield
        finally:
            del ALL_MASK_ATTENTION_FUNCTIONS[kind]


class Separate:
    """Each text goes through the model alone, with a state of its own, as a recurrent model needs."""

    def __init__(self, kind: Callable[[Slice], "_Cached | _Uncached"], part: Slice) -> None:
        self._kind, self._slice = kind, part
        self._texts: dict[int, _Cached | _Uncached] = {}

    def extend(self, given: Given, runs: Sequence[Run], fresh: bool) -> Given:
        if fresh:
            self._texts.clear()
        pieces, start = list[Given](), 0
        for run in runs:
            if not run.past:
                self._texts.pop(run.text, None)
            if run.count:
                if run.text not in self._texts:
                    self._texts[run.text] = self._kind(self._slice)
                pieces.append(self._texts[run.text].extend(_tokens(given, start, run.count), run))
                start += run.count
        return _joined(pieces, 0 if self._slice.part.scores else 1) if pieces else {}


class _Cached:
    def __init__(self, part: Slice) -> None:
        self._slice, self._cache = part, DynamicCache(config=part.model.config)

    def extend(self, given: Given, run: Run) -> Given:
        return _run(self._slice, given, self._cache, run.scored, attention_mask=_all_seen(given, run))


class _Stepped(_Cached):
    """For a model, such as Mamba, that goes on from its state by only one token at a time."""

    def extend(self, given: Given, run: Run) -> Given:
        if not run.past:
            return super().extend(given, run)
        pieces = [_run(self._slice, _tokens(given, at, 1), self._cache, 1) for at in range(run.count)]
        return _joined(pieces[-run.scored :], 0) if self._slice.part.scores else _joined(pieces, 1)


class _Uncached:
    """For a model whose cache does not survive a split. It goes through the whole text each time."""

    def __init__(self, part: Slice) -> None:
        self._slice, self._history = part, Given()

    def extend(self, given: Given, run: Run) -> Given:
        self._history = _joined([self._history, given], 1) if run.past else given
        result = _run(self._slice, self._history, None, run.scored, attention_mask=_all_seen(given, run))
        return result if self._slice.part.scores else _tokens(result, run.past, run.count)


# The fastest first.
DECODERS: dict[str, Callable[[Slice], Packed | Separate]] = {
    "packed": Packed,
    "cached": functools.partial(Separate, _Cached),
    "stepped": functools.partial(Separate, _Stepped),
    "uncached": functools.partial(Separate, _Uncached),
}


def _all_seen(given: Given, run: Run) -> Tensor:
    return torch.ones(1, run.past + run.count, dtype=torch.long, device=next(iter(given.values())).device)


def _tokens(given: Given, start: int, count: int) -> Given:
    return {name: x[:, start : start + count] for name, x in given.items()}


def _joined(pieces: Sequence[Given], axis: int) -> Given:
    return {name: torch.cat([one[name] for one in pieces], axis) for name in pieces[0]}


def _run(part: Slice, given: Given, cache: DynamicCache | None, ends: Tensor | int, **arguments: Any) -> Given:
    """The last part gives the logits at the places `ends`, or after that many of the last tokens."""
    keywords, first = inspect.signature(part.model.forward).parameters, next(iter(given.values()))
    arguments[IDS] = given[IDS].long() if IDS in given else Unknown(first.shape[:2], torch.long, first.device, IDS)
    arguments["use_cache"] = cache is not None
    if cache is not None:
        arguments[next(keyword for keyword in _CACHE_KEYWORDS if keyword in keywords)] = cache
    if "logits_to_keep" in keywords:
        arguments["logits_to_keep"] = ends
    if part.balances:
        arguments["output_router_logits"] = False
    result = part.run(part.model, arguments, given)
    if not part.part.scores:
        return result
    logits = known(result.logits)[0]
    if isinstance(ends, int):
        return {HIDDEN: logits[-ends:]}
    return {HIDDEN: logits if "logits_to_keep" in keywords else logits[ends]}


def _may_share(model: Any, cache: DynamicCache) -> bool:
    """Rules out what would go wrong only in texts that are longer than those of the trial in `check.py`."""
    if any(type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer) for layer in cache.layers):
        return False
    # Such rotary frequencies follow the longest text.
    if any(re.search("dynamic|longrope", str(getattr(module, "rope_type", ""))) for module in model.modules()):
        return False
    # A mask that is built in goes by a key's place in the cache.
    return not any(buffer.ndim == 4 for buffer in model.buffers())
