"""Calls the user's functions for each step and evaluation."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from splitfl.core.control import Control
from splitfl.core.errors import InputError

Callback = Callable[[dict[str, Any]], object]


class Callbacks:
    """One that returns True, or raises, stops the run at a checkpoint. None is called after one has raised."""

    def __init__(self, control: Control, on_step: Callback | None, on_evaluation: Callback | None) -> None:
        for name, callback in (("on_step", on_step), ("on_evaluation", on_evaluation)):
            if not (callback is None or callable(callback)):
                raise InputError(f"{name} should be a function, which is given a line of metrics as a dict")
        self._control = control
        self._by_kind: Mapping[str, Callback | None] = {"train": on_step, "eval": on_evaluation}
        self.error: BaseException | None = None

    def call(self, line: dict[str, Any]) -> None:
        callback = self._by_kind[line["kind"]]
        if callback is None or self.error:
            return
        try:
            answer = callback(line)
        except (Exception, SystemExit, KeyboardInterrupt) as error:
            self.error = error
            self._control.stop.set()
            return
        # A function such as `file.write` returns a number without meaning anything by it.
        if isinstance(answer, bool | np.bool_) and answer:
            self._control.stop.set()
