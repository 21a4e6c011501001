"""The products in PyTorch's own ops: float32 or better, rounded once."""

import math
from functools import partial, reduce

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
    # A running sum may lose 2^-24 of the mass at each addition, and BLAS keeps one for hundreds of terms or for all.
    chain = 32 if a.dtype == torch.float32 else 512
    needs_chains = a.is_cpu and a.dtype != torch.float64 and a.shape[-1] > 1.5 * chain
    a, b = widen(a), widen(b)
    if needs_chains:
        is_thin = min(a.shape[-2], b.shape[-1]) < 16  # BLAS then adds each term straight to the result
        z = (_chains_at_once if is_thin and a.shape[:-2] == b.shape[:-2] else _chains_in_turn)(a, b, chain)
        return z if bias is None else z.add_(bias)
    if bias is not None and a.dim() == b.dim() == 2:
        return torch.addmm(bias.to(a.dtype), a, b)
    return a @ b if bias is None else a @ b + bias


def _chains_at_once(a: Tensor, b: Tensor, chain: int) -> Tensor:
    """One batched product, whose parts torch.sum adds as a tree."""
    if a.shape[-2] > b.shape[-1]:  # several times quicker with the thin operand on the left
        return _chains_at_once(b.mT, a.mT, chain).mT.contiguous()
    whole = a.shape[-1] // chain * chain
    a_chains, b_chains = a[..., :whole].unflatten(-1, (-1, chain)), b[..., :whole, :].unflatten(-2, (-1, chain))
    z = (a_chains.transpose(-2, -3) @ b_chains).sum(-3)
    return z if whole == a.shape[-1] else z.add_(a[..., whole:] @ b[..., whole:, :])


def _chains_in_turn(a: Tensor, b: Tensor, chain: int) -> Tensor:
    """Sums of 16 chains each, then the sum of those."""
    # Unlike matmul, einsum does not copy an operand along the batch axes that it lacks.
    multiply = torch.mm if a.dim() == b.dim() == 2 else partial(torch.einsum, "...mk,...kn->...mn")

    def span(a: Tensor, b: Tensor) -> Tensor:
        first, *others = zip(a.split(chain, -1), b.split(chain, -2), strict=True)
        z = multiply(*first)
        for left, right in others:
            z = z.addmm_(left, right) if z.dim() == 2 else z.add_(multiply(left, right))
        return z

    return reduce(Tensor.add_, map(span, a.split(16 * chain, -1), b.split(16 * chain, -2)))
