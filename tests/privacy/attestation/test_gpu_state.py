"""NVIDIA's own bindings, over a stand-in for its driver's library."""

import sys

import pytest

from splitfl.core.errors import InputError
from splitfl.privacy.attestation import gpu_state, guest

CONFIDENTIAL = {"environment": 2, "ccFeature": 1, "devToolsMode": 0, "multiGpuMode": 0, "ready": 1, "status": 0}


class Driver:
    def __init__(self, state):
        self.state = state

    def succeed(self, *_):
        return 0

    nvmlInitWithFlags = nvmlShutdown = nvmlDeviceGetHandleByIndex_v2 = succeed

    def nvmlDeviceGetCount_v2(self, count):
        count._obj.value = 2
        return 0

    def nvmlDeviceGetName(self, _, name, __):
        name.value = b"NVIDIA H100 PCIe"
        return 0

    def nvmlSystemGetConfComputeSettings(self, settings):
        for field in ("environment", "ccFeature", "devToolsMode", "multiGpuMode"):
            setattr(settings._obj, field, self.state[field])
        return self.state["status"]

    def nvmlSystemGetConfComputeGpusReadyState(self, ready):
        ready._obj.value = self.state["ready"]
        return 0


@pytest.fixture(autouse=True)
def devices(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_state, "DEVICES", tmp_path)
    return tmp_path


@pytest.fixture
def driver(devices, monkeypatch):
    pynvml = pytest.importorskip("pynvml", reason="nvidia-ml-py comes with the attestation extra")
    (devices / "nvidiactl").touch()
    driver = Driver(dict(CONFIDENTIAL))
    monkeypatch.setattr(pynvml, "nvmlLib", driver)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    return driver


def test_a_machine_without_a_gpu_passes():
    guest.require_confidential_gpus()
    assert guest.gpus() == ()


@pytest.mark.parametrize(
    ("state", "mode"),
    [
        ({}, "confidential"),
        ({"multiGpuMode": 2}, "confidential"),
        ({"ccFeature": 0}, "off"),
        ({"status": 3}, "off"),
        ({"devToolsMode": 1}, "devtools"),
        ({"environment": 1}, "simulation"),
        ({"ccFeature": 0, "multiGpuMode": 1}, "unprotected links"),
        ({"ready": 0}, "not ready"),
    ],
)
def test_the_mode_is_read_from_the_driver(driver, state, mode):
    driver.state |= state
    assert [(gpu.name, gpu.mode) for gpu in guest.gpus()] == [("NVIDIA H100 PCIe", mode)] * 2


def test_a_driver_that_fails_is_not_taken_for_no_gpu(driver):
    driver.state["status"] = 15
    with pytest.raises(InputError, match="cannot read its GPUs' mode"):
        guest.require_confidential_gpus()


def test_a_gpu_without_the_bindings_names_the_extra(devices, monkeypatch):
    (devices / "nvidiactl").touch()
    monkeypatch.setitem(sys.modules, "pynvml", None)
    with pytest.raises(InputError, match=r"pip install 'splitfl\[attestation\]'"):
        guest.require_confidential_gpus()


def test_amds_gpus_have_no_confidential_mode(devices):
    (devices / "kfd").touch()
    with pytest.raises(InputError, match="AMD GPU is not in its confidential mode"):
        guest.require_confidential_gpus()
