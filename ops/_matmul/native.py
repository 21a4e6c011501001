"""The one way from a product into the binding, and on to the PyTorch definition where no kernel serves it."""

from typing import Any

import torch
from torch import Tensor

from .._core.activations import ACTIVATIONS
from .._core.compat import allows_tf32
from .._core.tensors import rounded_product
from .._native.backends import Kernel
from . import groups, reference
from .accuracy import assert_accurate, assert_within
from .cases import Case
from .spec import Problem, check

_FLOAT32 = torch.float32


def compute(problem: Problem, keep: bool = False) -> tuple[Any, ...]:
    """The result; then, if they are to be kept for the backward pass, z and a gated product's a @ b_up."""
    kernel = GROUPED if problem.offsets is not None else DENSE if problem.b_up is None else GATED
    is_checked = not _is_left_to_binding(problem, kernel)
    if is_checked:
        check(problem)
    try:
        results = _launch(kernel, problem, keep)
    except RuntimeError:
        check(problem)  # a bad argument has the same message on every backend
        raise
    if results is not None and results[0] is not None:
        return results
    if not is_checked:
        check(problem)
    if kernel is GATED:
        return _from_dense_products(problem, keep)
    if results is not None:
        raise ValueError(f"{problem.caller}: every operand must have its storage and fewer than 64 axes")
    return reference.evaluate(problem, keep)


def _from_dense_products(problem: Problem, keep: bool) -> tuple[Tensor, ...]:
    up = compute(problem.up_part())[0]
    if keep:
        return reference.from_products(problem, [compute(problem.linear_part())[0], up], keep)
    gate = compute(problem.linear_part()._replace(activation=problem.activation))[0]
    return (rounded_product(gate, up, problem.out_dtype or problem.a.dtype),)


def _is_left_to_binding(problem: Problem, kernel: Kernel) -> bool:
    """Whether the binding's own cheap checks cover the problem. What it then refuses is checked in Python."""
    a = problem.a
    if not (isinstance(a, Tensor) and isinstance(problem.b, Tensor) and a.is_cuda is kernel.shortcut_is_cuda):
        return False
    if problem.out_dtype is not None or problem.activation not in ACTIVATIONS:
        return False
    if kernel is DENSE:
        return problem.beta != 0 and problem.row_index is None
    if problem.c is not None or problem.scale != 1 or problem.transposed_out or problem.activation == "prelu":
        return False
    if kernel is GATED:
        return problem.bias is None and problem.activation == "silu" and problem.row_index is None
    return problem.row_index is None or getattr(problem.row_index, "dtype", None) is torch.int64


def _launch(kernel: Kernel, problem: Problem, keep: bool) -> Any:
    op, a, b, activation = problem.caller, problem.a, problem.b, ACTIVATIONS[problem.activation]
    float32_out, tf32 = problem.out_dtype is _FLOAT32, a.dtype is _FLOAT32 and allows_tf32(problem.tf32_switch)
    if kernel is DENSE:
        terms = (problem.bias, problem.alpha, problem.c if problem.beta else None)
        epilogue = (activation, problem.slope, problem.scale, problem.beta, float32_out, problem.transposed_out)
        return kernel.run(op, a, a, b, *terms, *epilogue, tf32, keep)
    if problem.offsets is None:
        return kernel.run(op, a, a, b, problem.b_up, float32_out, tf32, keep)
    offsets, rows = index_tensors(problem)
    return kernel.run(op, a, a, b, offsets, problem.bias, problem.b_up, rows, activation, float32_out, tf32, keep)


def index_tensors(problem: Any) -> tuple[Tensor | None, Tensor | None]:
    """Its offsets and row_index, as the binding takes them."""
    offsets, rows = problem.offsets, problem.row_index
    return None if offsets is None else offsets.contiguous(), None if rows is None else rows.long().contiguous()


def compute_outer(left: Tensor, right: Tensor, offsets: Tensor, out_dtype: torch.dtype | None) -> Tensor:
    """left.t() @ right over each group's rows."""
    options = (out_dtype is _FLOAT32, left.dtype is _FLOAT32 and allows_tf32("matmul"))
    out = OUTER.run("grouped_matmul", left, left, right, offsets.contiguous(), *options)
    return groups.outer(reference.product, left, right, offsets).to(out_dtype or left.dtype) if out is None else out


def _try(problem: Problem) -> None:
    assert_accurate(compute(problem)[0], problem.map(Tensor.cpu))


def _dense_trial(device: torch.device) -> None:
    for dtype in (torch.float16, torch.bfloat16, torch.float32):
        _try(Case(70, 72, 136, dtype).build(device))
        _try(Case(33, 19, 45, dtype, b_layout="row", activation="sigmoid").build(device))


def _gated_trial(device: torch.device) -> None:
    problem = Case(70, 144, 136, torch.bfloat16, activation="silu", bias=False).build(device)
    b_gate, b_up = problem.b.chunk(2, 1)
    _try(problem._replace(b=b_gate, b_up=b_up))


def _grouped_trial(device: torch.device) -> None:
    problem = Case(70, 72, 136, torch.bfloat16, activation="gelu", b_batch=(3,)).build(device)
    offsets = torch.tensor([9, 9, 66], dtype=torch.int32, device=device)
    _try(problem._replace(offsets=offsets))
    exact = problem.a.cpu().double()
    expected = groups.outer(torch.matmul, exact, exact, offsets.cpu())
    assert_within(compute_outer(problem.a, problem.a, offsets, None), expected, 0.01)


DENSE = Kernel("matmul", trial=_dense_trial, shortcuts=["matmul", "linear"])
# Without it, a gated product is two dense ones and a pass over their results.
GATED = Kernel("gated_matmul", trial=_gated_trial, shortcuts=["gated"], optional=True)
GROUPED = Kernel("grouped_matmul", backends=("cuda",), trial=_grouped_trial)
OUTER = Kernel("grouped_outer", backends=("cuda",))
