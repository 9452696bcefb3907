"""Calls the user's reward functions as TRL does."""

import asyncio
import copy
import inspect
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

    def of(self, groups: Sequence[Example], model: Model) -> dict[str, np.ndarray]:
        """By function, with a row for each group. NaN stands for no reward."""
        answers = [(group.values, one.answer) for group in groups for one in group.sequences]
        columns = dict.fromkeys(key for group in groups for key in group.values if key != "prompt")
        lists = {column: [values.get(column) for values, _ in answers] for column in columns}
        lists["prompts"] = [values["prompt"] for values, _ in answers]
        lists["completions"] = [_completion(values["prompt"], model.text_of(ids)) for values, ids in answers]
        lists["completion_ids"] = [ids.tolist() for _, ids in answers]
        state = SimpleNamespace(global_step=model.step - model.training, max_steps=self._steps)
        found = {}
        for name, function in self._functions.items():
            # A function that changed a record would change the later epochs, but not their replay.
            arguments = _accepted(function, copy.deepcopy(lists) | {"trainer_state": state})
            with running(f"the reward function {name}"):
                rewards = function(**arguments)
                rewards = asyncio.run(rewards) if inspect.iscoroutine(rewards) else rewards
            found[name] = _checked(rewards, name, len(answers)).reshape(len(groups), -1)
        return found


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
