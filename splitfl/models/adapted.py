"""A base model's weights with its adapter merged into each as it is read."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

import numpy as np

from splitfl.core.errors import InputError
from splitfl.models.adapter import Adapter, Change
from splitfl.models.spec import ModelSpec, StoredWeights


class BaseWeights(StoredWeights, Protocol):
    def __contains__(self, name: str) -> bool: ...


class Paths(NamedTuple):
    """The ways to a model's parameters through its modules."""

    # By path: the parameter's name. A tied one has several paths.
    names: Mapping[str, str]
    # The path that a checkpoint's name stands for.
    path_of: Callable[[str], str]
    # The names of the tables that embed tokens and that score them, if the model has both.
    tables: tuple[str, str] | None


class Adapted:
    def __init__(
        self, base: BaseWeights, adapter: Adapter, model: ModelSpec, paths: Paths, is_untied: bool, base_rows: int
    ) -> None:
        """With `is_untied`, the base may have one table where `model` has two. `base_rows` is its vocabulary's size."""
        self._base, self._adapter, self._model, self._base_rows = base, adapter, model, base_rows
        # By a parameter's name: the one whose value it has in the base.
        self._sources = {paths.tables[1]: paths.tables[0]} if is_untied and paths.tables else {}
        # By name: the changes to a parameter alone, and those to all that have it as their source.
        self._own, self._shared = defaultdict[str, list[Change]](list), defaultdict[str, list[Change]](list)
        uses = Counter(paths.names.values())
        for path, change in adapter.changes.items():
            name = paths.names.get(paths.path_of(path))
            if name is None:
                raise adapter.refusal(f"holds {change.tensors[0]:.200}, for which this {model.name} has no place")
            if change.is_for_one_module:
                if uses[name] > 1 and not adapter.settings.get("ensure_weight_tying"):
                    raise adapter.refusal(f"changes {path:.200} apart from the weights that it is tied to")
                self._own[name].append(change)
            if change.saved or change.rows:
                self._shared[self._sources.get(name, name)].append(change)

    def __contains__(self, name: str) -> bool:
        return bool(self._whole(name)) or self._source(name) in self._base

    def check(self, name: str, shape: tuple[int, ...]) -> str:
        source = self._source(name)
        if not (self._own[name] or self._shared[source]):
            return self._base.check(source, shape)
        if whole := self._whole(name):
            self._check_shape(whole, shape)
        elif any(change.rows for change in self._shared[source]):
            self._base.check(source, (min(shape[0], self._base_rows or shape[0]), *shape[1:]))
        else:
            self._base.check(source, shape)
        for change in self._own[name]:
            self._check_factors(name, change, shape)
        for change in self._shared[source]:
            if change.rows:
                self._check_shape(change.rows, (len(change.token_ids), *shape[1:]))
        # A narrower type would round much of a small change away.
        return "float32"

    def read(self, name: str) -> np.ndarray:
        source = self._source(name)
        if not (self._own[name] or self._shared[source]):
            return self._base.read(source)
        first, *others = self._own[name] or [Change()]
        value = self._merged(name, first)
        for other in others:
            if not np.allclose(self._merged(name, other), value, atol=1e-6):
                raise self._adapter.refusal(f"gives the modules that share {name} different values")
        return np.ascontiguousarray(value)

    def _source(self, name: str) -> str:
        return self._sources.get(name, name)

    def _whole(self, name: str) -> str | None:
        """The adapter's tensor that takes the place of the base's."""
        copies = [change.copy for change in self._own[name]]
        saved = [change.saved for change in self._shared[self._source(name)]]
        return next(filter(None, copies + saved), None)

    def _merged(self, name: str, change: Change) -> np.ndarray:
        value = self._tensor(change.copy) if change.copy else self._underlying(self._source(name))
        if change.shift:
            value += np.float32(change.scale) * self._tensor(change.shift)
        if not (change.down and change.up):
            return value
        down, up = self._tensor(change.down), self._tensor(change.up)
        # A view, with a row for each output. A convolution's inputs are its channels and its kernel's places.
        rows = value.T if self._is_transposed(name, change) else value.reshape(len(value), -1)
        rows += (np.float32(change.scale) * up.reshape(len(up), -1)) @ down.reshape(len(down), -1)
        if change.magnitude:
            rows *= self._tensor(change.magnitude).reshape(-1, 1) / np.linalg.norm(rows, axis=1, keepdims=True)
        return value

    def _underlying(self, source: str) -> np.ndarray:
        """What all the modules that are tied in the base start from."""
        saved = self._agreed([change.saved for change in self._shared[source] if change.saved])
        value = self._base.read(source).astype(np.float32, order="C") if saved is None else saved
        with_rows = [change for change in self._shared[source] if change.rows]
        if not with_rows:
            return value
        ids = with_rows[0].token_ids
        if any(change.token_ids != ids for change in with_rows):
            raise self._adapter.refusal(f"trains other tokens in each of the modules that share {source}")
        value = np.pad(value, ((0, max(0, max(ids) + 1 - len(value))), (0, 0)))
        value[list(ids)] = self._agreed([str(change.rows) for change in with_rows])
        return value

    def _agreed(self, tensors: list[str]) -> np.ndarray | None:
        """The one value of tensors that belong to tied modules."""
        value = self._tensor(tensors[0]) if tensors else None
        for other in tensors[1:]:
            if value is not None and not np.array_equal(self._tensor(other), value):
                raise self._adapter.refusal(f"has different values in {tensors[0]} and {other}, which are tied")
        return value

    def _is_transposed(self, name: str, change: Change) -> bool:
        """peft goes by the layer's type, whatever `fan_in_fan_out` says."""
        matrix = self._model.matrices.get(name.removesuffix(".weight"))
        return "lora_embedding_" in str(change.down) or bool(matrix and matrix.is_transposed)

    def _check_factors(self, name: str, change: Change, shape: tuple[int, ...]) -> None:
        outputs, *inputs = shape[::-1] if self._is_transposed(name, change) else shape
        if change.down and change.up:
            rank = self._adapter.shape(change.down)[0]
            self._check_shape(change.down, (rank, *inputs))
            self._check_shape(change.up, (outputs, rank, *(1 for _ in inputs[1:])))
        for vector in (change.magnitude, change.shift):
            if vector and math.prod(self._adapter.shape(vector)) != outputs:
                self._check_shape(vector, (outputs,))

    def _check_shape(self, tensor: str, shape: tuple[int, ...]) -> None:
        if (found := self._adapter.shape(tensor)) != shape:
            raise InputError(
                f"model.pretrained: {tensor} in the adapter {self._adapter.name} has the shape {found}, not {shape};"
                " name the base that it was trained on in its adapter_config.json"
            )

    def _tensor(self, name: str) -> np.ndarray:
        return self._adapter.tensors[name].astype(np.float32, order="C")
