"""Plans and launches tanh, sigmoid and add."""

from functools import lru_cache

import torch
from torch import Tensor

from ..._core.activations import ACTIVATIONS
from ...tiling.problem import ceil_div
from . import binding
from .arguments import ElementwiseArguments, dtype_code, on_host
from .layouts import Form, form_of

CHUNK = 4096  # elements that a core takes at a time
_ACTIVATION_OF = ("tanh", "sigmoid", "none")  # by ElementwiseOp in backends/common/elementwise_abi.h; add has none


def elementwise(x: Tensor, code: int, y: Tensor | None, number: float) -> Tensor:
    x, y = binding.plain(x), y if y is None else binding.plain(y)
    shape, strides, dtype, _ = _result_form(form_of(x), form_of(x if y is None else y))
    out = x.new_empty_strided(shape, strides, dtype=dtype)
    if out.numel():
        cores = min(ceil_div(out.numel(), CHUNK), binding.chip_of(x.device).vector_cores)
        activation = ACTIVATIONS[_ACTIVATION_OF[code]]
        arguments = ElementwiseArguments(out.numel(), cores, activation, *map(dtype_code, (x, y, out)), number)
        x, y = _laid_out_like(out, x), y if y is None else _laid_out_like(out, y)
        binding.kernels.elementwise(x, y, out, cores, on_host(arguments))
    return out


@lru_cache(maxsize=4096)
def _result_form(x: Form, y: Form) -> Form:
    """The shape, strides and dtype that PyTorch's own op would choose. Those are always dense."""
    models = (torch.empty_strided(shape, strides, dtype=dtype, device="meta") for shape, strides, dtype, _ in (x, y))
    return form_of(torch.add(*models))


def _laid_out_like(out: Tensor, x: Tensor) -> Tensor:
    """The kernel walks memory in order, so an operand with gaps, repeats or another order of axes is copied."""
    x = x if x.shape == out.shape else x.expand(out.shape)
    if all(size == 1 or ours == theirs for size, ours, theirs in zip(x.shape, x.stride(), out.stride(), strict=True)):
        return x
    return x.new_empty_strided(out.shape, out.stride()).copy_(x)
