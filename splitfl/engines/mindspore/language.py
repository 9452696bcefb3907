"""A slice of a language model on MindSpore, as a chain of segments that are each differentiated on their own.

So a segment's weight gradients are added up, and freed, before the next one's exist. To recompute a segment is
simply not to record it.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import mindspore as ms
import numpy as np
from mindspore import Tensor, ops

from splitfl.core import seeds
from splitfl.core.tensors import HIDDEN, LABELS, LOSSES, STARTS, WEIGHTS, Tensors
from splitfl.engines import sequence
from splitfl.engines.lora_dropout import LoraDropout
from splitfl.engines.mindspore import LOCK, autograd, cells, layers
from splitfl.engines.mindspore.long_attention import LongAttention
from splitfl.engines.mindspore.stage import MindSporeStage
from splitfl.engines.sequence import Run
from splitfl.engines.stage import AnswerLoss, LanguageStageSpec, MicroBatch, loss_chunks
from splitfl.models.families import QUERY_LAYER, QUERY_TABLE, family_of, output_table
from splitfl.models.partition import LORA_A

_MASKED = np.float32(-1e9)
# Of a micro-batch of long rows. Segments that do not fit are computed again in the backward.
_KEPT_BYTES = 1 << 30
_FEED_FORWARD = ("norm2.", "gate.", "up.", "down.")
# By dropout mask: a weight of the part of a layer that uses it.
_DROPS_AFTER = {"keep.weights": "norm1.weight", "keep.attention": "output.weight", "keep.ffn": "down.weight"}


class Segment(NamedTuple):
    run: Callable[[Tensor], Tensor]
    # Of the trained weights that it reads.
    names: list[str]
    # Roughly what it would keep for its backward. Zero where that is little.
    kept_bytes: float = 0
    # If it is never recorded as a whole: from its input and its output's gradient, to its input's.
    unwind: Callable[[Tensor, Tensor], Tensor] | None = None


class _Taken(NamedTuple):
    segment: Segment
    input: Tensor
    # None if it is to be computed again.
    output: Tensor | None


class Trace(NamedTuple):
    """The segments that a forward has run, for its backward to unwind."""

    taken: list[_Taken]
    shape: tuple[int, ...]
    # At the head: the gradient of what went into the loss.
    seed: Tensor | None
    input_gradients: bool


class _Places:
    """What the layers of one pass share."""

    def __init__(
        self, positions: np.ndarray, spec: LanguageStageSpec, visible: Callable[[int], np.ndarray] | None = None
    ) -> None:
        self.positions, visible = positions, visible or functools.partial(sequence.visible, positions)
        self.flat = Tensor(positions.reshape(-1))
        self.bias = functools.cache(lambda window: Tensor.from_numpy(np.where(visible(window), np.float32(0), _MASKED)))
        tables = sequence.rotation(positions, spec.model) if family_of(spec.model).rotary else ()
        self.rotation = {name: Tensor(table[:, None]) for name, table in zip(("cos", "sin"), tables, strict=False)}


def _kept(cached: Tensor, entries: np.ndarray) -> Tensor:
    return Tensor(np.ascontiguousarray(cached.asnumpy()[:, :, entries]))


class LanguageStage(MindSporeStage):
    """Also `Decoding` and `TiedRows`."""

    _spec: LanguageStageSpec

    def __init__(self, spec: LanguageStageSpec) -> None:
        super().__init__(spec, dict.fromkeys(spec.parameters))
        self._model, self._family = spec.model, family_of(spec.model)
        self._cache: dict[str, tuple[Tensor, Tensor]] = {}
        self._index = sequence.CacheIndex()
        self._names_in = functools.cache(self._layer_names)

    def extend(self, inputs: Tensors, runs: Sequence[Run], fresh: bool) -> Tensors:
        with LOCK:
            return {HIDDEN: self._extend(inputs[HIDDEN], runs, fresh)}

    def read_rows(self, ids: np.ndarray) -> np.ndarray:
        with LOCK:
            return self._arithmetic.read_rows(self.values[self._family.embedding_table], ids)

    def add_row_gradients(self, ids: np.ndarray, gradients: np.ndarray) -> None:
        name = self._family.embedding_table
        with LOCK:
            total = self.accumulated[name] if name in self.accumulated else ops.zeros_like(self.values[name])
            self.accumulated[name] = self._arithmetic.add_rows(total, ids, gradients)

    def squared_norms(self, scale: float) -> dict[str, float]:
        with LOCK:
            for name, gradient in self.accumulated.items():
                if trained := self._spec.parameters[name].rows:
                    ids = np.array(trained)
                    kept = self._arithmetic.read_rows(gradient, ids)
                    self.accumulated[name] = self._arithmetic.add_rows(ops.zeros_like(gradient), ids, kept)
        return super().squared_norms(scale)

    def _load_weight(self, name: str, target: Tensor | None, array: np.ndarray) -> None:
        """No cell holds a weight, so each is replaced, and there is none before the first load."""
        array = array.astype(np.float32, copy=False)
        self.values[name] = Tensor.from_numpy(array) if isinstance(array, np.memmap) else Tensor(array)

    def _forward(self, micro: MicroBatch, inputs: Tensors) -> tuple[Tensors, Trace]:
        shape, taken = inputs[HIDDEN].shape, list[_Taken]()
        x, wanted = Tensor(inputs[HIDDEN].reshape(-1, shape[-1])), self._spec.input_gradients or micro.input_gradients
        room: float = _KEPT_BYTES
        for segment in self._segments(_Places(sequence.positions(inputs[STARTS]), self._spec), micro):
            if not (micro.training and (taken or segment.names or wanted)):
                x = segment.run(x)
            elif self._spec.local.recompute or segment.kept_bytes > room:
                taken.append(_Taken(segment, x, None))
                x = segment.run(x)
            else:
                output = self._record(segment, x)
                taken.append(_Taken(segment, x, output))
                x, room = ops.stop_gradient(output), room - segment.kept_bytes
        if not self._spec.part.scores:
            return {HIDDEN: x.asnumpy().reshape(shape).copy()}, Trace(taken, shape, None, wanted)
        labels, weights = inputs[LABELS].reshape(-1), inputs[WEIGHTS].reshape(-1)
        if not micro.loss:
            losses, seed = self._score(x, labels, weights, micro.training)
            losses = losses.reshape(shape[:2])
        elif micro.loss.takes_logits:
            losses, seed = self._score_logits(x, weights != 0, micro.loss, micro.training)
        else:
            losses, weights = micro.loss.weigh(self._score(x, labels, weights, False)[0], weights)
            seed = self._score(x, labels, weights, True)[1] if micro.training else None
        return {LOSSES: losses}, Trace(taken, shape, seed, wanted)

    def _backward(self, kept: Trace, gradients: Tensors) -> Tensors:
        gradient = Tensor(gradients[HIDDEN].reshape(-1, kept.shape[-1])) if gradients else kept.seed
        while kept.taken:
            segment, x, output = kept.taken.pop()
            if segment.unwind:
                gradient = segment.unwind(x, gradient)
            else:
                output = self._record(segment, x) if output is None else output
                gradient = self._unwind(segment.names, x, [output], [gradient])
        if gradient is None or not kept.input_gradients:
            return {}
        return {HIDDEN: gradient.asnumpy().reshape(kept.shape).copy()}

    def _extend(self, hidden: np.ndarray, runs: Sequence[Run], fresh: bool) -> np.ndarray:
        """Not compiled: the keys grow with every token."""
        if (stay := self._index.advance(runs, fresh)) is not None:
            pairs = self._cache.items() if len(stay) else ()
            self._cache = {name: (_kept(key, stay), _kept(value, stay)) for name, (key, value) in pairs}
        if not hidden.size:
            return hidden[0]
        x = Tensor(hidden[0])
        for segment in self._segments(_Places(self._index.positions, self._spec, self._index.visible), None):
            x = segment.run(x)
        if self._spec.part.scores:
            table = self.values[output_table(self._model)]
            return layers.project(Tensor(x.asnumpy()[self._index.ends]), table, ms.float32).asnumpy().copy()
        return x.asnumpy()[None].copy()

    def _record(self, segment: Segment, x: Tensor) -> Tensor:
        with autograd.recording([x, *(self.values[name] for name in segment.names)]):
            return segment.run(x)

    def _unwind(self, names: list[str], x: Tensor, outputs: Sequence[Tensor], gradients: Sequence[Tensor]) -> Tensor:
        onward, *own = autograd.gradients(outputs, gradients, [x, *(self.values[name] for name in names)])
        for name, found in zip(names, own, strict=True):
            self._accumulate(name, found)
        return onward

    def _score(
        self, x: Tensor, labels: np.ndarray, shares: np.ndarray, training: bool
    ) -> tuple[np.ndarray, Tensor | None]:
        name = output_table(self._model)
        cell = cells.losses(self._spec.local.precision, training, self._spec.parameters[name].trained)
        losses, onward = [], []
        for chunk in loss_chunks(len(labels), self._spec):
            given = (
                x[chunk].contiguous(),
                self.values[name],
                Tensor(labels[chunk]),
                Tensor(shares[chunk, None]),
            )
            found, *gradients = cell(*given)
            losses.append(found.asnumpy().copy())
            onward += gradients[:1]
            if gradients[1:]:
                self._accumulate(name, gradients[1])
        return np.concatenate(losses), ops.cat(onward) if training else None

    def _score_logits(
        self, x: Tensor, counted: np.ndarray, loss: AnswerLoss, training: bool
    ) -> tuple[np.ndarray, Tensor | None]:
        name = output_table(self._model)
        logits = ops.matmul(x, self.values[name].T).asnumpy()
        losses, of_counted = loss.function(logits[counted])
        if not training:
            return losses, None
        gradient = np.zeros_like(logits)
        gradient[counted] = of_counted
        if self._spec.parameters[name].trained:
            self._accumulate(name, ops.matmul(Tensor(gradient).T, x))
        return losses, ops.matmul(Tensor(gradient), self.values[name])

    def _segments(self, places: _Places, micro: MicroBatch | None) -> Iterator[Segment]:
        """Without a micro-batch, the layers use their cache."""
        family, part = self._family, self._spec.part
        if part.embeds and family.position_table:
            yield Segment(functools.partial(self._place, places, micro), self._trained([family.position_table]))
        for index in part.blocks:
            yield from self._layer_segments(f"{family.blocks}.{index}", places, self._model.window(index), micro)
        if part.scores:
            yield self._norm_segment(family.final_norm, micro)
            if family.query_layer:
                yield from self._layer_segments(QUERY_LAYER, places, 0, micro)

    def _norm_segment(self, prefix: str, micro: MicroBatch | None) -> Segment:
        names = [name for name in (f"{prefix}.weight", f"{prefix}.bias") if name in self._spec.parameters]
        given, eps = {name: self.values[name] for name in names}, self._model.norm_eps
        if micro:
            cell = cells.instance(cells.Norm, tuple(self._spec.parameters[name].trained for name in names), eps)
            return Segment(lambda x: cell(x, *given.values()), self._trained(names))
        return Segment(lambda x: layers.norm(x, given, prefix, eps), [])

    def _rows(self, name: str, places: _Places, micro: MicroBatch | None) -> Tensor:
        table, cell = self.values[name], cells.instance(cells.LookUp, (self._spec.parameters[name].trained,))
        return cell(table, places.flat) if micro else ops.gather(table, places.flat, 0)

    def _place(self, places: _Places, micro: MicroBatch | None, x: Tensor) -> Tensor:
        x = x + self._rows(str(self._family.position_table), places, micro)
        if micro and micro.training and self._model.dropout:
            keep = self._keep((places.positions.shape[1], x.shape[1]), micro, "embedding").astype(np.float32)
            x = x * Tensor(keep.reshape(x.shape) / np.float32(1 - self._model.dropout))
        return x

    def _layer_segments(self, prefix: str, places: _Places, window: int, micro: MicroBatch | None) -> Iterator[Segment]:
        """With long rows the layer's two halves are apart, so that attention's scores need not be kept."""
        names = self._names_in(prefix)
        if not micro or places.positions.shape[1] < sequence.LONG_ROW:
            yield self._layer_segment(prefix, names, places, window, micro)
            return
        later = {short: name for short, name in names.items() if short.startswith(_FEED_FORWARD)}
        earlier = {short: name for short, name in names.items() if short not in later}
        yield self._long_attention_segment(prefix, earlier, places, window, micro)
        # A compiled graph keeps about this many FP32 copies of the inner and of the outer vectors.
        size = 4 * places.positions.size * (5 * self._model.ffn_hidden_size + 11 * self._model.hidden_size)
        yield self._layer_segment(prefix, later, places, window, micro)._replace(kept_bytes=size)

    def _layer_segment(
        self, prefix: str, names: dict[str, str], places: _Places, window: int, micro: MicroBatch | None
    ) -> Segment:
        def run(x: Tensor) -> Tensor:
            form, given = self._layer_inputs(prefix, names, places, micro)
            layer = cells.layer(form)
            if micro:
                return layer(x, places.bias(window), *given.values())
            query, key, value = layer.heads(x, given, 1)
            if prefix in self._cache:
                key, value = (ops.cat(pair, 2) for pair in zip(self._cache[prefix], (key, value), strict=True))
            self._cache[prefix] = key, value
            return layer.rest(x, given, query, key, value, places.bias(window))

        return Segment(run, self._trained_in(prefix, names))

    def _long_attention_segment(
        self, prefix: str, names: dict[str, str], places: _Places, window: int, micro: MicroBatch
    ) -> Segment:
        """What comes before the attention and what follows it are recorded apart."""
        closing = {short: name for short, name in names.items() if short.startswith("output.")}
        opening = {short: name for short, name in names.items() if short not in closing}

        def before(x: Tensor) -> tuple[Sequence[Tensor], LongAttention]:
            form, given = self._layer_inputs(prefix, opening, places, micro)
            attention = LongAttention(form, places.bias(window), given.get("keep.weights"))
            return cells.before_attention(form)(x, places.bias(window), *given.values()), attention

        def after(mixed: Tensor) -> Tensor:
            form, given = self._layer_inputs(prefix, closing, places, micro)
            return cells.after_attention(form)(mixed, *given.values())

        def run(x: Tensor) -> Tensor:
            heads, attention = before(x)
            return x + after(attention.mixed(*heads))

        def unwind(x: Tensor, gradient: Tensor) -> Tensor:
            first, last = self._trained_in(prefix, opening), Segment(after, self._trained_in(prefix, closing))
            with autograd.recording([x, *(self.values[name] for name in first)]):
                recorded, attention = before(x)
            query, key, value = map(ops.stop_gradient, recorded)
            mixed = attention.mixed(query, key, value)
            of_mixed = self._unwind(last.names, mixed, [self._record(last, mixed)], [gradient])
            return gradient + self._unwind(first, x, recorded, attention.gradients(query, key, value, mixed, of_mixed))

        return Segment(run, self._trained_in(prefix, names), math.inf, unwind)

    def _trained_in(self, prefix: str, names: dict[str, str]) -> list[str]:
        asks = prefix == QUERY_LAYER and "norm1.weight" in names
        return self._trained([*names.values(), QUERY_TABLE] if asks else list(names.values()))

    def _layer_inputs(
        self, prefix: str, names: dict[str, str], places: _Places, micro: MicroBatch | None
    ) -> tuple[cells.LayerForm, dict[str, Tensor]]:
        """For the part of a layer that has those weights."""
        model, trained = self._model, self._trained_in(prefix, names)
        given = {short: self.values[name] for short, name in names.items()} | places.rotation
        frozen = [short for short in given if names.get(short) not in trained]
        if prefix == QUERY_LAYER and "norm1.weight" in names:
            given["asking"] = self._rows(QUERY_TABLE, places, micro)
            frozen += [] if QUERY_TABLE in trained else ["asking"]
        if micro and micro.training and model.dropout:
            given |= self._masks(prefix, names, places.positions.shape[1], micro)
        scale = self._spec.lora_scale
        if dropout := LoraDropout.of(self._spec, micro):
            masks = self._lora_masks(names, places.positions.size, dropout)
            given, frozen, scale = given | masks, [*frozen, *masks], scale / (1 - dropout.rate)
        form = cells.LayerForm(
            tuple(given),
            tuple(frozen),
            model.head_size,
            model.activation,
            model.norm_eps,
            self._family.transposed,
            scale,
            model.dropout if micro and micro.training else 0.0,
            self._spec.local.precision,
        )
        return form, given

    def _layer_names(self, prefix: str) -> dict[str, str]:
        """What `cells.Layer` calls each parameter, to its name."""
        modules = {f"{prefix}.{module}.": f"{kind}." for kind, module in self._family.modules.items()}
        return {
            kind + name.removeprefix(module): name
            for module, kind in modules.items()
            for name in self._spec.parameters
            if name.startswith(module)
        }

    def _trained(self, names: list[str]) -> list[str]:
        return [name for name in names if self._spec.parameters[name].trained]

    def _masks(self, prefix: str, names: dict[str, str], length: int, micro: MicroBatch) -> dict[str, Tensor]:
        shapes: dict[str, tuple[int, ...]] = {"keep.weights": (self._model.num_heads, length, length)}
        if not self._family.rotary:
            shapes |= dict.fromkeys(("keep.attention", "keep.ffn"), (length, self._model.hidden_size))
        shapes = {key: shape for key, shape in shapes.items() if _DROPS_AFTER[key] in names}
        return {name: Tensor.from_numpy(self._keep(shape, micro, f"{prefix}.{name}")) for name, shape in shapes.items()}

    def _lora_masks(self, names: dict[str, str], tokens: int, dropout: LoraDropout) -> dict[str, Tensor]:
        masks = {}
        for short, name in names.items():
            if name.endswith(LORA_A):
                mask = dropout.keep_mask(name.removesuffix(LORA_A), (tokens, self._spec.parameters[name].shape[1]))
                masks[f"{short.removesuffix(LORA_A)}.lora_keep"] = Tensor.from_numpy(mask)
        return masks

    def _keep(self, shape: tuple[int, ...], micro: MicroBatch, place: str) -> np.ndarray:
        key = (self._spec.seed, "dropout", micro.step, place)
        return np.stack([seeds.keep_mask(shape, self._model.dropout, *key, row) for row in micro.rows])
