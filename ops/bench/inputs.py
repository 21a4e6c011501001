"""Random operands for a case, scaled so that results are of order 1."""

import math

import torch
from torch import Tensor

from .case import Case

QUANTIZATION_GROUP = 128


def first_operand(case: Case, columns: int) -> Tensor:
    """An ``[m, columns]`` matrix, or a batch of them, that lies in memory as ``case.view`` says."""
    batch, rows, dtype = _batch(case, "a"), case.m, case.input_dtype
    if case.view == "transposed":
        return torch.randn(*batch, columns, rows, dtype=dtype).mT
    if case.view == "sliced":
        return torch.randn(*batch, rows, 2 * columns, dtype=dtype)[..., :columns]
    if case.view == "offset":
        return torch.randn(math.prod(batch) * rows * columns + 1, dtype=dtype)[1:].view(*batch, rows, columns)
    return torch.randn(*batch, rows, columns, dtype=dtype)


def weight(case: Case, *leading: int) -> Tensor:
    """A ``[k, n]`` matrix, or a stack of them, stored as ``case.layout`` says."""
    stored = (case.n, case.k) if case.layout == "nk" else (case.k, case.n)
    values = torch.empty(*(leading or _batch(case, "b")), *stored, dtype=case.input_dtype).normal_(std=case.k**-0.5)
    return values.mT if case.layout == "nk" else values


def bias(case: Case) -> Tensor:
    """Empty for a case without one."""
    return torch.randn(case.n if case.bias == "true" else 0, dtype=_vector_dtype(case))


def slopes(case: Case) -> Tensor:
    return torch.empty(case.n, dtype=_vector_dtype(case)).uniform_(-1, 1)


def group_offsets(case: Case) -> Tensor:
    """Where each group's rows end, when they are dealt out evenly or else each picks its group at random."""
    if case.data == "even":
        return (torch.arange(1, case.groups + 1) * case.m // case.groups).int()
    picks = torch.randint(case.groups, (case.m,)).sort().values
    return torch.searchsorted(picks, torch.arange(case.groups), right=True, out_int32=True)


def grid_step(case: Case, bits: int) -> float:
    return 2.0 ** (2 - bits - case.k.bit_length() // 2)


def weight_on_grid(case: Case, bits: int) -> Tensor:
    """A weight that integer quantisation keeps exactly, so that all contenders compute the same product."""
    half_range = 2 ** (bits - 1)
    codes = torch.randint(-half_range, half_range, (case.n, case.k), dtype=torch.int8)
    codes[:, ::QUANTIZATION_GROUP] = -half_range  # every group spans the whole range
    codes[:, 1::QUANTIZATION_GROUP] = half_range - 1
    return codes.to(case.input_dtype).mul_(grid_step(case, bits)).t()


def _batch(case: Case, operand: str) -> tuple[int, ...]:
    return (case.batch,) if case.batch > 1 and case.shared != operand else ()


def _vector_dtype(case: Case) -> torch.dtype:
    return torch.promote_types(case.input_dtype, case.out_dtype)
