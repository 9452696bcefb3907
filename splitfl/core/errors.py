"""Failures that a user is told about in one sentence. Any other exception is a bug and gets a traceback."""

import errno
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

# A full disk, a quota, and a limit on the size of a file.
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def reason(error: OSError) -> str:
    """A library may raise one that has a text and no code."""
    return error.strerror or str(error)


class SplitflError(Exception):
    status = 1

    def __init__(self, message: str, *, public: bool | str = False) -> None:
        """Only a `public` message is passed on to peers: the others may quote the owner's data or paths.

        If `public` is a text, the peers are told that instead.
        """
        super().__init__(message)
        self.public = public

    def for_peers(self, otherwise: str) -> str:
        if isinstance(self.public, str):
            return self.public
        return str(self) if self.public else otherwise


class InputError(SplitflError):
    """The user's input was wrong."""

    status = 2


class NoFiles(InputError):
    """A path or a pattern of the job's matches no data on this machine."""


class RunError(SplitflError):
    """The run failed."""


class Unreachable(RunError):
    """The provider's service does not answer. It may only be restarting."""


class PeerError(SplitflError):
    """Another process ended the run."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message, public=True)
        self.status = status


class ProtocolError(RunError):
    """A peer sent something that the protocol does not allow."""

    def __init__(self, peer: str, what: str) -> None:
        super().__init__(f"the {peer} broke the protocol: it sent {what}", public=True)


def write_error(path: object, error: OSError) -> SplitflError:
    """A full disk passes, and a path that cannot be written is the user's mistake."""
    if error.errno in _NO_ROOM:
        return RunError(f"cannot write {path}: {reason(error)}; make room, and run the same command again")
    return InputError(f"cannot write {path}: {reason(error)}")


@contextmanager
def full_disk_as_error() -> Iterator[None]:
    """It is no bug, whichever write meets it."""
    try:
        yield
    except OSError as error:
        if error.errno in _NO_ROOM:
            raise write_error(error.filename or "a temporary file", error) from None
        if isinstance(error, FileNotFoundError) and not _has_temporary_folder():
            raise RunError(
                "cannot write a temporary file; make room, or set TMPDIR to a folder that has some"
            ) from None
        raise


def _has_temporary_folder() -> bool:
    """Python reports that all are full as a file that is not found."""
    try:
        tempfile.gettempdir()
    except FileNotFoundError:
        return False
    return True


@contextmanager
def exits_as_errors(who: str) -> Iterator[None]:
    """A user's code that calls `sys.exit` has not finished the run, whatever its status."""
    try:
        yield
    except SystemExit as exit_:
        raise RunError(f"{who}'s code called sys.exit({exit_.code!r:.200})") from None
