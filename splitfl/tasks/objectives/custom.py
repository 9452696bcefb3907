"""The user's own loss: a function of the batch, and of its answers' log-probabilities or logits."""

import copy
import inspect
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np

from splitfl.core.errors import InputError
from splitfl.core.imports import function_named
from splitfl.core.tensors import Tensors
from splitfl.data.text import records
from splitfl.data.text.answers import Reader, Written
from splitfl.data.text.records import Fields, Pair
from splitfl.data.text.sequences import sequences_of
from splitfl.engines.stage import differentiate
from splitfl.job.names import OWN_FIGURE
from splitfl.job.schema import OWN_LOSS
from splitfl.tasks.objectives import dpo
from splitfl.tasks.objectives.objective import Batch, Objective, Result
from splitfl.tasks.objectives.user_code import running

_KEY = "train.objective"


def _read(fields: Fields, record: Mapping[str, Any]) -> list[Written]:
    if dpo.is_pair(fields):
        return [Written(dpo.read_pair(fields, record)[0].texts, record)]
    text = records.document(fields)
    return [Written([Pair("", text, fields.place) if isinstance(text, str) else text], record)]


class Custom(Objective):
    reader = Reader(_read, keeps_columns=True)
    learning_rates = 1e-4, 1e-5
    sequences = 2

    def open(self, engine: str) -> None:
        if self.settings.objective == OWN_LOSS:
            raise InputError(f"{_KEY} should name your loss, as package.module:function")
        self._engine, self._function = engine, function_named(str(self.settings.objective), _KEY)
        names = list(inspect.signature(self._function).parameters)
        if names[1:2] not in (["logprobs"], ["logits"]):
            raise InputError(f"{_KEY} should be a function of (batch, logprobs) or of (batch, logits)")
        self.takes_logits = names[1] == "logits"

    def loss(self, batch: Batch, logprobs: np.ndarray) -> Result:
        examples, figures = batch.examples, dict[str, np.ndarray]()
        labels = np.zeros(batch.mask.shape, np.int64)
        labels[batch.mask] = np.concatenate([one.answer for one in sequences_of(examples)])
        constants: Tensors = {"labels": labels, "mask": batch.mask.astype(np.float32)}
        if self.beta:
            constants["reference_logprobs"] = batch.reference
        names = dict.fromkeys(name for example in examples for name in example.values)
        columns = copy.deepcopy({name: [example.values.get(name) for example in examples] for name in names})

        def call(values: Any, tensors: dict[str, Any]) -> Any:
            with running(f"the loss in {_KEY}"):
                result = self._function(SimpleNamespace(**tensors, columns=columns, beta=self.beta), values)
                losses, reported = result if isinstance(result, tuple) else (result, {})
                for name, value in reported.items():
                    figures[f"{OWN_FIGURE}{name}"] = np.full(len(examples), _number(value))
            return losses

        losses, gradient = differentiate(self._engine, call, logprobs, constants)
        if not losses.ndim:  # The examples' mean.
            return Result(np.full(len(examples), losses), gradient * len(examples), figures)
        if losses.shape != (len(examples),):
            raise InputError(
                f"{_KEY} should return a loss for each of its {len(examples)} examples, or their mean, but the shape"
                f" is {losses.shape}"
            )
        return Result(losses, gradient, figures)


def _number(value: Any) -> float:
    """The mean of a tensor."""
    return float(np.mean(value.tolist() if hasattr(value, "tolist") else value))
