"""What the routes of `splitfl serve --http` share: who may ask, how a request is read, and how it is refused."""

import hmac
import json
from collections.abc import Sequence
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from splitfl.transport.security import is_loopback

Asked = TypeVar("Asked", bound=BaseModel)


def unavailable() -> HTTPException:
    return HTTPException(503, "the model's parties are not connected; try again soon")


def application(routes: Sequence[Route]) -> Starlette:
    def refuse(_: Request, error: Any) -> Response:
        return JSONResponse(error_body(error), error.status_code, error.headers)

    return Starlette(routes=routes, exception_handlers={HTTPException: refuse})


def authorise(request: Request, api_key: str | None) -> None:
    """Without a key, a page in a browser must not get in by a name that it has pointed at this machine."""
    if api_key:
        shown = request.headers.get("authorization", "")
        if not hmac.compare_digest(shown.encode(), f"Bearer {api_key}".encode()):
            raise HTTPException(401, "the API key is missing or wrong")
    elif not is_loopback(f"{request.url.hostname}:0") or request.headers.get("origin"):
        raise HTTPException(403, "without an API key, only programs on this machine may ask")


async def read(request: Request, kind: type[Asked], max_bytes: int) -> Asked:
    """A key that is null counts as left out."""
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > max_bytes:
                raise HTTPException(413, f"the request is longer than the limit of {max_bytes:,} bytes")
        given = {key: value for key, value in json.loads(body).items() if value is not None}
        json.dumps(given, ensure_ascii=False).encode()  # Half of a surrogate pair fails here.
        return kind.model_validate(given)
    except ValidationError as error:
        problem = error.errors()[0]
        raise HTTPException(400, f"{'.'.join(map(str, problem['loc'])):.200}: {problem['msg']}") from None
    except (ValueError, AttributeError, RecursionError, ClientDisconnect):
        raise HTTPException(400, "the request should be a JSON object in UTF-8") from None


def error_body(error: HTTPException) -> dict[str, Any]:
    kind = "server_error" if error.status_code >= 500 else "invalid_request_error"
    return {"error": {"message": error.detail, "type": kind, "param": None, "code": None}}
