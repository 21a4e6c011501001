"""When a call is better left as written, because the host and not the device would set its pace.

These rules are for plain eager calls on a GPU; a compiler or a tracer never meets them.
"""

from typing import Any

import torch
from torch import Tensor, nn

from .._core.compat import is_autocast_on, is_plain_eager, stored
from .enable import OVERRIDES

# From about this many elements, a pass that fusing saves the device outlasts the time that it adds on the host.
FEWEST_ELEMENTS = 1 << 22

_MOST_COORDINATES = 8
_MOST_NODES = 16  # of the graph between them and the first layer: enough to scale, join and encode them
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def _is_eager_on_gpu(x: Any) -> bool:
    return is_plain_eager(x) and type(x) is Tensor and x.is_cuda and not x.is_nested


def favours_as_written(x: Tensor, layer: nn.Module, activation: Any = None) -> bool:
    """Whether the call is small and needs autograd or autocast, which cost more in Python than in PyTorch's layers."""
    is_cast = is_autocast_on()
    is_recorded = torch.is_grad_enabled() and (
        x.requires_grad or getattr(stored(layer, "weight"), "requires_grad", False)
    )
    if not (is_cast or is_recorded) or not _is_eager_on_gpu(x):
        return False
    if isinstance(layer, nn.Linear):
        products = x.numel() * layer.out_features
        outputs = products / (layer.in_features or 1)
        if isinstance(activation, nn.PReLU):  # which takes PyTorch several kernels
            return False
        if is_cast or x.dtype is not torch.float32:
            return outputs < 8 * FEWEST_ELEMENTS and products < 8192 * FEWEST_ELEMENTS
        if activation is None and OVERRIDES.requests:  # PyTorch's layer is on the same kernels
            return True
        return outputs < 4 * FEWEST_ELEMENTS and products < 512 * FEWEST_ELEMENTS
    if isinstance(layer, _CONVOLUTIONS):
        outputs = x.numel() * layer.out_channels / (layer.in_channels or 1)
        if layer.kernel_size[0] == 1:  # as a product it needs views, which cost more again
            return outputs < 4 * FEWEST_ELEMENTS
        return is_recorded and outputs < 2 * FEWEST_ELEMENTS
    return False


def favours_prelu_as_written(x: Any) -> bool:
    """PyTorch's lone PReLU is one quick call."""
    return _is_eager_on_gpu(x) and x.numel() < FEWEST_ELEMENTS * (2 if x.requires_grad else 1)


def expects_second_derivatives(x: Any) -> bool:
    """Whether x comes, with no parameter on the way, from a few coordinates that want their gradient, as in a PINN.

    The loss then holds a derivative of the layers, and differentiating that again takes ours far more host time.
    """
    if not (type(x) is Tensor and x.requires_grad and torch.is_grad_enabled() and _is_eager_on_gpu(x)):
        return False
    nodes: list[Any] = [torch.autograd.graph.get_gradient_edge(x).node]
    has_coordinates = False
    for node in nodes:  # the list grows as the walk goes
        leaf = getattr(node, "variable", None)
        if isinstance(leaf, nn.Parameter) or len(nodes) > _MOST_NODES:
            return False
        has_coordinates |= leaf is not None and (leaf.dim() < 2 or leaf.shape[-1] <= _MOST_COORDINATES)
        nodes += [following for following, _ in node.next_functions if following is not None]
    return has_coordinates
