"""How the user's own modules are called, on any engine."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from splitfl.core.errors import InputError
from splitfl.core.tensors import HIDDEN, LABEL_PREFIX, LOSSES, SCORES, WEIGHTS, Tensors
from splitfl.job.topology import Party

LOSS = "loss"


def cut_of(inputs: Tensors) -> Tensors:
    return {name: array for name, array in inputs.items() if name.isidentifier()}


def input_name(party: str, name: str) -> str:
    """Where one stage holds several embeddings, each one's inputs go by its name."""
    return f"{party}/{name}"


def call(
    modules: Mapping[Party, Any], cut: dict[str, Any], inputs: Tensors, convert: Callable[..., Any], kind: type
) -> dict[str, Any]:
    """Runs the modules in turn. The head's is also given the labels in `inputs`. `kind` is the framework's tensor."""
    scores, joined = False, dict[str, Any]()
    for party, module in modules.items():
        scores, prefix = party.reads == "labels", input_name(party.name, "")
        cut = {n.removeprefix(prefix): convert(a) for n, a in inputs.items() if n.startswith(prefix)} or cut
        labels = {n.removeprefix(LABEL_PREFIX): a for n, a in inputs.items() if scores and n.startswith(LABEL_PREFIX)}
        if clashes := sorted(labels.keys() & cut.keys()):
            raise InputError(f"the backbone's module gives a tensor named {clashes[0]}, as one of the labels is")
        arguments = cut | {name: convert(array) for name, array in labels.items()}
        try:
            inspect.signature(getattr(module, "construct", None) or module.forward).bind(**arguments)
        except TypeError as error:
            raise InputError(
                f"the {party.name}'s module cannot be called with {', '.join(arguments)}: {error}"
            ) from None
        result = module(**arguments)
        cut = dict(result) if isinstance(result, Mapping) else {LOSS if scores else HIDDEN: result}
        if not cut or not all(str(name).isidentifier() and isinstance(value, kind) for name, value in cut.items()):
            raise InputError(
                f"the {party.name}'s module should return a tensor, or a dict from Python names to tensors"
            )
        if party.reads == "inputs" and party.module != party.role:
            cut = joined = joined | {cut_name(str(party.owner), name): value for name, value in cut.items()}
    if scores:
        rows = len(inputs[WEIGHTS])
        if LOSS not in cut or tuple(cut[LOSS].shape) not in ((), (rows,)):
            raise InputError(f'the head\'s module should return a "{LOSS}": one for each row, or their mean')
        if SCORES in cut and (cut[SCORES].ndim not in (1, 2) or cut[SCORES].shape[0] != rows):
            raise InputError(f'the head\'s "{SCORES}" should have a row for each example, and a column for each class')
    return cut


def results(scores: bool, outputs: Tensors, inputs: Tensors) -> tuple[Tensors, Tensors]:
    """What a stage gives of its modules' `outputs`. At a head, also the gradient that its backward starts from."""
    if not scores:
        return outputs, {}
    shares, loss = inputs[WEIGHTS], outputs[LOSS]
    found = {LOSSES: np.broadcast_to(loss, shares.shape)} | ({SCORES: outputs[SCORES]} if SCORES in outputs else {})
    return found, {LOSS: shares if loss.ndim else np.asarray(shares.sum())}


def cut_name(owner: str, name: str) -> str:
    """By columns, the backbone takes each owner's tensor under that owner's name, made into a Python name."""
    stem = owner.replace("-", "_")
    if stem[0].isdigit():
        stem = f"_{stem}"
    return stem if name == HIDDEN else f"{stem}_{name}"


def wrong_framework(party: Party, module: object, wanted: str) -> InputError:
    return InputError(
        f"model.family gave the {party.name} a {type(module).__name__}, which is no {wanted};"
        f" set parties.{party.name}.engine to the framework that it is written in"
    )
