"""What the owner does to a tensor before the backbone gets it."""

import hashlib
import math
from collections.abc import Callable

import numpy as np

from splitfl.core.errors import InputError
from splitfl.core.tensors import Tensors, all_finite
from splitfl.job.schema import Config, Gaussian
from splitfl.job.topology import Edge
from splitfl.privacy import narrow
from splitfl.privacy.secret import Secret


def flip_rate(eps: float | None) -> float:
    return 0.0 if eps is None else 1 / (math.exp(min(eps / 2, 700)) + 1)


class Defences:
    """A vector is a token's or, with `rows_are_vectors`, a whole row of a tensor.

    Noise is a function of the secret, the occasion and the clean values. So a replay draws the same, and two different
    tensors never do, which would let the provider subtract it.
    """

    def __init__(self, config: Config, secret: Secret | None, rows_are_vectors: bool = False) -> None:
        self._settings, self._whole_rows, self._secret = config.privacy, rows_are_vectors, secret or Secret()

    @property
    def are_off(self) -> bool:
        """Then no method reads or changes what it is given."""
        settings = self._settings
        return not (settings.embedding_dp or settings.activations or settings.gradients or settings.narrow)

    def activations(self, clean: Tensors, *occasion: object) -> Tensors:
        return (
            self._each(clean, self._hide, occasion)
            if self._settings.embedding_dp or self._settings.activations
            else clean
        )

    def expected(self, vectors: np.ndarray) -> np.ndarray:
        """The mean, over the noise, of what is sent for `vectors`."""
        if signs := self._settings.embedding_dp:
            return np.where(vectors > 0, np.float32(1), np.float32(-1)) * np.float32(1 - 2 * flip_rate(signs.eps))
        return _clipped(vectors, self._settings.activations.clip) if self._settings.activations else vectors

    def backward(self, clean: Tensors, gradients: Tensors) -> Tensors:
        """Through the clipping. Noise has no slope, and a sign passes its gradient straight through."""
        if not (gaussian := self._settings.activations):
            return gradients
        found = {}
        for name, gradient in gradients.items():
            x, g = self._vectors(clean[name]), self._vectors(gradient)
            with np.errstate(all="ignore"):
                lengths = np.maximum(_lengths(x), gaussian.clip)
                along = np.where(lengths > gaussian.clip, (x * g).sum(-1, keepdims=True) / lengths**2, 0)
                found[name] = ((g - along * x) * (gaussian.clip / lengths)).astype(np.float32).reshape(gradient.shape)
        return found

    def penalty(self, inputs: Tensors, outputs: Tensors) -> Tensors:
        """Under `privacy.narrow`: what is added to the outputs' gradients, where each row's loss has a weight of 1."""
        if not (self._settings.narrow and self._settings.narrow.penalty and all_finite(outputs)):
            return {}
        weight = np.float32(self._settings.narrow.penalty)
        return {name: weight * narrow.reconstruction_gradient(inputs, codes) for name, codes in outputs.items()}

    def sent_back(self, edge: Edge, clean: Tensors, share: float, *occasion: object) -> Tensors:
        """The gradients that go back along `edge`."""
        if edge.withholds_gradients:
            return {}
        return self.gradients(clean, share, *occasion) if edge.defends_gradients else clean

    def gradients(self, clean: Tensors, share: float, *occasion: object) -> Tensors:
        """`share` is a token's weight in the loss, so the clip is in the units of that token's own loss."""
        if not (gaussian := self._settings.gradients):
            return clean
        return self._each(
            clean, lambda vectors, key: self._blur(vectors, gaussian, share, key), ("gradients", *occasion)
        )

    def _each(self, clean: Tensors, change: Callable[..., np.ndarray], occasion: tuple[object, ...]) -> Tensors:
        if bare := [name for name, array in clean.items() if array.dtype.kind != "f" or not array.ndim]:
            raise InputError(f"privacy cannot cover {bare[0]}: a defended cut holds floating tensors with rows")
        if not all_finite(clean):  # It would go raw, so none of its finite values may stay.
            return {name: np.full_like(array, np.nan) for name, array in clean.items()}
        keys = {name: (*occasion, name, hashlib.sha256(array.tobytes()).hexdigest()) for name, array in clean.items()}
        with np.errstate(over="ignore", invalid="ignore"):
            return {name: change(self._vectors(a), keys[name]).reshape(a.shape) for name, a in clean.items()}

    def _hide(self, vectors: np.ndarray, key: tuple[object, ...]) -> np.ndarray:
        if gaussian := self._settings.activations:
            return self._blur(vectors, gaussian, 1.0, key)
        assert self._settings.embedding_dp
        flipped = self._secret.uniform(vectors.shape, *key) < flip_rate(self._settings.embedding_dp.eps)
        return np.where((vectors > 0) ^ flipped, np.float32(1), np.float32(-1))

    def _blur(self, vectors: np.ndarray, gaussian: Gaussian, unit: float, key: tuple[object, ...]) -> np.ndarray:
        clip = gaussian.clip * unit
        return _clipped(vectors, clip) + self._secret.normal(vectors.shape, *key) * np.float32(gaussian.noise * clip)

    def _vectors(self, array: np.ndarray) -> np.ndarray:
        return array.reshape(len(array), -1) if self._whole_rows else array


def _lengths(vectors: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("...i,...i", vectors, vectors, dtype=np.float64))[..., None]


def _clipped(vectors: np.ndarray, clip: float) -> np.ndarray:
    return vectors * (clip / np.maximum(_lengths(vectors), clip)).astype(np.float32)
