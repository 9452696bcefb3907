"""What the routes of `splitfl serve --http` share: who may ask, how a request is read, and how it is refused."""

import hmac
import json
import re
from collections.abc import Sequence
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from splitfl.transport.security import is_loopback

Asked = TypeVar("Asked", bound=BaseModel)

# A proxy adds one of these headers, or one that starts so.
_PROXY_HEADERS = ("forwarded", "via", "x-forwarded-", "x-real-ip", "x-envoy-", "cf-connecting-ip", "true-client-ip")
# By pydantic's type of error.
_PROBLEMS = {
    "extra_forbidden": "is not offered by this server; leave it out",
    "missing": "is missing",
    "greater_than": "should be above {gt}",
    "greater_than_equal": "should be at least {ge}",
    "less_than": "should be below {lt}",
    "less_than_equal": "should be at most {le}",
    "too_long": "should have at most {max_length} items",
    "too_short": "should not be empty",
    "string_too_short": "should not be empty",
    "string_too_long": "should have at most {max_length} characters",
    "literal_error": "should be {expected}",
    "string_type": "should be a text",
    "list_type": "should be a list",
    **dict.fromkeys(["model_type", "dict_type"], "should be an object"),
    **dict.fromkeys(["bool_type", "bool_parsing"], "should be true or false"),
    **dict.fromkeys(["int_type", "int_parsing", "int_from_float"], "should be a whole number"),
    **dict.fromkeys(["float_type", "float_parsing", "finite_number"], "should be a number"),
    "value_error": "{error}",
}


class Refusal(HTTPException):
    """A request's fault, with the field at fault or a code that clients know."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(400, message)
        self.param, self.code = param, code


def unavailable() -> HTTPException:
    return HTTPException(503, "the model's parties are not connected; try again soon")


def application(routes: Sequence[Route]) -> Starlette:
    def refuse(_: Request, error: Any) -> Response:
        return JSONResponse(error_body(error), error.status_code, error.headers)

    served = Starlette(routes=routes, exception_handlers={HTTPException: refuse})
    served.state.origins = ()
    return served


def allow_origins(served: Starlette, origins: Sequence[str]) -> None:
    """Pages from these may ask from a browser."""
    served.state.origins = origins
    served.add_middleware(CORSMiddleware, allow_origins=origins, allow_methods=["GET", "POST"], allow_headers=["*"])


def authorise(request: Request, api_key: str | None) -> None:
    """Without a key the server listens on loopback, which others could still reach through a proxy or a browser."""
    if api_key:
        shown = request.headers.get("authorization", "")
        if not hmac.compare_digest(shown.encode(), f"Bearer {api_key}".encode()):
            raise HTTPException(401, "the API key is missing or wrong")
    elif _is_proxied(request):
        raise HTTPException(403, "a request through a proxy needs an API key; start the server with SPLITFL_API_KEY")
    elif not _names_loopback(request):  # A page may have pointed its own name at this machine.
        raise HTTPException(403, "without an API key, only programs on this machine may ask")
    elif request.headers.get("origin") not in (None, *request.app.state.origins):
        raise HTTPException(403, "without an API key, a web page may ask only if --cors names its origin")


def _names_loopback(request: Request) -> bool:
    """By the header itself. Where that is no valid name, `request.url` has the server's own address."""
    host = re.sub(r":\d*$", "", request.headers.get("host", ""))
    return is_loopback(f"{host}:0")


def _is_proxied(request: Request) -> bool:
    """A plain `proxy_pass` of nginx sets a loopback `Host` and adds no header, but it may speak HTTP/1.0."""
    return request.scope["http_version"] == "1.0" or any(name.startswith(_PROXY_HEADERS) for name in request.headers)


async def read(request: Request, kind: type[Asked], max_bytes: int) -> Asked:
    """A key that is null counts as left out."""
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > max_bytes:
                raise HTTPException(413, f"the request is longer than the limit of {max_bytes:,} bytes")
        given = without_nulls(json.loads(body))
        json.dumps(given, ensure_ascii=False).encode()  # Half of a surrogate pair fails here.
        return kind.model_validate(given)
    except ValidationError as error:
        raise _refusal(error) from None
    except (ValueError, AttributeError, RecursionError, ClientDisconnect):
        raise HTTPException(400, "the request should be a JSON object in UTF-8") from None


def without_nulls(given: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in given.items() if value is not None}


def _refusal(error: ValidationError) -> Refusal:
    problem = error.errors()[0]
    field, wording = ".".join(map(str, problem["loc"]))[:200], _PROBLEMS.get(problem["type"])
    message = wording.format(**problem.get("ctx", {})) if wording else problem["msg"]
    return Refusal(f"{field}: {message}" if field else message, field or None)


def error_body(error: HTTPException) -> dict[str, Any]:
    kind = "server_error" if error.status_code >= 500 else "invalid_request_error"
    param, code = (error.param, error.code) if isinstance(error, Refusal) else (None, None)
    return {"error": {"message": error.detail, "type": kind, "param": param, "code": code}}
