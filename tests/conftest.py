"""One suite, run on each device. A test that takes `device` runs on the CPU and on every kind of accelerator."""

from functools import cache

import pytest
import torch
from hypothesis import HealthCheck, settings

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


@pytest.fixture(params=["cpu", *(pytest.param(name, marks=getattr(pytest.mark, name)) for name in ACCELERATORS)])
def device(request):
    return torch.device({"cpu": "cpu", "ascend": "npu:0"}.get(request.param, "cuda:0"))
