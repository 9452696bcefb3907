"""What fsspec's SFTP client lacks: a check of the server's key, timeouts, and writes that survive an outage."""

import importlib
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from splitfl.core.errors import InputError

PROTOCOLS = ("sftp", "ssh")
_KNOWN_HOSTS = "~/.ssh/known_hosts"
_ANSWER_SECONDS = 60.0


def options(key: str) -> dict[str, Any]:
    """By itself, fsspec would give the password and the files to whoever answers."""
    paramiko: Any = importlib.import_module("paramiko")

    class KnownHosts(paramiko.MissingHostKeyPolicy):
        def missing_host_key(self, client: Any, host: str, host_key: Any) -> None:
            path = Path(_KNOWN_HOSTS).expanduser()
            if not (path.is_file() and paramiko.HostKeys(str(path)).check(host, host_key)):
                client.close()
                raise InputError(
                    f"{key}: {_KNOWN_HOSTS} does not have the key that {host} shows; check that key with the server's"
                    " owner, and connect once with sftp to add it"
                )

    return {"host_key_policy": KnownHosts(), "timeout": _ANSWER_SECONDS, "channel_timeout": _ANSWER_SECONDS}


def limit_waits(store: Any) -> None:
    """By itself, paramiko waits for ever for a server that has fallen silent."""
    store.ftp.get_channel().settimeout(_ANSWER_SECONDS)


@contextmanager
def replacing(store: Any, path: str, mode: int | None) -> Iterator[str]:
    """Yields a draft to write, so that a connection which breaks leaves the old file whole."""
    folder, _, name = path.rpartition("/")
    draft = f"{folder}/.{name}.draft"
    if mode is not None:
        store.ftp.open(draft, "wb").close()
        with suppress(OSError):  # A server in front of an object store has no modes.
            store.ftp.chmod(draft, mode | stat.S_IWUSR)
    yield draft
    try:
        store.ftp.posix_rename(draft, path)
    except TimeoutError:
        raise
    except OSError:  # Not every server has that extension.
        _rename_over(store.ftp, draft, path, f"{folder}/.{name}.old")


def _rename_over(client: Any, draft: str, path: str, old: str) -> None:
    """The protocol's own rename replaces no file. The old one is removed last, since a server may forbid renames."""
    with suppress(FileNotFoundError):
        client.remove(old)
    with suppress(FileNotFoundError):
        client.rename(path, old)
    client.rename(draft, path)
    with suppress(FileNotFoundError):
        client.remove(old)
