"""Calls the user's reward functions as TRL does."""

import asyncio
import copy
import inspect
import logging
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from splitfl.core.errors import InputError
from splitfl.core.imports import function_named
from splitfl.data.text.sequences import Example
from splitfl.job.schema import Train
from splitfl.tasks.objectives.objective import Model
from splitfl.tasks.objectives.user_code import running

_KEY = "train.rewards"

log = logging.getLogger(__name__)


class Rewards:
    def __init__(self, train: Train) -> None:
        if not train.rewards:
            raise InputError(f"GRPO needs a reward function; set {_KEY}=package.module:function")
        self._steps = train.steps
        self._functions: dict[str, Callable[..., Any]] = {}
        for number, path in enumerate(train.rewards, 1):
            function = function_named(path, _KEY)
            name = getattr(function, "__name__", path.partition(":")[2])
            self._functions[f"{name}_{number}" if name in self._functions else name] = function

    @property
    def names(self) -> list[str]:
        return list(self._functions)

    def of(self, groups: Sequence[Example], model: Model) -> tuple[np.ndarray, dict[str, list[float]]]:
        """By group, function and answer, with NaN for no reward. Also gives the figures that the functions log."""
        answers = [(group.values, one.answer) for group in groups for one in group.sequences]
        columns = dict.fromkeys(key for group in groups for key in group.values if key != "prompt")
        lists = {column: [values.get(column) for values, _ in answers] for column in columns}
        lists["prompts"] = [values["prompt"] for values, _ in answers]
        lists["completions"] = [_completion(values["prompt"], model.text_of(ids)) for values, ids in answers]
        lists["completion_ids"] = [ids.tolist() for _, ids in answers]
        found, logged = [], dict[str, list[float]]()
        context = {
            "trainer_state": SimpleNamespace(global_step=model.step - model.training, max_steps=self._steps),
            "log_metric": lambda name, value: logged.setdefault(str(name), []).append(float(value)),
            "log_extra": lambda column, values: None,  # It is for TRL's table of completions, and no text is kept.
        }
        for name, function in self._functions.items():
            # A function that changed a record would change the later epochs, but not their replay.
            arguments = _accepted(function, copy.deepcopy(lists) | context)
            with running(f"the reward function {name}"):
                rewards = function(**arguments)
                rewards = asyncio.run(rewards) if inspect.iscoroutine(rewards) else rewards
            found.append(_checked(rewards, name, len(answers)).reshape(len(groups), -1))
        if np.isnan(found).all():
            log.warning("At step %d, %s gave no answer a reward, but only None or NaN.", model.step, _KEY)
        return np.stack(found, 1), logged


def _completion(prompt: object, text: str) -> object:
    return text if isinstance(prompt, str) else [{"role": "assistant", "content": text}]


def _accepted(function: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    if any(one.kind is one.VAR_KEYWORD for one in parameters.values()):
        return arguments
    return {name: value for name, value in arguments.items() if name in parameters}


def _checked(rewards: Any, name: str, count: int) -> np.ndarray:
    try:
        found = np.array([np.nan if one is None else float(one) for one in rewards])
    except (TypeError, ValueError):
        found = np.empty(0)
    if len(found) != count or np.isinf(found).any():
        raise InputError(
            f"the reward function {name} should return a list with a finite number or None for each of its {count}"
            f" completions, not {rewards!r:.100}"
        )
    return found
