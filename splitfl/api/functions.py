"""Gives a name to each function that a job holds in place of one. The same script gives the same names again."""

import functools
import re
import sys
from collections.abc import Callable
from typing import Any

from splitfl.core.errors import InputError
from splitfl.core.imports import GIVEN, MAIN
from splitfl.job.schema import FUNCTION_NAME


class Functions:
    def __init__(self) -> None:
        self.by_name: dict[str, Callable[..., Any]] = {}
        # By name: the key of each one that no other process can import.
        self._local: dict[str, str] = {}

    def named(self, value: Any, key: str) -> Any:
        """`value`, with a name in place of each function."""
        if isinstance(value, list | tuple):
            return [self.named(one, key) for one in value]
        if not callable(value):
            return value
        name = _own_name(value)
        if not (name and _is_in_a_file(name.partition(":")[0])):
            name = name or self._free_name(value)
            self._local[name] = key
        self.by_name[name] = value
        return name

    def require_importable(self) -> None:
        for name, key in self._local.items():
            raise InputError(
                f"{key}: other processes cannot import {name.partition(':')[2]}; define it at the top level of a module"
                " other than the script, or leave out processes=True"
            )

    def _free_name(self, function: Callable[..., Any]) -> str:
        while isinstance(function, functools.partial) and not hasattr(function, "__name__"):
            function = function.func
        stem = re.sub(r"\W", "", str(getattr(function, "__name__", type(function).__name__))) or "function"
        name, count = f"{GIVEN}:{stem}", 1
        while name in self.by_name:
            count += 1
            name = f"{GIVEN}:{stem}_{count}"
        return name


def _own_name(function: Callable[..., Any]) -> str | None:
    """If its module has this very function under that name."""
    module, name = getattr(function, "__module__", None), getattr(function, "__name__", None)
    if not (isinstance(module, str) and isinstance(name, str) and re.fullmatch(FUNCTION_NAME, f"{module}:{name}")):
        return None
    return f"{module}:{name}" if getattr(sys.modules.get(module), name, None) is function else None


def _is_in_a_file(module: str) -> bool:
    """To import the script itself would be to run it again."""
    return module != MAIN and getattr(sys.modules[module], "__spec__", None) is not None
