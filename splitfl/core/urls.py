"""URLs, whose login or query may be a secret, in the forms that may be shown and stored."""

import re
from urllib.parse import parse_qsl

from splitfl.core import seeds

WEB = ("http://", "https://")
# It ends a URL that is stored without its secret, and the name of the copy's folder follows it.
_COPY = "#copy="
_LOGIN = re.compile(r"(?<=://)[^/:@]*:[^/]*@|(?:(?<=http://)|(?<=https://))[^/?#]*@", re.IGNORECASE)
_QUERY = re.compile(r"(https?://[^?#]*)[?#].*", re.IGNORECASE | re.DOTALL)
_HARMLESS = {"download", "dl", "raw", "inline", "format"}
_SIGNATURES = {"x-amz-signature", "x-goog-signature", "signature", "sig"}
# What S3, CloudFront, Google Cloud Storage and Azure put into a URL when they sign it.
_SIGNING = re.compile(
    r"x-(amz|goog)-.*|signature|expires|awsaccesskeyid|googleaccessid|key-pair-id|policy"
    r"|sig|s[eiprstv]|s[ipr][prt]|sk(oid|tid|[estv])"
)


def shown(text: str) -> str:
    """`text` is a path, a URL, or a message that ends in one. In an object store's URL, `?` is a wildcard and stays."""
    return _QUERY.sub(r"\1", _LOGIN.sub("", text)) if "://" in text else text


def is_web(url: str) -> bool:
    return url.lower().startswith(WEB)


def is_signed(url: str) -> bool:
    return any(key.lower() in _SIGNATURES for key, _ in _parameters(url))


def copy_name(url: str) -> str:
    """That of the folder for its copies. It stays the same when the URL is signed anew, or gets another password."""
    if is_stored_without_secret(url):
        return url.rpartition(_COPY)[2]
    lasting = [pair for pair in _parameters(url) if not (is_signed(url) and _SIGNING.fullmatch(pair[0].lower()))]
    return seeds.digest(shown(url), *lasting).hex()[:32]


def stored(url: str) -> str:
    """As a run keeps it. One that may hold a secret then stands for its copy in the cache."""
    is_harmless = not _LOGIN.search(url) and all(key.lower() in _HARMLESS for key, _ in _parameters(url))
    return url if is_harmless else f"{shown(url)}{_COPY}{copy_name(url)}"


def is_stored_without_secret(url: str) -> bool:
    return bool(re.search(rf"{_COPY}[0-9a-f]{{32}}$", url))


def _parameters(url: str) -> list[tuple[str, str]]:
    query = _LOGIN.sub("", url).partition("#")[0].partition("?")[2] if _QUERY.search(url) else ""
    return parse_qsl(query, keep_blank_values=True)
