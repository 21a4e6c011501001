"""Each activation and its derivative in PyTorch's own ops. All that Python knows of one is its row of the table."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .compat import broadcasting_prelu
from .tensors import widen

aten = torch.ops.aten


class Activation(NamedTuple):
    value: Callable[..., Tensor]
    gradient: Callable[..., Tensor]  # from the result's gradient, and z or the result
    needs_preactivation: bool = False  # whether that is z
    is_exact: bool = False  # whether it adds no error of its own


# Unlike F.gelu, these two keep their accuracy in the lower tail and give infinity for infinity.
def _gelu(z: Tensor) -> Tensor:
    return 0.5 * z * torch.erfc(z * -math.sqrt(0.5))


def _gelu_tanh(z: Tensor) -> Tensor:
    return z * torch.sigmoid(math.sqrt(8 / math.pi) * z * (1 + 0.044715 * z * z))


def _silu_gradient(grad: Tensor, z: Tensor) -> Tensor:
    """aten.silu_backward has no derivative."""
    sigmoid = torch.sigmoid(z)
    return grad * sigmoid * (1 + z * (1 - sigmoid))


def _prelu(z: Tensor, slopes: Any) -> Tensor:
    return broadcasting_prelu(z, slopes.to(z.dtype)) if isinstance(slopes, Tensor) else F.leaky_relu(z, slopes)


def _prelu_gradient(grad: Tensor, z: Tensor, slopes: Any) -> Tensor:
    return torch.where(z > 0, grad, grad * slopes)


# In the order of Activation in backends/common/abi.h.
TABLE = {
    "none": Activation(lambda z: z, lambda grad, _: grad, is_exact=True),
    "prelu": Activation(_prelu, _prelu_gradient, needs_preactivation=True, is_exact=True),
    "relu": Activation(torch.relu, partial(aten.threshold_backward, threshold=0), is_exact=True),
    "gelu": Activation(_gelu, aten.gelu_backward, needs_preactivation=True),
    "silu": Activation(F.silu, _silu_gradient, needs_preactivation=True),
    "tanh": Activation(torch.tanh, aten.tanh_backward),
    "sigmoid": Activation(torch.sigmoid, aten.sigmoid_backward),
    "gelu_tanh": Activation(_gelu_tanh, partial(aten.gelu_backward, approximate="tanh"), needs_preactivation=True),
}
ACTIVATIONS = {name: code for code, name in enumerate(TABLE)}
NEEDS_PREACTIVATION = tuple(name for name, activation in TABLE.items() if activation.needs_preactivation)


def activate(z: Tensor, activation: str, alpha: Tensor | None = None, slope: float = 0.0) -> Tensor:
    return _prelu(z, slope if alpha is None else alpha) if activation == "prelu" else TABLE[activation].value(z)


def through_activation(grad: Tensor, saved: Tensor | None, activation: str, slopes: Tensor | float) -> Tensor:
    """grad * activation'(z), differentiably. `saved` is z or the result, by NEEDS_PREACTIVATION."""
    if saved is None:
        return grad
    return TABLE[activation].gradient(widen(grad), widen(saved), *([slopes] if activation == "prelu" else []))


def through_slopes(grad: Tensor, z: Tensor) -> Tensor:
    """grad * d prelu / d alpha, for each element."""
    return torch.where(z > 0, 0, widen(grad) * widen(z))


def through_gate(grad_of_z: Tensor, grad_of_up: Tensor, z: Tensor, up: Tensor, activation: str) -> tuple[Tensor, ...]:
    """Each gradient times the derivative of activation(z) * up by its own variable."""
    gate = activate(widen(z), activation)
    saved = z if activation in NEEDS_PREACTIVATION else gate
    return through_activation(widen(grad_of_z) * up, saved, activation, 0.0), widen(grad_of_up) * gate
