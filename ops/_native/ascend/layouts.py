"""Shows tensors to the kernels as batches of matrices, copying only those whose strides the hardware cannot follow."""

import math
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from ...tiling.chips import TALLEST_COPY
from ...tiling.problem import INT32_MAX

LONGEST_COPY_PITCH = 2**30  # DataCopyPad holds the gap between float32 rows in 32 bits

Form = tuple[torch.Size, tuple[int, ...], torch.dtype, torch.device]  # all that a plan may know of a tensor


class Matrices(NamedTuple):
    """A [batch, rows, columns] tensor whose rows, or columns if transposed, are dense and `pitch` elements apart."""

    tensor: Tensor
    pitch: int
    transposed: bool = False


def form_of(tensor: Tensor) -> Form:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def as_batches(a: Tensor, b: Tensor, shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """The operands as [batch, M, K] and [batch, K, N], for a result of `shape`."""
    k, n = b.shape[-2:]
    if b.dim() == 2 and _rows_are_evenly_spaced(a):
        return a.reshape(1, math.prod(a.shape[:-1]), k), b[None]
    batch_shape, a = (shape[:-1], a[None]) if a.dim() == 1 else (shape[:-2], a)
    m, batch = a.shape[-2], math.prod(batch_shape)
    return a.expand(*batch_shape, m, k).reshape(batch, m, k), b.expand(*batch_shape, k, n).reshape(batch, k, n)


def _rows_are_evenly_spaced(a: Tensor) -> bool:
    axes = [(size, stride) for size, stride in zip(a.shape[:-1], a.stride()[:-1], strict=True) if size > 1]
    return all(outer == size * inner for (_, outer), (size, inner) in pairwise(axes))


def _pitch(tensor: Tensor) -> int | None:
    """Elements from one row to the next, if the rows are dense and do not overlap."""
    _, rows, columns = tensor.shape
    pitch = tensor.stride(1) if rows > 1 else columns
    return pitch if pitch >= columns and (columns == 1 or tensor.stride(2) == 1) else None


def _packed(tensor: Tensor) -> Tensor:
    """A copy with dense matrices. One that the whole batch shares is copied once."""
    distinct = tensor[:1] if tensor.stride(0) == 0 else tensor
    return distinct.clone(memory_format=torch.contiguous_format).expand(tensor.shape)


def for_cube(tensor: Tensor) -> Matrices:
    for transposed, stored in ((False, tensor), (True, tensor.mT)):
        pitch = _pitch(stored)
        if pitch is not None and pitch * (min(stored.shape[1], TALLEST_COPY) - 1) <= INT32_MAX:
            return Matrices(tensor, pitch, transposed)
    _, rows, columns = tensor.shape
    if columns * TALLEST_COPY > INT32_MAX and rows < columns:
        return Matrices(_packed(tensor.mT).mT, rows, True)
    return Matrices(_packed(tensor), columns)


def for_vector_core(tensor: Tensor) -> Matrices:
    pitch = _pitch(tensor)
    if pitch is not None and pitch <= LONGEST_COPY_PITCH:
        return Matrices(tensor, pitch)
    return Matrices(_packed(tensor), tensor.shape[2])
