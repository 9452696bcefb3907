import pytest

from splitfl.provider import service
from tests.support.service import Pretend, Provider


@pytest.fixture
def started(monkeypatch):
    monkeypatch.setattr(service, "_runner", lambda *_: Pretend(tasks))
    return (tasks := [])


@pytest.fixture
def provider(tmp_path, ports, started, request):
    with Provider(tmp_path, ports, **getattr(request, "param", {})).running() as running:
        yield running
