"""The HTTP CONNECT proxy that `https_proxy` names, and the hosts that `no_proxy` keeps from it."""

import base64
import http.client
import ipaddress
import socket
import urllib.request
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from http import HTTPStatus
from urllib.parse import unquote_to_bytes, urlsplit

from splitfl.core.errors import InputError, Unreachable

# With any other status, a proxy says that it has not reached the peer, which may only be starting.
_DENIALS = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.METHOD_NOT_ALLOWED)


class ProxyRefusal(InputError):
    """The proxy will not connect to that address, until its rules or the login are changed."""


@dataclass(frozen=True)
class Proxy:
    host: str
    port: int
    # The header with the login, if there is one. No message may quote it.
    authorization: str = field(default="", repr=False)

    @property
    def address(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def tunnel(self, target: str, seconds: float) -> socket.socket:
        """A connection to the address `target`. Raises `ProxyRefusal` or `Unreachable`."""
        lines = [f"CONNECT {target} HTTP/1.1", f"Host: {target}"]
        if self.authorization:
            lines.append(self.authorization)
        with ExitStack() as on_failure:
            try:
                tcp = on_failure.enter_context(socket.create_connection((self.host, self.port), seconds))
            except (OSError, ValueError):
                raise Unreachable(
                    f"no answer from the proxy {self.address} in https_proxy, on the way to {target}"
                ) from None
            try:
                tcp.sendall("\r\n".join([*lines, "", ""]).encode())
                with http.client.HTTPResponse(tcp, method="CONNECT") as response:
                    response.begin()
            except (OSError, http.client.HTTPException):
                raise Unreachable(f"no answer at {target} through the proxy {self.address}") from None
            self._check(response.status, target)
            on_failure.pop_all()
        return tcp

    def _check(self, status: int, target: str) -> None:
        if status == HTTPStatus.PROXY_AUTHENTICATION_REQUIRED:
            fault = "did not accept the login" if self.authorization else "needs a login"
            raise ProxyRefusal(
                f"the proxy {self.address} {fault} (status 407); set https_proxy=http://USER:PASSWORD@{self.address}"
            )
        if status in _DENIALS:
            raise ProxyRefusal(
                f"the proxy {self.address} refuses to connect to {target} (status {status}); have it allow that host"
                " and port, or list the host in no_proxy"
            )
        if not HTTPStatus.OK <= status < HTTPStatus.MULTIPLE_CHOICES:
            raise Unreachable(f"no answer at {target} through the proxy {self.address} (status {status})")


def proxy_for(host: str, port: int) -> Proxy | None:
    """As Python's own clients read the variables: in either case, and the lower one first."""
    variables = urllib.request.getproxies_environment()
    if not variables.get("https", "").strip() or _is_exempt(host, port, variables.get("no", "")):
        return None
    try:
        return _parse(variables["https"].strip())
    except ValueError:  # Its text may quote the password.
        raise InputError(
            "https_proxy must be http://HOST:PORT or http://USER:PASSWORD@HOST:PORT, with the login percent-encoded;"
            f" change it, or list {host} in no_proxy"
        ) from None


def _parse(url: str) -> Proxy:
    parts = urlsplit(url if "://" in url else f"http://{url}")
    # A password with a bare / ? or # would end the host early, and a part of it would pass for the port.
    if parts.scheme != "http" or not parts.hostname or "@" in parts.path + parts.query + parts.fragment:
        raise ValueError
    port = parts.port or http.client.HTTP_PORT
    if parts.username is None:
        return Proxy(parts.hostname, port)
    login = base64.b64encode(unquote_to_bytes(f"{parts.username}:{parts.password or ''}"))
    return Proxy(parts.hostname, port, f"Proxy-Authorization: Basic {login.decode()}")


def _is_exempt(host: str, port: int, no_proxy: str) -> bool:
    """Python matches names and their subdomains. Ranges such as 10.0.0.0/8 count too, as they do for curl."""
    entries = [entry.strip().removeprefix("*.") for entry in no_proxy.split(",")]
    for entry in entries:
        with suppress(ValueError):
            if ipaddress.ip_address(host) in ipaddress.ip_network(entry.strip("[]"), strict=False):
                return True
    bypasses = urllib.request.proxy_bypass_environment  # type: ignore[attr-defined]
    return any(bypasses(f"{host}:{port}", {"no": entry}) for entry in entries)
