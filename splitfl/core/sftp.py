"""The options with which fsspec opens an SFTP server."""

import importlib
from pathlib import Path
from typing import Any

from splitfl.core.errors import InputError

PROTOCOLS = ("sftp", "ssh")
_KNOWN_HOSTS = "~/.ssh/known_hosts"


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

    return {"host_key_policy": KnownHosts()}
