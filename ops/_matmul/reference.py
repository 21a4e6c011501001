"""The products in PyTorch's own ops: float32 or better, rounded once."""

import math

import torch
from torch import Tensor

from .._core import compat
from .._core.activations import activate
from .._core.tensors import empty_result, stacked_rows, widen
from . import groups
from .spec import Problem


def evaluate(problem: Problem, keep: bool = False) -> tuple[Tensor, ...]:
    """The result; then, if they are to be kept for the backward pass, z and a gated product's a @ b_up."""
    parts = [problem] if problem.b_up is None else [problem, problem.up_part()]
    return from_products(problem, [preactivation(part) for part in parts], keep)


def from_products(problem: Problem, products: list[Tensor], keep: bool) -> tuple[Tensor, ...]:
    """The same from z and a @ b_up, before any rounding."""
    z, *up = products
    out = finish(problem, activate(z, problem.activation, problem.alpha, problem.slope), *up)
    if not keep:
        return (_as_result(out, problem),)
    return tuple(_as_result(x, problem) for x in (out.clone() if out is z else out, *products))


def preactivation(problem: Problem) -> Tensor:
    a, b = problem.a, problem.b
    if problem.offsets is not None:
        return add_terms(problem, groups.product(product, groups.gather(a, problem.row_index), b, problem.offsets))
    if problem.transposed_out and a.dim() > 1:
        return add_terms(problem, product(b.mT, a.mT).mT)
    if problem.scale == 1 and problem.c is None:
        return product(a, b, problem.bias)
    return add_terms(problem, product(a, b))


def add_terms(problem: Problem, a_times_b: Tensor) -> Tensor:
    z, bias = a_times_b if problem.scale == 1 else a_times_b * problem.scale, problem.bias
    if bias is not None and problem.offsets is not None:
        bias = groups.gather(bias.expand(problem.b.shape[0], -1), groups.group_of_each_row(problem.offsets, z.shape[0]))
    z = z if bias is None else z + bias
    return z if problem.c is None or problem.beta == 0 else z.add(problem.c, alpha=problem.beta)


def finish(problem: Problem, activated: Tensor, up: Tensor | None = None) -> Tensor:
    out = activated if up is None else activated * up
    if problem.offsets is None:
        return out
    has_group = groups.group_of_each_row(problem.offsets, out.shape[0]) < problem.b.shape[0]
    return torch.where(has_group[:, None], out, 0)


def _as_result(values: Tensor, problem: Problem) -> Tensor:
    """With the dtype and strides that the kernels give."""
    dtype = problem.out_dtype or problem.a.dtype
    is_dense = (values.mT if problem.transposed_out and values.dim() > 1 else values).is_contiguous()
    if values.dtype == dtype and is_dense and compat.view_base(values) is None:
        return values
    return empty_result(values, values.shape, dtype, problem.transposed_out).copy_(values)


def product(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """a @ b + bias, in float32 or better."""
    if b.dim() > 2 and math.prod(b.shape[:-2]) == 1:  # one matrix serves the whole batch
        rank = b.dim() - 1 if a.dim() == 1 else b.dim()
        return product(a[(None,) * (rank - a.dim())], b.reshape(b.shape[-2:]), bias)
    if a.dim() != 2 and b.dim() == 2:
        return compat.unsafe_view(product(stacked_rows(a), b, bias), (*a.shape[:-1], b.shape[-1]))
    if a.dim() == 1:
        return product(a.unsqueeze(0), b, bias).squeeze(-2)
    length = _longest_safe_sum(a, b)
    a, b = widen(a), widen(b)
    if not length and bias is not None and a.dim() == b.dim() == 2:
        return torch.addmm(bias.to(a.dtype), a, b)
    z = _product_in_chunks(a, b, length) if length else a @ b
    return z if bias is None else z + bias


def _longest_safe_sum(a: Tensor, b: Tensor) -> int | None:
    """The length of chunk that K must be cut into, if any.

    On the CPU, BLAS sums K in blocks, which is accurate, except for thin results: those get one running sum, or one
    for each SIMD lane where both operands are dense along K.
    """
    if not a.is_cpu or a.dtype == torch.float64:
        return None
    (m, k), n = a.shape[-2:], b.shape[-1]
    has_lanes = a.stride(-1) == b.stride(-2) == 1 and m * n >= 16
    length = 128 * (4 if has_lanes else 1) * (1 if a.dtype == torch.float32 else 16)
    return length if min(m, n) < 16 and k > 1.5 * length else None


def _product_in_chunks(a: Tensor, b: Tensor, length: int) -> Tensor:
    whole = a.shape[-1] // length * length
    a_chunks, b_chunks = a[..., :whole].unflatten(-1, (-1, length)), b[..., :whole, :].unflatten(-2, (-1, length))
    # Unlike matmul, einsum does not copy an operand along the batch axes that it lacks.
    sums = torch.einsum("...mck,...ckn->...cmn", a_chunks, b_chunks)
    return sums.sum(-3) + a[..., whole:] @ b[..., whole:, :]
