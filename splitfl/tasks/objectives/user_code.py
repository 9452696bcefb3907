"""An error in the user's function would come again at every replay, so it ends the run."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from splitfl.core.errors import InputError, SplitflError


@contextmanager
def running(who: str) -> Iterator[None]:
    try:
        yield
    except SplitflError:
        raise
    except Exception as error:
        # The first two frames are this one and its caller's.
        own = traceback.extract_tb(error.__traceback__)[2:3]
        place = "".join(f" in {frame.filename}, line {frame.lineno}" for frame in own)
        raise InputError(f"{who} failed{place}: {type(error).__name__}: {error!s:.1000}") from error
