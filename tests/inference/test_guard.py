"""Who may ask a server that has no key, and which web pages a browser lets read its answers."""

import threading

import pytest
from starlette.responses import Response
from starlette.routing import Route
from starlette.testclient import TestClient

from splitfl.core.errors import InputError
from splitfl.inference import http, web

PAGE = "http://localhost:3000"


def client_of(key=None, origins=(), version="1.1"):
    async def answer(request):
        web.authorise(request, key)
        return Response()

    application = web.application([Route("/", answer, methods=["POST"])])
    if origins:
        web.allow_origins(application, origins)

    async def spoken_to(scope, receive, send):
        await application(scope | {"http_version": version}, receive, send)

    return TestClient(spoken_to, base_url="http://127.0.0.1:8000")


@pytest.mark.parametrize("header", ["Forwarded", "Via", "X-Forwarded-For", "X-Forwarded-Proto", "X-Real-IP"])
def test_a_proxys_request_needs_a_key_whatever_its_host(header):
    assert client_of().post("/").status_code == 200
    assert client_of().post("/", headers={header: "127.0.0.1", "Host": "localhost"}).status_code == 403
    assert client_of("key").post("/", headers={header: "127.0.0.1", "Authorization": "Bearer key"}).status_code == 200


def test_a_proxy_that_adds_no_header_is_known_by_its_version_of_http():
    assert "through a proxy needs an API key" in client_of(version="1.0").post("/").json()["error"]["message"]


@pytest.mark.parametrize("host", ["example.org", "my_upstream", "example.org:8000/", "[example.org", ""])
def test_a_name_that_points_at_this_machine_is_refused(host):
    assert client_of().post("/", headers={"Host": host}).status_code == 403


@pytest.mark.parametrize("host", ["localhost", "LocalHost:8000", "127.0.0.1", "[::1]", "[::1]:8000"])
def test_a_loopback_name_needs_no_key(host):
    assert client_of().post("/", headers={"Host": host}).status_code == 200


def test_only_a_listed_page_may_ask_without_a_key():
    assert client_of().post("/", headers={"Origin": PAGE}).status_code == 403
    assert client_of(origins=[PAGE]).post("/", headers={"Origin": "http://localhost:3001"}).status_code == 403
    answer = client_of(origins=[PAGE]).post("/", headers={"Origin": PAGE})
    assert (answer.status_code, answer.headers["access-control-allow-origin"]) == (200, PAGE)


def test_a_preflight_needs_no_key_and_the_request_does():
    client, headers = client_of("key", ["*"]), {"Origin": PAGE, "Access-Control-Request-Method": "POST"}
    preflight = client.options("/", headers=headers | {"Access-Control-Request-Headers": "authorization"})
    assert (preflight.status_code, preflight.headers["access-control-allow-headers"]) == (200, "authorization")
    assert client.post("/", headers={"Origin": PAGE}).status_code == 401
    assert "access-control-allow-origin" not in client_of("key").options("/", headers=headers).headers


@pytest.mark.parametrize(("origin", "reason"), [("*", "set an API key"), (PAGE + "/", "an origin with no path")])
def test_an_origin_that_is_unsafe_or_can_never_match_is_refused(origin, reason):
    with pytest.raises(InputError, match=reason):
        http.serve(pytest.fail, "127.0.0.1:8000", None, threading.Event(), origins=[origin])
