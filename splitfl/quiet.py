"""Imports MindSpore so that it neither chatters nor writes into the working directory."""

import functools
import os
import tempfile
import threading
import warnings
from types import ModuleType

from splitfl.errors import InputError

_lock = threading.Lock()


def import_mindspore(purpose: str) -> ModuleType:
    try:
        with _lock:
            return _mindspore()
    except ModuleNotFoundError:
        raise InputError(f"{purpose} needs MindSpore; run: pip install mindspore") from None


@functools.cache
def _mindspore() -> ModuleType:
    os.environ.setdefault("GLOG_v", "4")  # noqa: SIM112
    # A failed compile dumps its graph under this folder, which defaults to the working directory.
    os.environ.setdefault("MS_OM_PATH", f"{tempfile.gettempdir()}/splitfl-{os.urandom(8).hex()}")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import mindspore
        import mindspore.mindrecord
    return mindspore
