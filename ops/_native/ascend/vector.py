"""Plans and launches tanh, sigmoid and add."""

import torch
from torch import Tensor

from ..._matmul.spec import ACTIVATIONS
from ...tiling.problem import ceil_div
from . import binding
from .arguments import ElementwiseArguments, dtype_code, on_host

CHUNK = 4096  # elements that a core takes at a time
_ACTIVATION_OF = ("tanh", "sigmoid", "none")  # by the codes of ops/_elementwise.py; add has none


def elementwise(x: Tensor, code: int, y: Tensor | None, number: float) -> Tensor:
    activation = _ACTIVATION_OF[code]
    x, y = binding.plain(x), y if y is None else binding.plain(y)
    out = _empty_result(x, y)
    if out.numel():
        cores = min(ceil_div(out.numel(), CHUNK), binding.chip_of(x.device).vector_cores)
        addend = number if activation == "none" else -0.0
        arguments = ElementwiseArguments(
            out.numel(), cores, ACTIVATIONS[activation], *map(dtype_code, (x, y, out)), addend
        )
        x, y = _laid_out_like(out, x), y if y is None else _laid_out_like(out, y)
        binding.kernels.elementwise(x, y, out, cores, on_host(arguments))
    return out


def _empty_result(x: Tensor, y: Tensor | None) -> Tensor:
    """With the shape, dtype and strides that PyTorch's own op would choose. Those are always dense."""
    y = x if y is None else y
    if x.is_contiguous() and (x.shape, x.stride(), x.dtype) == (y.shape, y.stride(), y.dtype):
        return x.new_empty(x.shape)
    model = torch.add(*(torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta") for t in (x, y)))
    return x.new_empty_strided(model.shape, model.stride(), dtype=model.dtype)


def _laid_out_like(out: Tensor, x: Tensor) -> Tensor:
    """The kernel walks memory in order, so an operand with gaps, repeats or another order of axes is copied."""
    x = x.expand(out.shape)
    if all(size == 1 or ours == theirs for size, ours, theirs in zip(x.shape, x.stride(), out.stride(), strict=True)):
        return x
    return x.new_empty_strided(out.shape, out.stride()).copy_(x)
