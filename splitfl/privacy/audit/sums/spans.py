"""The attacks on a block's matrices and adapters, whose gradients' rows are sums of the block's inputs.

DAGER (Petrov et al., 2024) tests each token against the span of those rows. That needs fewer tokens than the span has
directions, which LoRA's rank caps. Sparse Bayesian learning (Wipf and Rao, 2007) needs no such thing: it looks for the
few tokens that make up all the rows together.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from splitfl.core.tensors import Lazy, Tensors
from splitfl.models.partition import LORA_A, LORA_B
from splitfl.models.spec import BEFORE, ModelSpec
from splitfl.privacy.audit import scoring

# The modules that read a block's input, as the architectures name them.
_READS_INPUT = re.compile(
    r"\.((q|k|v|qkv|in)(_proj|_lin)?|query|key|value|c_attn|query_key_value|Wqkv|dense[123])$", re.IGNORECASE
)
# Below this share of the largest singular value, a direction is rounding.
_ROUNDING = 3e-6
_ROUNDS, _KEPT_A_ROUND, _LEAST_KEPT, _SAMPLED_ROWS = 24, 0.8, 4, 8192
# How much of the rows is taken for noise: where a token has one vector, and where its context moves that.
EXACT, ROUGH = 1e-5, 0.3
# A norm that follows the attention, in BERT and its kin. Their blocks read their input as it comes.
_LATE_NORM = re.compile(r"\.(output\.LayerNorm|attention\.LayerNorm|sa_layer_norm)\.")
# OPT and its kin leave the first two positions unused.
_UNUSED_POSITIONS = 2


class Block(NamedTuple):
    """With the gain of its norm divided out, each row is a sum of multiples of its inputs and of `constants`."""

    rows: np.ndarray
    constants: np.ndarray

    def span(self) -> np.ndarray:
        """Orthonormal rows."""
        return _basis(scoring.unit(np.concatenate([self.rows, self.constants])))

    @property
    def has_room(self) -> bool:
        """Whether the rows have directions to spare, so that their span holds each input whole."""
        return len(_basis(self.rows)) < min(self.rows.shape) - len(self.constants)


def block(model: ModelSpec, weights: Lazy, sums: Sequence[Tensors], place: int) -> Block | None:
    """From the sums of some steps with the same text. None if they cover no matrix that reads its input."""
    found = []
    for module, matrix in model.matrices.items():
        if model.weights[f"{module}.weight"].place != place or matrix.inputs != model.width:
            continue
        for gradients in sums if _READS_INPUT.search(module) else ():
            if module + LORA_A in gradients:
                found.append(gradients[module + LORA_A])
            elif (whole := gradients.get(f"{module}.weight")) is not None:
                found.append(whole.T if matrix.is_transposed else whole)
    found = [rows / np.linalg.norm(rows) for rows in found if rows.any()]
    if not found:
        return None
    gain, shift = _norm(model, weights, place)
    constants = [np.ones_like(gain), shift / gain] if shift.any() else [np.ones_like(gain)]
    return Block(np.concatenate(found) / gain, np.stack(constants))


def last_block(model: ModelSpec, sums: Sequence[Tensors], weights: Lazy) -> Block | None:
    """The other side of its last matrix: the gradient of its output has each label's row of the output table."""
    modules = [
        module
        for module, matrix in model.matrices.items()
        if model.weights[f"{module}.weight"].place == model.blocks - 1 and matrix.outputs == model.width
    ]
    if not modules or model.last_layers:
        return None
    module, found = modules[-1], []
    for gradients in sums:
        if module + LORA_B in gradients:
            found.append(gradients[module + LORA_B].T)
        elif (whole := gradients.get(f"{module}.weight")) is not None:
            found.append(whole if model.matrices[module].is_transposed else whole.T)
    if not any(rows.any() for rows in found):
        return None
    gain, _ = _norm(model, weights, model.blocks)
    return Block(np.concatenate(found) / gain, 1 / gain[None])


def positions(model: ModelSpec, weights: Lazy, length: int) -> np.ndarray:
    """What is added to a token's vector before the first block: learnt positions and segments."""
    names = [
        name
        for name, weight in model.weights.items()
        if weight.place == BEFORE and weight.shape[1:] == (model.width,) and name != model.embedding_table
    ]
    tables = [weights[name][: length + _UNUSED_POSITIONS].astype(np.float32) for name in names]
    return np.concatenate([np.empty((0, model.width), np.float32), *tables])


def distances(vectors: np.ndarray, span: np.ndarray) -> np.ndarray:
    """From 0 for a vector within the span, to 1. A padding token's zeros count as outside."""
    directions = scoring.unit(vectors)
    found = np.linalg.norm(directions - directions @ span.T @ span, axis=1)
    return np.where(vectors.any(1), found, 1)


def in_span(first: Block, table: np.ndarray, added: np.ndarray) -> np.ndarray:
    """The tokens, from the nearest to the span on. A token is tested at all places at once."""
    span = _basis(scoring.unit(np.concatenate([first.span(), added])))
    return np.argsort(distances(table, span), kind="stable")


def sparse(first: Block, table: np.ndarray, added: np.ndarray, noise: float) -> np.ndarray:
    """The tokens, from the one that does most to explain the rows on."""
    centred = table - table.mean(0)
    whitening = scoring.whitening(centred[:: -(-len(table) // _SAMPLED_ROWS)])
    known = np.concatenate([first.constants, table.mean(0)[None], added])
    atoms = scoring.unit(np.concatenate([known, centred]) @ whitening)
    rows, width = first.rows @ whitening, table.shape[1]
    # A few rows count alike, however little B has moved their way. Many would span everything.
    rows = _basis(rows) if len(rows) <= width // 2 else _compressed(scoring.unit(rows))
    rows = rows / np.linalg.norm(rows)

    active, dropped = np.arange(len(atoms)), list[np.ndarray]()
    variances = np.full(len(atoms), 1 / len(atoms), np.float32)
    for _ in range(_ROUNDS):
        variances = _updated(variances, atoms, rows, noise)
        order = np.argsort(-np.where(active < len(known), np.inf, variances), kind="stable")
        count = max(int(_KEPT_A_ROUND * len(order)), _LEAST_KEPT * width + len(known))
        dropped.append(active[order[count:]])
        active, atoms, variances = (array[order[:count]] for array in (active, atoms, variances))
    ranked = np.concatenate([active, *reversed(dropped)])
    return ranked[ranked >= len(known)] - len(known)


def _updated(variances: np.ndarray, atoms: np.ndarray, rows: np.ndarray, noise: float) -> np.ndarray:
    """MacKay's step, for rows that are Gaussian mixtures of the atoms with those variances."""
    scaled = atoms * np.sqrt(variances)[:, None]
    covariance = (scaled.T @ scaled).astype(np.float64)
    covariance += noise * np.trace(covariance) / len(covariance) * np.eye(len(covariance))
    solved = atoms @ np.linalg.inv(covariance).astype(np.float32)
    seen, expected = np.square(solved @ rows.T).sum(1), np.einsum("ij,ij->i", solved, atoms)
    return np.maximum(variances * seen / np.maximum(expected, 1e-12), np.float32(1e-20))


def _basis(rows: np.ndarray) -> np.ndarray:
    _, values, directions = np.linalg.svd(rows.astype(np.float64), full_matrices=False)
    return directions[values > _ROUNDING * values[0]].astype(np.float32)


def _compressed(rows: np.ndarray) -> np.ndarray:
    """No more rows than columns, with the same covariance."""
    return np.asarray(np.linalg.qr(rows, mode="r"))


def _norm(model: ModelSpec, weights: Lazy, place: int) -> tuple[np.ndarray, np.ndarray]:
    """The gain and the shift of the first norm on the way into that block."""
    shape = (model.width,)
    for where in (place,) if place else (BEFORE, place):
        for name, weight in model.weights.items():
            if weight.place == where and _LATE_NORM.search(name):
                break
            if weight.place == where and weight.shape == shape and name.endswith(".weight"):
                # Gemma's norms store their gain less 1.
                gain = weights[name].astype(np.float32) + model.name.startswith("gemma")
                bias = name.removesuffix("weight") + "bias"
                shift = weights[bias].astype(np.float32) if bias in weights else np.zeros(shape, np.float32)
                return np.where(np.abs(gain) < 1e-6, np.float32(1e-6), gain), shift
    return np.ones(shape, np.float32), np.zeros(shape, np.float32)
