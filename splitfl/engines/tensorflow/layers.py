"""The user's own Keras layers: their variables' names, and how they are called."""

import inspect
import re
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from splitfl.core import seeds
from splitfl.core.errors import InputError
from splitfl.engines import custom
from splitfl.engines.stage import Contents
from splitfl.job.schema import PartyConfig
from splitfl.job.topology import Party

_POLICIES = {"fp32": "float32", "fp16": "mixed_float16", "bf16": "mixed_bfloat16"}


def build(party: Party, local: PartyConfig, factory: Callable[[], Any], seed: int) -> Contents:
    keras.utils.set_random_seed(seed)
    keras.config.set_dtype_policy(_POLICIES[local.precision])
    with device_of(local):
        layer = factory()
    if not isinstance(layer, keras.layers.Layer):
        raise custom.wrong_framework(party, layer, "keras.layers.Layer")
    named = variables(party, layer)
    trainable = {id(variable) for variable in layer.trainable_weights}
    trained = {name for name, variable in named.items() if id(variable) in trainable}
    return Contents(
        layer, {name: np.array(one.numpy()) for name, one in named.items()}, trained, named.keys() - trained
    )


def device_of(local: PartyConfig) -> Any:
    return tf.device(
        f"GPU:{(local.device_id or 0) % len(tf.config.list_physical_devices('GPU'))}"
        if local.device == "gpu"
        else "CPU"
    )


def variables(party: Party, layer: Any) -> dict[str, Any]:
    """By attribute, as in torch. Keras' own names count all the layers of a process, so they differ between runs."""
    found = {id(variable): (name, variable) for name, variable in reversed(list(_named(party.module, layer, set())))}
    return dict(found[id(variable)] for variable in layer.weights)


class Module:
    """A layer, behind the `forward` that `splitfl.engines.custom.call` looks at."""

    def __init__(self, party: Party, layer: Any) -> None:
        self._party, self._layer, self._count = party, layer, len(layer.weights)
        weights = set(map(id, layer.weights))
        self._generators = [one for one in layer.variables if id(one) not in weights and "seed" in one.name]
        # Keras' own layers and models take one argument, whatever it is called here.
        self._is_stock = type(layer).call.__module__.startswith("keras.")
        self.forward = (lambda **_: None) if self._is_stock else layer.call
        # Keras hands the mode on to the layers within, but would also put it among a layer's other keywords.
        kinds = {name: one.kind for name, one in inspect.signature(layer.call).parameters.items()}
        self._asks_for_mode = "training" in kinds or inspect.Parameter.VAR_KEYWORD not in kinds.values()
        self.training = False

    def seed(self, *key: object) -> None:
        """What its random layers draw next is a function of `key`."""
        for number, state in enumerate(self._generators):
            state.assign([int.from_bytes(seeds.digest(*key, number)[:4], "little") >> 1, 0])

    def __call__(self, **arguments: Any) -> Any:
        if self._is_stock:
            result = self._layer(
                next(iter(arguments.values())) if len(arguments) == 1 else arguments, training=self.training
            )
        else:
            result = self._layer(**arguments, **{"training": self.training} if self._asks_for_mode else {})
        if len(self._layer.weights) != self._count:
            raise InputError(
                f"the {self._party.name}'s layer made weights when it was first called; have the factory make them,"
                " with keras.Input in a model, or with build(shape) on each layer"
            )
        return result


def _named(path: str, layer: Any, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """Its children's come first, so that a variable goes by the innermost layer that has it."""
    seen.add(id(layer))
    is_listed = isinstance(layer, keras.Sequential) or type(layer).__name__ == "Functional"
    attributes = {"layers": layer.layers} if is_listed else {k: v for k, v in vars(layer).items() if k != "_layers"}
    for name, child in _layers_in(path, attributes):
        if id(child) not in seen:
            yield from _named(name, child, seen)
    names = [re.sub(r"^variable(_\d+)?$", "variable", variable.name) for variable in layer.weights]
    for number, (name, variable) in enumerate(zip(names, layer.weights, strict=True)):
        is_unique = sum(one.path == variable.path for one in layer.weights) == 1 and name != "variable"
        yield f"{path}.{name if is_unique else f'{name}_{number}'}", variable


def _layers_in(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, keras.layers.Layer):
        yield path, value
    elif isinstance(value, dict | list | tuple):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            if not str(key).startswith(("_self_", "_unconditional", "_tracker")):
                yield from _layers_in(f"{path}.{key}", inner)
