"""Folders that are either on this machine or on the Hugging Face hub."""

import errno
import functools
import re
from pathlib import Path

from splitfl.core.errors import InputError, RunError, write_error
from splitfl.core.failures import is_permanent


class Outage(RunError):
    """The hub cannot be reached, and the cache lacks a file."""


def assets_folder() -> Path:
    """For files that splitfl makes from a model's. It is beside the hub's cache, and may be emptied like it."""
    from huggingface_hub import constants

    return Path(constants.HF_ASSETS_CACHE).expanduser() / "splitfl"


def folder(name: str, patterns: list[str], key: str, revision: str | None = None) -> Path:
    """The local folder `name`, or else the files of that hub repository which match `patterns`."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if path.exists() or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) or ("/" in name and path.parent.is_dir()):
        raise InputError(f"{key}: {name} is not a folder or a hub id")

    import huggingface_hub.utils

    huggingface_hub.utils.disable_progress_bars()
    huggingface_hub.utils.logging.set_verbosity_error()
    download = functools.partial(huggingface_hub.snapshot_download, name, revision=revision, allow_patterns=patterns)
    try:
        return Path(download())
    except Exception as error:  # The client raises its HTTP library's errors as well as its own.
        # The first line gives the HTTP status. The later ones say that a model is gated, private or unknown.
        causes = " ".join(dict.fromkeys(" ".join(str(one).split()) for one in (error.__cause__, error) if one))
        if is_permanent(error) or isinstance(error, huggingface_hub.utils.HFValidationError):
            raise InputError(
                f"{key}: {name} is not a folder here, and the hub did not give it: {causes:.1500}"
            ) from None
        failure = error
    try:
        return Path(download(local_files_only=True))
    except OSError:
        if isinstance(failure, OSError) and failure.errno in (errno.ENOSPC, errno.EDQUOT):
            raise write_error(f"{name} into the hub's cache", failure) from None
        if type(failure).__name__ == "InvalidURL":  # httpx's. Its text may quote a proxy's password.
            raise InputError(
                f"{key}: cannot download {name}, since https_proxy, another proxy variable or HF_ENDPOINT is no URL;"
                " percent-encode any / ? or # in its login"
            ) from None
        raise Outage(
            f"{key}: {name} is not a folder here or in the cache, and the hub cannot be reached: {causes:.1500}",
            public="a download has failed, since the Hugging Face Hub cannot be reached; try again later",
        ) from None
