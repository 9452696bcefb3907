"""A CONNECT proxy and an ingress that routes by TLS server name. Each connects only to the ports that it is given."""

import base64
import os
import socket
import socketserver
import ssl
import threading
from contextlib import suppress

from tests.support.peers import address_of


def clear_proxy_variables(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


class _Middlebox(socketserver.ThreadingTCPServer):
    daemon_threads, block_on_close = True, False

    def __init__(self, routes):
        """`routes` maps what a caller asks for to an address."""
        super().__init__(("127.0.0.1", 0), None)
        self.routes, self.asked = routes, []
        self.address = f"127.0.0.1:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def finish_request(self, near, _):
        with suppress(OSError):
            self.handle(near)


class ConnectProxy(_Middlebox):
    def __init__(self, routes, login=None):
        super().__init__(routes)
        self._token = login and "Basic " + base64.b64encode(login.encode()).decode()

    def handle(self, near):
        head = b""
        while not head.endswith(b"\r\n\r\n"):
            head += _read(near, 1)
        request, *lines = head.decode().strip().split("\r\n")
        method, target, _ = request.split()
        headers = {key.lower(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
        self.asked.append(target)
        if self._token and headers.get("proxy-authorization") != self._token:
            return near.sendall(b"HTTP/1.1 407 Proxy Authentication Required\r\n\r\n")
        if method != "CONNECT" or target not in self.routes:
            return near.sendall(b"HTTP/1.1 403 Forbidden\r\n\r\n")
        try:
            far = socket.create_connection(address_of(self.routes[target]))
        except OSError:
            return near.sendall(b"HTTP/1.1 503 Service Unavailable\r\n\r\n")
        near.sendall(b"HTTP/1.1 200 Connection established\r\n\r\n")
        return _splice(near, far)


class Ingress(_Middlebox):
    """It passes TLS through, and hangs up on a name that it does not know."""

    def handle(self, near):
        header = _read(near, 5)
        hello = header + _read(near, int.from_bytes(header[3:]))
        self.asked.append(name := _server_name(hello))
        if target := self.choose(name):
            far = socket.create_connection(address_of(target))
            far.sendall(hello)
            _splice(near, far)

    def choose(self, name):
        return self.routes.get(name)


def _server_name(hello):
    names, incoming, context = [None], ssl.MemoryBIO(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.sni_callback = lambda _, name, __: names.append(name)
    incoming.write(hello)
    with suppress(ssl.SSLError):
        context.wrap_bio(incoming, ssl.MemoryBIO(), server_side=True).do_handshake()
    return names[-1]


def _read(connection, count):
    data = connection.recv(count, socket.MSG_WAITALL)
    if len(data) < count:
        raise ConnectionError
    return data


def _splice(near, far):
    def copy(source, sink):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_WR)

    with far:
        for one in (near, far):
            one.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        back = threading.Thread(target=copy, args=(far, near), daemon=True)
        back.start()
        copy(near, far)
        back.join()
