"""The matmul tests that every device runs, collected again here to run in emulation."""

import inspect

import pytest
import test_gated
import test_matmul
import test_matmul_values
import torch
from test_gated import make  # noqa: F401

globals().update(
    (name, test)
    for module in (test_matmul, test_matmul_values)
    for name, test in vars(module).items()
    if name.startswith("test_") and {"device", "any_device"} & set(inspect.signature(test).parameters)
)
globals().update(
    (f"{name}_when_gated", test)
    for name, test in vars(test_gated).items()
    if name.startswith("test_") and "make" in inspect.signature(test).parameters and "compile" not in name
)


@pytest.fixture
def device(emulator):
    return torch.device("cpu")


@pytest.fixture
def any_device(device):
    return device
