import pytest
from ascend_emulation import EmulatedBackend, Emulator
from host_backend import serving_cpu

from ops._native.ascend import binding, product
from ops._native.backends import SERVING


@pytest.fixture
def emulator(monkeypatch, tmp_path):
    """Serves CPU tensors with the Ascend backend: its own Python, tilings and kernels, over the emulation."""
    emulator = Emulator(tmp_path)
    monkeypatch.setattr(binding, "kernels", emulator)
    monkeypatch.setattr(product, "_launches", {})
    monkeypatch.setattr(binding, "chip_of", lambda device: emulator.chip)
    monkeypatch.setenv("FUSEDOPS_REQUIRE_NATIVE", "1")
    with serving_cpu(EmulatedBackend()):
        yield emulator


@pytest.fixture
def checking_itself(emulator):
    """Turns on the first-use check, which the other tests would pay for again and again."""
    SERVING["cpu"].checks_itself = True


@pytest.fixture(params=["emulated", pytest.param("hardware", marks=pytest.mark.ascend)])
def npu(request):
    """The device of a test that runs in emulation here, and on a real NPU under `pytest -m ascend`."""
    if request.param == "hardware":
        return "npu:0"
    request.getfixturevalue("emulator")
    return "cpu"
