"""These tests run on a GPU under SPLITFL_TEST_DEVICE=gpu, and on a pretend one under SPLITFL_TEST_DEVICE=pretend."""

import functools
import os

import pytest

from splitfl.engines.torch.arithmetic import TorchArithmetic
from splitfl.engines.torch.stage import LanguageStage, TorchStage
from tests.gpu import pretend

DEVICE = os.environ.get("SPLITFL_TEST_DEVICE")
# For each time that a stage runs on a micro-batch, or on a round of tokens.
FEW_WAITS = 5

if DEVICE == "pretend":
    pretend.install()
elif DEVICE != "gpu":
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(autouse=True)
def few_waits(request, monkeypatch):
    """Fails a test in which the host waits too often for the pretend device. Building and saving do not count."""
    if DEVICE == "gpu":
        yield
        return
    if request.node.get_closest_marker("cuda"):
        pytest.skip("only a real GPU has CUDA's kernels")
    passes = []

    def counted(method):
        def wrapped(stage, *arguments, **options):
            if stage.streams:
                passes.append(method.__name__)
            return method(stage, *arguments, **options)

        return wrapped

    for kind, name in ((TorchStage, "_forward"), (LanguageStage, "extend")):
        monkeypatch.setattr(kind, name, counted(getattr(kind, name)))
    for kind, name in ((TorchStage, "__init__"), (TorchArithmetic, "fill"), (TorchArithmetic, "array")):
        monkeypatch.setattr(kind, name, _uncounted(getattr(kind, name)))
    pretend.waits.clear()
    yield
    marker = request.node.get_closest_marker("waits")
    limit = marker.args[0] if marker else FEW_WAITS
    assert pretend.waits.total() <= limit * max(1, len(passes)), f"in {len(passes)} passes: {pretend.waits}"


def _uncounted(method):
    @functools.wraps(method)
    def wrapped(*arguments):
        with pretend.uncounted():
            return method(*arguments)

    return wrapped
