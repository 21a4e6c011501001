"""The compiled binding, backends/ascend/binding.cpp, and the chip that it runs on."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from ...tiling import Chip, TilingError, chip_named
from ..library import Unavailable

kernels: Any = torch.ops.fusedops_ascend


@cache
def chip_of(device: torch.device) -> Chip:
    try:
        chip = chip_named(torch.get_device_module("npu").get_device_name(device))
    except TilingError as error:
        raise Unavailable(str(error)) from None
    if not chip.is_known_to_cann:
        raise Unavailable(f"CANN cannot launch custom kernels on {chip.name}")
    return chip


def plain(tensor: Tensor) -> Tensor:
    """The tensor, or a copy if it is in one of torch-npu's private formats, where strides do not describe memory."""
    unpacked = kernels.unpacked(tensor)
    return tensor if unpacked is None else unpacked
