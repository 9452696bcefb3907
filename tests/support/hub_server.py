"""The routes of the Hugging Face Hub that a download takes, on loopback, for one model in a folder."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlparse

_COMMIT = "1" * 40


class _Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path, files = urlparse(self.path).path, self.server.files
        if self.server.is_down:
            self._answer(503, b"")
        elif "/tree/" in path:
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": _tag(data)} for name, data in files.items()
            ]
            self._answer(200, json.dumps(tree).encode())
        elif path.startswith("/api/"):
            self._answer(200, json.dumps({"id": "org/model", "sha": _COMMIT}).encode())
        elif path.rpartition("/")[2] in files:
            self._answer(200, files[path.rpartition("/")[2]])
        else:
            self._answer(404, b"")

    do_HEAD = do_GET

    def _answer(self, status, data):
        self.send_response(status)
        for key, value in {"content-length": len(data), "etag": _tag(data), "x-repo-commit": _COMMIT}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data)

    def log_message(self, *_):
        pass


def _tag(data):
    return hashlib.sha1(data).hexdigest()


@contextmanager
def serving_hub(folder):
    """Set `is_down` for an outage."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Hub) as server:
        server.files, server.is_down = {path.name: path.read_bytes() for path in folder.iterdir()}, False
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
