"""All that a party must know of a model before it builds its slice."""

import functools
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from splitfl.core.errors import InputError
from splitfl.engines.torch import LOCK
from splitfl.engines.torch.splitter import blocks, check, cuts, skeleton, tiny
from splitfl.engines.torch.splitter.check import Abilities, Differs
from splitfl.engines.torch.splitter.objectives import objective_of
from splitfl.engines.torch.splitter.unknown import NotHeld
from splitfl.models.auto import Recipe
from splitfl.models.spec import Matrix, Part

# The routers of experts, what state-space layers use without calling it, and what reads images or sound for a text.
_UNADAPTED = re.compile(r"\.(gate|router(\.\w+)?|(mixer|mamba)\.(out_proj|dt_proj))$|(vision|audio)_(tower|model)\.")


class Weight(NamedTuple):
    shape: tuple[int, ...]
    is_buffer: bool
    # The model itself may freeze it.
    is_trainable: bool
    # It lies outside the base model: in the layers that make the task's predictions.
    is_on_top: bool


class Analysis:
    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self._objective = recipe, objective_of(recipe.auto_model)
        with self._refusing():
            model = skeleton.build(recipe)
            self.config, inner = model.config, {id(one) for one in model.base_model.state_dict(keep_vars=True).values()}
            self.weights: dict[str, Weight] = {}
            for path, slot in skeleton.slots(model).items():
                if path == slot.name:
                    x = slot.get()
                    self.weights[path] = Weight(tuple(x.shape), slot.is_buffer, x.requires_grad, id(x) not in inner)
            self.class_name, self.matrices = type(model).__name__, dict(_matrices(model))
            table = self._objective.table(model)
            self.table = next((name for name, weight in model.named_parameters() if weight is table), None)
            self.pad_id: int | None = getattr(model.get_input_embeddings(), "padding_idx", None) if self.table else None
            self._stack = self._tiny()[1]
            self.cuts = cuts.find(model, self._stack, self._objective)
        self.blocks = len(self._stack.returns)
        # The most tokens that it takes, or 0.
        self.positions: int = max(0, getattr(self.config.get_text_config(), "max_position_embeddings", None) or 0)
        self.check = functools.cache(self._check)

    def narrowed(self, block: int) -> tuple[int, int]:
        """The tokens and the width that the code of a narrow cut before that block is spread to."""
        (port, *others), is_text = self.cuts.crossing(block).values(), self.table is not None
        is_plain = len(port.shape or ()) == 3 and port.axes == ((0, 1) if is_text else None)
        if others or not is_plain or not port.shape or getattr(self.config, "is_encoder_decoder", False):
            raise InputError(
                f"privacy.narrow needs a model whose blocks pass on a vector for each token and nothing else,"
                f" and {self.recipe.architecture} is none",
                public=True,
            )
        return 1 if is_text else port.shape[1], port.shape[2]

    def by_class(self) -> set[str]:
        """The weights whose shapes depend on the number of classes."""
        with self._refusing():
            other = skeleton.build(self.recipe._replace(classes=(*self.recipe.classes, ""))).state_dict()
        return {name for name, weight in self.weights.items() if weight.shape != tuple(other[name].shape)}

    def _check(self, parts: Sequence[Part]) -> Abilities:
        """Raises `InputError` unless those parts together compute what the whole model does."""
        with self._refusing(), torch.enable_grad():
            trial = check.Trial(*self._tiny(), self._objective, parts)
            trial.check_training()
            return trial.abilities() if self.recipe.task == "causal-lm" else Abilities()

    def _tiny(self) -> tuple[Any, blocks.Stack]:
        failure = "none is small enough"
        for model in tiny.versions(self.recipe):
            try:
                run = functools.partial(
                    check.losses_of, model, self._objective, check.sample_of(model, self._objective)
                )
                with torch.no_grad():
                    stack = blocks.watch(model, blocks.candidates(model), run)
            except Exception as error:  # See `tiny.versions`.
                failure = _reason(error)
                continue
            if stack is None:
                raise Differs("it has no list of blocks that each run once, in order")
            return model, stack
        raise Differs(f"no tiny version of it runs, on which to check the split ({failure})")

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            with LOCK:
                yield
        except InputError:
            raise
        except Exception as error:  # It is a model's own code that runs here.
            raise InputError(
                f"model.pretrained: splitfl cannot split {self.recipe.architecture}: {_reason(error)}", public=True
            ) from error


_analysis = functools.lru_cache(maxsize=4)(Analysis)


def analyse(recipe: Recipe) -> Analysis:
    """The parties of one process share it."""
    with LOCK:
        return _analysis(recipe)


def _matrices(model: Any) -> Iterator[tuple[str, Matrix]]:
    """By module: those within a block, be that the stack's or a decoder's."""
    inner = set(model.base_model.modules())
    for path, module in model.named_modules():
        if type(module) is not Conv1D and not isinstance(module, nn.Linear):
            continue
        if module in inner and re.search(r"\.\d+\.", path):
            is_transposed = isinstance(module, Conv1D)
            outputs, inputs = module.weight.shape[::-1] if is_transposed else module.weight.shape
            yield path, Matrix(outputs, inputs, is_transposed, is_adapted=not _UNADAPTED.search(path))


def _reason(error: Exception) -> str:
    text = " ".join(str(error).split())
    return f"{text:.300}" if isinstance(error, Differs | NotHeld) else f"{type(error).__name__}: {text:.300}"
