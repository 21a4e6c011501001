"""The compiled binding, backends/ascend/binding.cpp, and the chip that it runs on."""

from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...tiling import Chip, TilingError, chip_named
from ..backends import BACKENDS, Unavailable

kernels: Any = torch.ops.fusedops_ascend


def load(path: Path) -> None:
    import_module("torch_npu")  # brings in libtorch_npu.so and CANN's libraries
    built_for = BACKENDS["ascend"].build_record.get("torch", torch.__version__)
    if built_for.split(".")[:2] != torch.__version__.split(".")[:2]:
        raise ImportError("torch-npu's C++ interface changes with each release of torch")
    torch.ops.load_library(str(path))


def device_count() -> int:
    return torch.get_device_module("npu").device_count()


@cache
def chip_of(device: torch.device) -> Chip:
    try:
        return chip_named(torch.get_device_module("npu").get_device_name(device))
    except TilingError as error:
        raise Unavailable(str(error)) from None


def plain(tensor: Tensor) -> Tensor:
    """The tensor, or a copy if it is in one of torch-npu's private formats, where strides do not describe memory."""
    unpacked = kernels.unpacked(tensor)
    return tensor if unpacked is None else unpacked
