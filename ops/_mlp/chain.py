"""Which layers go to the kernel together, and the rest one by one."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .._core import compat
from .._matmul.bypass import bypass
from .._matmul.operator import product
from .operator import chain_product
from .spec import MAX_DEPTH, MAX_INPUTS, MAX_WIDTH, Layer

_KERNEL_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_KERNEL_TYPES = frozenset([Tensor, nn.Parameter, type(None), *compat.TRACING_TENSORS])
# Shared memory for a layer's weights and 128 rows of its input. Past this, an H100 has no room for the next layer's.
_MAX_LAYER_BYTES = 144 * 1024


def has_kernel(x: Tensor) -> bool:
    return x.is_cuda and not torch.version.hip


def run_length(x: Tensor, layers: Sequence[Layer]) -> int:
    """How many of the leading layers are worth one call: 2 to MAX_DEPTH, or 0. The number of rows plays no part."""
    if type(x) not in _KERNEL_TYPES or not has_kernel(x) or x.dtype not in _KERNEL_DTYPES or x.dim() == 0:
        return 0
    if compat.is_transformed() or compat.is_forward_ad_on():
        return 0
    length = 0
    while length < len(layers) and _fits(layers[length], MAX_WIDTH if length else MAX_INPUTS):
        length += 1
    if length == MAX_DEPTH + 1:
        return length // 2  # rather than leave one layer alone
    return 0 if length < 2 else min(length, MAX_DEPTH)


def _fits(layer: Layer, most_inputs: int) -> bool:
    weight, types = layer.weight, _KERNEL_TYPES
    if not (type(weight) in types and type(layer.bias) in types and type(layer.alpha) in types) or weight.dim() != 2:
        return False
    n, k = weight.shape
    padded_bytes = ((n + 31) // 32 * 32 + 128) * ((k * weight.element_size() + 127) // 128 * 128)
    return 0 < n <= MAX_WIDTH and 0 < k <= most_inputs and padded_bytes <= _MAX_LAYER_BYTES


def run_fused(x: Tensor, layers: Sequence[Layer], caller: str) -> Tensor:
    """The result of layers that `run_length` has accepted."""
    if x.dim() == 2:
        return chain_product(x, layers, caller)
    out = chain_product(x.flatten(0, -2) if x.dim() > 2 else x.unsqueeze(0), layers, caller)
    return out.view(*x.shape[:-1], out.shape[1])


def run(x: Tensor, layers: Sequence[Layer], caller: str) -> Tensor:
    while layers:
        if length := run_length(x, layers):
            x, layers = run_fused(x, layers[:length], caller), layers[length:]
            continue
        problem, layers = layers[0].problem(x, caller), layers[1:]
        out = bypass(caller, x, problem.b, problem.bias, problem.alpha, problem.activation, None, problem.slope)
        x = product(problem) if out is None else out
    return x
