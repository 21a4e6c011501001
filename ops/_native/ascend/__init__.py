"""The Ascend backend. Its binding only launches, so the planning that the GPUs do in C++ is in this package."""

import ctypes
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from ..library import Backend, Unavailable
from . import binding
from .product import gated_matmul, matmul
from .vector import elementwise

# Each has the signature of the GPUs' private op of its name. It takes checked arguments, and raises Unavailable for a
# call that it cannot serve.
_FUNCTIONS: dict[str, Callable[..., Any]] = {"matmul": matmul, "gated_matmul": gated_matmul, "elementwise": elementwise}


class AscendBackend(Backend):
    def open(self, path: Path) -> ctypes.CDLL:
        import_module("torch_npu")  # brings in libtorch_npu.so and CANN's libraries
        if self.build_record.get("torch", torch.__version__).split(".")[:2] != torch.__version__.split(".")[:2]:
            raise ImportError("torch-npu's C++ interface changes with each release of torch")
        if _visible_devices() == 0:  # CANN's code in the library asks for the chip's name as it loads, and would crash
            raise Unavailable("torch-npu sees no NPU")
        return super().open(path)

    def device_count(self) -> int:
        return _visible_devices() if self.library else 0

    def require(self, device: torch.device) -> None:
        super().require(device)
        binding.chip_of(device)

    def function(self, name: str) -> Callable[..., Any]:
        if name not in _FUNCTIONS:
            raise Unavailable("the ascend backend has no kernel for it")
        return _FUNCTIONS[name]

    def serves_every_device(self) -> bool:
        return False  # Python plans each call


def _visible_devices() -> int:
    return torch.get_device_module("npu").device_count()
