"""Imports the user's functions, and libraries without their side effects, such as chatter or stray files."""

import functools
import importlib
import logging
import os
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from types import ModuleType
from typing import Any

from splitfl.core.errors import InputError

# In a function's name, it stands for the module of one that has none, such as a lambda, a closure or a partial.
GIVEN = "__given__"
MAIN = "__main__"

_lock = threading.Lock()
_given: ContextVar[Mapping[str, Callable[..., Any]]] = ContextVar("given")


@contextmanager
def giving(functions: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """Within the context, these names stand for these functions. Another thread's run may have others."""
    token = _given.set(functions)
    try:
        yield
    finally:
        _given.reset(token)


def function_named(name: str, key: str) -> Callable[..., Any]:
    """`name` is the `package.module:function` that the job has under `key`."""
    if name in _given.get({}):
        return _given.get()[name]
    path, _, function = name.partition(":")
    if path == GIVEN or (path == MAIN and not hasattr(sys.modules[MAIN], function)):
        raise InputError(
            f"{key}: {function} is a function of the script that trained this run; call splitfl.train with it again,"
            " and use the Run that comes back"
        )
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


def import_bitsandbytes(purpose: str) -> ModuleType:
    try:
        with _lock:
            return _bitsandbytes()
    except ModuleNotFoundError:
        raise InputError(f"{purpose} needs bitsandbytes; run: pip install 'splitfl[nf4]'", public=True) from None


@functools.cache
def _bitsandbytes() -> ModuleType:
    """Where it finds the package `kernels`, its import fetches code from the hub. transformers may have loaded that."""
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)
    importlib.import_module("torch")  # It is slow, and other threads cannot import `kernels` while that is hidden.
    loaded = sys.modules.pop("kernels", None)
    try:
        with hiding("kernels"):
            return importlib.import_module("bitsandbytes")
    finally:
        if loaded:
            sys.modules["kernels"] = loaded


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
