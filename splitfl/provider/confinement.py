"""What keeps an attested service's jobs from its operator, who writes its policy and reads its disk and its output."""

import hashlib
import os
import resource
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from splitfl.core import files, vault
from splitfl.core.errors import InputError, write_error
from splitfl.provider.policy import Policy
from splitfl.transport.provider_client import ANY_MODEL

MEMORY = Path("/dev/shm")


def check_policy(policy: Policy) -> None:
    """No report covers the policy, so it may hold nothing that could carry a job's data out of the machine."""
    if policy.runner.kind != "local":
        raise InputError(f"with --attested, runner.kind cannot be {policy.runner.kind}, since jobs must stay inside")
    if policy.code:
        raise InputError("with --attested, the policy cannot list code, since no report covers it; leave that out")
    if any(ANY_MODEL in (policy.tenant(name).models or {}) for name in ("", *policy.tenants)):
        raise InputError(
            f'with --attested, models cannot be "{ANY_MODEL}", since a download would show the name that a job gave;'
            " give -c a policy that lists the models"
        )


@contextmanager
def memory_for(out: Path) -> Iterator[Path]:
    """An empty folder that no disk backs. Its path is the same at each start, so backbones know their own folders."""
    kinds = {one.mountpoint: one.fstype for one in psutil.disk_partitions(all=True)}
    if kinds.get(str(MEMORY.resolve())) != "tmpfs":
        raise InputError(f"--attested keeps jobs' folders in {MEMORY}, which is not a tmpfs; mount one there")
    folder = MEMORY.resolve() / f"splitfl-{hashlib.sha256(os.fsencode(out)).hexdigest()[:16]}"
    for lock in list(folder.glob(f"jobs/*/*/*/{files.LOCK}")):
        # A backbone of a killed service must have ended, or it could seal its emptied folder over its checkpoints.
        with files.claim(lock.parent):
            pass
    shutil.rmtree(folder, ignore_errors=True)
    try:
        folder.mkdir(0o700)
    except OSError as error:
        raise write_error(folder, error) from None
    try:
        yield folder
    finally:
        vault.unmount(folder)
        shutil.rmtree(folder, ignore_errors=True)


def confine_process(memory: Path) -> None:
    """For good. Any library's message, temporary file or core dump could hold a part of a job."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    tempfile.tempdir = os.environ["TMPDIR"] = str(memory)
    with Path(os.devnull).open("wb") as null:
        for number, stream in ((1, sys.stdout), (2, sys.stderr)):
            stream.flush()
            os.dup2(null.fileno(), number)
