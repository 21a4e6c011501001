"""Small questions about tensors, and ways to view and make them."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .compat import is_plain_eager


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """What sums of this dtype are kept in."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def widen(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.float()


def stacked_rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def is_transposed(tensor: Tensor) -> bool:
    strides = tensor.stride()
    return len(strides) > 1 and strides[-1] != 1 and strides[-2] == 1


def with_rank(tensor: Tensor, rank: int) -> Tensor:
    """Inserts axes of one element after the first, which vmap maps."""
    return tensor[(slice(None), *[None] * (rank - tensor.dim()))]


def rounded_product(x: Tensor, y: Tensor, dtype: torch.dtype) -> Tensor:
    """(x * y).to(dtype), in one pass where `out=` is allowed."""
    if x.requires_grad or not is_plain_eager(x, y):
        return (x * y).to(dtype)
    return torch.mul(x, y, out=torch.empty_like(x, dtype=dtype))


def empty_result(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None, transposed: bool) -> Tensor:
    """An uninitialised tensor with the strides that every backend gives a result."""
    order = list(range(len(shape)))
    if transposed:
        order[-2:] = order[:-3:-1]
    return torch.empty_permuted(shape, order, dtype=dtype or like.dtype, device=like.device)
