"""The API raises the two public errors, whichever party a failure began at."""

from collections.abc import Iterator
from contextlib import contextmanager

from splitfl.core.errors import InputError, PeerError, RunError, full_disk_as_error


@contextmanager
def plain_errors() -> Iterator[None]:
    try:
        with full_disk_as_error():
            yield
    except PeerError as error:
        raise (InputError if error.status == InputError.status else RunError)(str(error)) from None
