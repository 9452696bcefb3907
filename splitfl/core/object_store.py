"""Object stores, through fsspec. Credentials and endpoints come from the store's own settings, never from a job."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from splitfl.core import sftp, urls
from splitfl.core.errors import InputError, SplitflError
from splitfl.core.failures import is_absent, is_permanent

# They have no folders, and list all that is under a prefix at once.
BUCKET_STORES = ("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "oss")


class Unreachable(Exception):
    """The store did not do what was asked. It may later."""


class Refused(Exception):
    """The store will not do what was asked, until the credentials or the URL are changed."""


def open_store(url: str, key: str) -> tuple[Any, str]:
    """The file system, and the path within it."""
    shown, is_sftp = urls.shown(url), url.partition("://")[0] in sftp.PROTOCOLS
    if any(f"::{protocol}://" in url for protocol in sftp.PROTOCOLS):  # The server's key would go unchecked.
        raise InputError(f"{key}: an SFTP URL cannot follow another protocol; start it with sftp://")
    try:
        import fsspec

        # The SFTP client caches no listing, and hands every option on to paramiko.
        options = sftp.options(key) if is_sftp else {"use_listings_cache": False}
        store, path = fsspec.url_to_fs(url, skip_instance_cache=True, **options)
    except ImportError as error:
        remedy = "run: pip install -U fsspec paramiko" if is_sftp else "for S3, run: pip install 'splitfl[s3]'"
        raise InputError(f"{key}: cannot open {shown} ({error}); {remedy}") from None
    except ValueError as error:
        raise InputError(f"{key}: cannot open {shown}: {urls.shown(str(error))}") from None
    if is_sftp:
        sftp.limit_waits(store)
    return store, path


def exists(store: Any, path: str) -> bool:
    """fsspec's own `exists` says no after any error, such as a broken connection."""
    try:
        store.info(path)
    except FileNotFoundError as error:
        if is_absent(error):
            return False
        raise
    return True


def sizes_under(store: Any, folder: str) -> dict[str, int]:
    """Of each file, by its path. fsspec's own `find` and `glob` pass over a folder that they fail to list."""
    protocols = [store.protocol] if isinstance(store.protocol, str) else store.protocol
    if any(protocol in BUCKET_STORES for protocol in protocols):
        return {path: info.get("size") for path, info in store.find(folder, detail=True).items()}
    try:
        entries = store.ls(folder, detail=True)
    except FileNotFoundError as error:
        if is_absent(error):
            return {}
        raise
    sizes = {}
    for entry in entries:
        if entry["type"] != "directory":
            sizes[entry["name"]] = entry.get("size")
        elif entry["name"].rstrip("/") != folder.rstrip("/"):
            sizes |= sizes_under(store, entry["name"])
    return sizes


@contextmanager
def reaching() -> Iterator[None]:
    """Turns whatever a store's client raises into `Refused` or `Unreachable`."""
    try:
        yield
    except (SplitflError, Unreachable, Refused):
        raise
    except Exception as error:
        cause = error.__cause__ or error
        text = str(cause).strip().partition("\n")[0] or type(cause).__name__
        raise (Refused if is_permanent(error) else Unreachable)(urls.shown(text)) from None
