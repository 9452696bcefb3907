"""The key of a job at an attested provider. It seals the job's files there, and only its owners can show it."""

import hashlib
import secrets
from pathlib import Path

from splitfl.core import files
from splitfl.core.errors import InputError, write_error

# In a run's folder.
FILE = "provider.key"
KEY_BYTES = 32


def job_name(key: bytes) -> str:
    """A job is named for its key, so no record has to say whose it is, and its name tells the provider nothing."""
    return "job-" + hashlib.sha256(b"splitfl job name" + key).hexdigest()[:32]


def create(run: Path) -> None:
    try:
        with files.replacing(run / FILE) as draft:
            draft.touch(0o600)
            draft.write_text(secrets.token_hex(KEY_BYTES) + "\n")
    except OSError as error:
        raise write_error(run / FILE, error) from None


def is_in(run: Path) -> bool:
    """A user's own file of that name does not count."""
    try:
        return bool(read(run))
    except InputError:
        return False


def read(run: Path) -> bytes:
    remedy = "restore it from a backup or from another owner, since nothing else opens this job at the provider"
    try:
        key = bytes.fromhex((run / FILE).read_text())
    except OSError as error:
        raise InputError(f"cannot read {run / FILE}: {error.strerror}; {remedy}") from None
    except ValueError:
        key = b""
    if len(key) != KEY_BYTES:
        raise InputError(f"{run / FILE} is damaged; {remedy}")
    return key
