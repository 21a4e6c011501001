"""When a call is better left as written, because the host and not the device would set its pace.

Recording a gradient and casting for autocast cost more in Python than in PyTorch's own layers: about a tenth more for a
layer, and twice as much for a 1x1 convolution. A compiler or a tracer never sees these rules.
"""

from itertools import islice
from typing import Any

import torch
from torch import Tensor

from .._core.compat import is_autocast_on, is_plain_eager, parameter
from .activations import Epilogue
from .enable import OVERRIDES
from .layers import is_pointwise, rank_of, widths

# The time of PyTorch's forward pass on the device, from which it hides the host's work.
SHORTEST_MICROSECONDS = 80.0

# What PyTorch's kernels do in a microsecond on a large card.
_FLOAT32_FLOP, _TENSOR_CORE_FLOP, _BYTES = 50e6, 600e6, 2.5e6

_MOST_COORDINATES = 8
_MOST_NODES = 16  # of the graph between them and the first layer: enough to scale, join and encode them


def _records_gradient(x: Tensor, layer: Any) -> bool:
    return torch.is_grad_enabled() and (x.requires_grad or parameter(layer, "weight").requires_grad)


def _microseconds(x: Tensor, layer: Any) -> float:
    """Roughly: the product, then one write and one further pass over its result."""
    inputs, outputs = widths(layer)
    rows, element_bytes = x.numel() / (inputs or 1), 2 if is_autocast_on() else x.element_size()
    rate = _FLOAT32_FLOP if element_bytes == 4 and rank_of(layer) <= 2 else _TENSOR_CORE_FLOP
    return rows * (2 * parameter(layer, "weight").numel() / rate + 3 * outputs * element_bytes / _BYTES)


def favours_pair_as_written(x: Tensor, layer: Any, epilogue: Epilogue) -> bool:
    is_cast, rank = is_autocast_on(), rank_of(layer)
    if not (is_cast or _records_gradient(x, layer)) or not is_plain_eager(x) or not x.is_cuda:
        return False
    if rank == 2 and epilogue[1] is not None and not is_cast:
        return False  # PyTorch's backward pass through a PReLU is as slow on the host
    return _microseconds(x, layer) < SHORTEST_MICROSECONDS * (2 if rank > 2 and is_pointwise(layer) else 1)


def favours_linear_as_written(x: Tensor, layer: Any) -> bool:
    if not _records_gradient(x, layer) or not is_plain_eager(x) or not x.is_cuda:
        return False
    # Under ops.enable(), PyTorch's layer reaches the same kernels.
    return bool(OVERRIDES.requests) or _microseconds(x, layer) < SHORTEST_MICROSECONDS


def favours_prelu_as_written(x: Tensor) -> bool:
    """PyTorch's kernels, forwards and backwards, take about as long as a copy of 32 bytes for each element."""
    return is_plain_eager(x) and x.is_cuda and 32 * x.numel() / _BYTES < SHORTEST_MICROSECONDS


def favours_chain_as_written(x: Tensor) -> bool:
    """Whether x comes from a few coordinates that want their gradient, as in a PINN.

    The loss then holds a derivative of the chain. Differentiating that again takes ours far more host time.
    """
    if not (is_plain_eager(x) and x.requires_grad and torch.is_grad_enabled() and x.is_cuda):
        return False
    nodes, leaves = [x.grad_fn], [x] if x.is_leaf else []
    for node in islice(filter(None, nodes), _MOST_NODES):  # the list grows as the walk goes
        nodes += [following for following, _ in node.next_functions]
        leaves += [node.variable] if hasattr(node, "variable") else []
    return any(type(leaf) is Tensor and (leaf.dim() < 2 or leaf.shape[-1] <= _MOST_COORDINATES) for leaf in leaves)
