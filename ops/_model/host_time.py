"""When a call is better left as written, because the host and not the device would set its pace.

These rules are for plain eager calls on a GPU; a compiler or a tracer never meets them.
"""

from typing import Any

import torch
from torch import Tensor

from .._core.compat import is_autocast_on, is_plain_eager
from .activations import Epilogue

# From about this many elements, the passes that fusing saves the device outlast the time that it adds on the host.
FEWEST_ELEMENTS = 1 << 22

_MOST_COORDINATES = 8
_MOST_NODES = 16  # of the graph between them and the first layer: enough to scale, join and encode them


def favours_prelu_as_written(x: Any) -> bool:
    """PyTorch's lone PReLU is one quick call."""
    return is_plain_eager(x) and type(x) is Tensor and x.is_cuda and not x.is_nested and x.numel() < FEWEST_ELEMENTS


def records_gradient(x: Tensor, weight: Tensor) -> bool:
    """Whether autograd would record an eager call on a GPU, which costs more in Python than in PyTorch's layers."""
    return torch.is_grad_enabled() and (weight.requires_grad or x.requires_grad) and is_plain_eager(x) and x.is_cuda


def _is_cast(x: Tensor) -> bool:
    """The same for autocast's casts."""
    return is_autocast_on() and is_plain_eager(x) and x.is_cuda


def is_small_product(x: Tensor, width: int) -> bool:
    """Whether a linear layer's kernels, forwards and backwards, take the device less time than their launch takes."""
    is_float32 = x.dtype is torch.float32 and not is_autocast_on()
    few_products = x.numel() * width < FEWEST_ELEMENTS * (512 if is_float32 else 4096)
    return few_products and x.dim() > 0 and x.numel() * width < 4 * FEWEST_ELEMENTS * x.shape[-1]


def favours_linear_as_written(x: Tensor, weight: Tensor, width: int, epilogue: Epilogue) -> bool:
    if epilogue[1] is not None or epilogue[0] == "gelu_tanh":
        return False  # PyTorch takes several kernels for these
    return (_is_cast(x) or records_gradient(x, weight)) and is_small_product(x, width)


def favours_convolution_as_written(x: Tensor, layer: Any, weight: Tensor, as_product: bool) -> bool:
    """As a product it needs views, which cost more again."""
    if not (records_gradient(x, weight) or (as_product and _is_cast(x))):
        return False
    return x.numel() * layer.out_channels < (4 if as_product else 1) * FEWEST_ELEMENTS * layer.in_channels


def expects_second_derivatives(x: Any) -> bool:
    """Whether x comes, with no parameter on the way, from a few coordinates that want their gradient, as in a PINN.

    The loss then holds a derivative of the layers, and differentiating that again takes ours far more host time.
    """
    if not (torch.is_grad_enabled() and is_plain_eager(x) and type(x) is Tensor and x.requires_grad and x.is_cuda):
        return False
    nodes: list[Any] = [torch.autograd.graph.get_gradient_edge(x).node]
    has_coordinates = False
    for node in nodes:  # the list grows as the walk goes
        leaf = getattr(node, "variable", None)
        if isinstance(leaf, torch.nn.Parameter) or len(nodes) > _MOST_NODES:
            return False
        has_coordinates |= leaf is not None and (leaf.dim() < 2 or leaf.shape[-1] <= _MOST_COORDINATES)
        nodes += [following for following, _ in node.next_functions if following is not None]
    return has_coordinates
