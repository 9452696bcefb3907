"""Imports the user's functions, and libraries without their side effects, such as chatter or stray files."""

import functools
import importlib
import os
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from splitfl.core.errors import InputError

_lock = threading.Lock()


def function_named(name: str, key: str) -> Callable[..., Any]:
    """`name` is the `package.module:function` that the job has under `key`."""
    path, _, function = name.partition(":")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        found = getattr(importlib.import_module(path), function, None)
    except ModuleNotFoundError as error:
        raise InputError(f"{key}: {error}; install it, or start in the folder that holds it") from None
    if not callable(found):
        raise InputError(f"{key}: the module {path} has no function {function}")
    return found


@contextmanager
def hiding(module: str) -> Iterator[None]:
    """Within the context, `module` seems not to be installed, unless it has been imported already."""
    hidden = module not in sys.modules
    sys.modules.setdefault(module, None)  # type: ignore[arg-type]
    try:
        yield
    finally:
        if hidden:
            del sys.modules[module]


def import_mindspore(purpose: str) -> ModuleType:
    try:
        with _lock:
            return _mindspore()
    except ModuleNotFoundError:
        raise InputError(f"{purpose} needs MindSpore; run: pip install mindspore") from None


@functools.cache
def _mindspore() -> ModuleType:
    os.environ.setdefault("GLOG_v", "4")
    # A failed compile dumps its graph under this folder, which defaults to the working directory.
    os.environ.setdefault("MS_OM_PATH", f"{tempfile.gettempdir()}/splitfl-{os.urandom(8).hex()}")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import mindspore
        import mindspore.mindrecord
    return mindspore
