"""One suite, run on each device. A test that takes `device` runs on the CPU and on every kind of accelerator."""

from functools import cache

import pytest
import torch
from host_backend import host_backend, record, serving_cpu
from hypothesis import HealthCheck, settings

from build_support import MissingToolchain
from ops._model import host_time

pytest.register_assert_rewrite("fused_models")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")

ACCELERATORS = {"cuda": "an NVIDIA GPU", "rocm": "an AMD GPU", "ascend": "an Ascend NPU"}


@cache
def is_present(marker):
    if marker == "ascend":
        return hasattr(torch, "npu") and torch.npu.is_available()
    return torch.cuda.is_available() and bool(torch.version.hip) == (marker == "rocm")


def pytest_collection_modifyitems(items):
    for item in items:
        for marker, hardware in ACCELERATORS.items():
            if item.get_closest_marker(marker) and not is_present(marker):
                item.add_marker(pytest.mark.skip(reason=f"needs {hardware} and a torch built for it"))


@pytest.fixture(autouse=True)
def _common_setup(request, monkeypatch):
    torch.manual_seed(0)
    if any(request.node.get_closest_marker(marker) for marker in ACCELERATORS):
        monkeypatch.setenv("FUSEDOPS_REQUIRE_NATIVE", "1")


@pytest.fixture
def small_calls_fused(monkeypatch):
    """Also keeps PyTorch's convolutions exact, so that ours can be compared with them."""
    monkeypatch.setattr(host_time, "FEWEST_ELEMENTS", 0)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def _on(request):
    if request.param == "host":
        request.getfixturevalue("host")
    return torch.device({"cuda": "cuda:0", "rocm": "cuda:0", "ascend": "npu:0"}.get(request.param, "cpu"))


_ACCELERATOR_PARAMS = [pytest.param(name, marks=getattr(pytest.mark, name)) for name in ACCELERATORS]


@pytest.fixture(params=["cpu", *_ACCELERATOR_PARAMS])
def device(request):
    return _on(request)


@pytest.fixture(params=["host", *_ACCELERATOR_PARAMS])
def native_device(request):
    """Where the dense products go through a binding. "host" is the CPU under the `host` fixture."""
    return _on(request)


@pytest.fixture(params=["cpu", "host", *_ACCELERATOR_PARAMS])
def any_device(request):
    return _on(request)


@pytest.fixture
def host(monkeypatch):
    """Serves the CPU's dense products with the real binding over plain loops; gives the latest product's record."""
    try:
        backend = host_backend()
    except MissingToolchain as missing:
        pytest.skip(str(missing))
    monkeypatch.setenv("FUSEDOPS_REQUIRE_NATIVE", "1")
    with serving_cpu(backend):
        yield record()
