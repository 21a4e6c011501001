"""The forward methods of a Linear layer and of a PReLU that have nothing to be fused with."""

from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F  # noqa: F401 (TorchScript reads the originals' source among these names)
from torch import Tensor

from .._core.compat import is_autocast_on
from .._elementwise import prelu
from . import host_time
from .layers import NO_ACTIVATION, as_written, is_plain, kernel_weight, linear, prelu_pass_wins, suits_kernels


def linear_alone(self: Any, input: Tensor) -> Tensor:
    """Half-precision products are left to PyTorch: with no activation to fuse, ours are no faster."""
    out = None
    if isinstance(input, Tensor) and input.dtype is torch.float32 and not is_autocast_on():
        try:
            if prelu.has_kernel(input) and not host_time.favours_as_written(input, self):
                out = linear(input, self, NO_ACTIVATION, "Linear", suits_kernels)
        except (TypeError, ValueError):  # the operands do not fit
            pass
    return as_written(self, input) if out is None else out


def conv1d_alone(self: Any, x: Tensor) -> Tensor:
    return linear_alone(self, x)


def prelu_alone(self: Any, input: Tensor) -> Tensor:
    if host_time.favours_prelu_as_written(input) or not (is_plain(input) and prelu_pass_wins(input)):
        return as_written(self, input)
    weight = kernel_weight(self)
    # Autocast would convert the input, which is then PyTorch's to do.
    if weight is not None and input.dtype is (torch.get_autocast_dtype("cuda") if is_autocast_on() else weight.dtype):
        with suppress(TypeError, ValueError):  # the operands do not fit, or x has no axis 1
            return prelu.operator(input, weight, None, 1, 0.0)
    return as_written(self, input)
