"""One file on the web, by a URL that is sent exactly as it was given, since a signature covers its spelling."""

import base64
import gzip
import json
import mimetypes
import re
import shutil
import string
from http.client import HTTPResponse
from pathlib import Path, PurePosixPath
from urllib.parse import quote, unquote, urlsplit
from urllib.request import Request, urlopen

from splitfl.core.object_store import Refused, Unreachable

_TIMEOUT_SECONDS = 60
_VERSION_HEADERS = ("ETag", "Content-MD5", "Digest", "Last-Modified")
_MAX_NAME_BYTES = 200
_JSON_LINES = ("application/jsonl", "application/jsonlines", "application/x-ndjson", "application/x-jsonlines")
_PAGE = re.compile(rb"\s*<(!doctype html|html)", re.IGNORECASE)


def request(url: str, method: str) -> HTTPResponse:
    """A login goes to the URL's own host, and to none that it redirects to."""
    parts = urlsplit(url)
    without_login = parts._replace(netloc=parts.netloc.rpartition("@")[2], fragment="").geturl()
    asked = Request(quote(without_login, safe=string.punctuation), headers={"User-Agent": "splitfl"}, method=method)
    if parts.username:
        login = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
        asked.add_unredirected_header("Authorization", f"Basic {base64.b64encode(login.encode()).decode()}")
    return urlopen(asked, timeout=_TIMEOUT_SECONDS)


def version(answer: HTTPResponse) -> str:
    """Empty if the server gives no ETag or date."""
    facts = {key: answer.headers[key] for key in _VERSION_HEADERS if answer.headers[key]}
    return json.dumps(facts | {"size": answer.headers["Content-Length"]}) if facts else ""


def name(url: str, answer: HTTPResponse) -> str:
    """Its ending tells the format. As in a browser, the server's name for the file comes before the URL's."""
    given = answer.headers.get_filename(""), unquote(urlsplit(url).path), unquote(urlsplit(answer.url).path)
    names = [PurePosixPath(one.replace("\\", "/").replace("\0", "")) for one in given]
    found = next((one.name for one in names if one.suffix), None)
    if not found:
        kind = answer.headers.get_content_type()
        # Any format of text may be served as plain text.
        ending = None if kind in ("text/plain", "application/octet-stream") else mimetypes.guess_extension(kind)
        found = (names[1].name or "data") + (".jsonl" if kind in _JSON_LINES else ending or "")
    return found.encode()[-_MAX_NAME_BYTES:].decode(errors="ignore").lstrip(".") or "data"


def save(answer: HTTPResponse, path: Path, name: str) -> None:
    is_packed = answer.headers["Content-Encoding"] == "gzip" and not name.endswith(".gz")
    with path.open("w+b") as file:
        shutil.copyfileobj(gzip.GzipFile(fileobj=answer) if is_packed else answer, file)
        file.seek(0)
        start = file.read(512)
    if answer.length:
        raise Unreachable(f"the server stopped {answer.length:,} bytes before the file's end")
    if answer.headers.get_content_type() == "text/html" and _PAGE.match(start):
        raise Refused("it gives a web page, such as a preview or a login; use the link that downloads the file itself")
