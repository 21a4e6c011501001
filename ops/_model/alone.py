"""The forward methods of a Linear layer and of a PReLU that have nothing to be fused with."""

from typing import Any

import torch
import torch.nn.functional as F  # noqa: F401 (TorchScript reads the originals' source among these names)
from torch import Tensor

from .._core.compat import is_autocast_on, parameter
from .._elementwise import prelu
from . import host_time
from .layers import NO_ACTIVATION, as_written, has_kernel_weight, is_plain, linear, prelu_pass_wins


def linear_alone(self: Any, input: Tensor) -> Tensor:
    """Half-precision products are left to PyTorch: with no activation to fuse, ours are no faster."""
    is_float32 = not is_autocast_on() and is_plain(input) and input.dtype is torch.float32
    if is_float32 and prelu.has_kernel(input) and has_kernel_weight(self):
        try:
            if not host_time.favours_linear_as_written(input, self):
                return linear(input, self, NO_ACTIVATION, "Linear")
        except (TypeError, ValueError):  # the operands do not fit
            pass
    return as_written(self, input)


def conv1d_alone(self: Any, x: Tensor) -> Tensor:
    return linear_alone(self, x)


def prelu_alone(self: Any, input: Tensor) -> Tensor:
    if is_plain(input) and prelu_pass_wins(input) and input.dim() > 1 and has_kernel_weight(self):
        weight = parameter(self, "weight")
        dtype = torch.get_autocast_dtype("cuda") if is_autocast_on() else weight.dtype  # of PyTorch's result
        if input.dtype is dtype and not host_time.favours_prelu_as_written(input):
            try:
                return prelu.operator(input, weight, None, 1, 0.0)
            except (TypeError, ValueError):
                pass
    return as_written(self, input)
