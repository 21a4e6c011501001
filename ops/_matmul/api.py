"""The public products. Each has a named op, which states its arguments as a Problem for fusedops::fused_matmul."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._core.activations import ACTIVATIONS
from .._core.checks import TENSOR_TYPES, as_number, check_tensor
from .._core.compat import is_plain_eager
from .._core.registration import define_composite
from .bypass import bypass, bypass_gated
from .operator import fused_matmul, product
from .spec import PackedWeight, Problem, check_types

Weight = Tensor | PackedWeight

_NAMED_ACTIVATIONS = tuple(name for name in ACTIVATIONS if name not in ("none", "prelu"))


def matmul_prelu(
    a: Tensor, b: Weight, bias: Tensor | None, alpha: Tensor | float, *, out_dtype: torch.dtype | None = None
) -> Tensor:
    """z = a @ b + bias, then z where z > 0 and alpha * z elsewhere.

    a is [..., K]; b is [K, N], or batched as in torch.matmul; bias is None or [N]. alpha is a number, or a tensor of
    1 or N slopes along the last axis. Half inputs may ask for out_dtype=torch.float32.
    """
    if type(alpha) is not float and isinstance(alpha, TENSOR_TYPES):
        out = bypass("matmul_prelu", a, b, bias, alpha, "prelu", out_dtype)
    else:
        alpha = alpha if type(alpha) is float else as_number("matmul_prelu", "alpha", alpha, "a number or a tensor")
        out = bypass("matmul_prelu", a, b, bias, None, "prelu", out_dtype, alpha)
    return _matmul_prelu(a, b, bias, alpha, out_dtype=out_dtype) if out is None else out


def matmul_sigmoid(a: Tensor, b: Weight, bias: Tensor | None = None, *, out_dtype: torch.dtype | None = None) -> Tensor:
    """sigmoid(a @ b + bias), with the operands of `matmul_prelu`."""
    out = bypass("matmul_sigmoid", a, b, bias, None, "sigmoid", out_dtype)
    return _matmul_sigmoid(a, b, bias, out_dtype=out_dtype) if out is None else out


def matmul(
    a: Tensor,
    b: Weight,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    scale: float = 1.0,
    c: Tensor | None = None,
    beta: float = 1.0,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """activation(scale * (a @ b) + bias + beta * c), with the operands of `matmul_prelu`.

    activation is "relu", "gelu", "gelu_tanh", "silu", "tanh", "sigmoid" or None. c broadcasts to the result's shape;
    beta=0 ignores its values.
    """
    name = "none" if activation is None else _activation("matmul", activation)
    is_usual = c is None and type(scale) is type(beta) is float and scale == 1.0
    if is_usual and (out := bypass("matmul", a, b, bias, None, name, out_dtype)) is not None:
        return out
    scale, beta = as_number("matmul", "scale", scale), as_number("matmul", "beta", beta)
    return _matmul(a, b, bias, c, activation=activation, scale=scale, beta=beta, out_dtype=out_dtype)


def matmul_gated_silu(a: Tensor, b_gate: Weight, b_up: Weight, *, out_dtype: torch.dtype | None = None) -> Tensor:
    """silu(a @ b_gate) * (a @ b_up), with the operands of `matmul_prelu`.

    The weights are read where they lie: two tensors, or two halves of one. Both may be quantised instead.
    """
    if b_up is None:
        check_tensor("matmul_gated_silu", "b_up", b_up)
    out = bypass_gated(a, b_gate, b_up) if out_dtype is None else None
    return _matmul_gated_silu(a, b_gate, b_up, out_dtype) if out is None else out


def grouped_matmul(
    a: Tensor,
    b: Weight,
    offsets: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    b_up: Weight | None = None,
    row_index: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """activation(a[rows] @ b[g] + bias[g]) for each group g, whose rows run from offsets[g - 1] to offsets[g].

    a is [T, K], b is [G, K, N], bias is [N] or [G, N], and offsets is int32 [G] on their device. With b_up, the result
    is multiplied by a[rows] @ b_up[g]. With row_index, a[row_index] takes the place of a.
    """
    if not isinstance(offsets, Tensor):
        check_tensor("grouped_matmul", "offsets", offsets)
    return _grouped_matmul(a, b, offsets, bias, b_up, row_index, _activation("grouped_matmul", activation), out_dtype)


def _activation(op: str, name: Any) -> str:
    if name is not None and name not in _NAMED_ACTIVATIONS:
        raise ValueError(f"{op}: activation must be None or one of {_NAMED_ACTIVATIONS}, got {name!r}")
    return name or "none"


def _named_op(*schemas: str) -> Callable[[Callable[..., Problem]], Callable[..., Tensor]]:
    """Registers the op whose arguments a function states as a Problem. Tracers and compilers record it by its name."""

    def register(state: Callable[..., Problem]) -> Callable[..., Tensor]:
        for schema in schemas:
            named = define_composite(f"{schema} -> Tensor", lambda *args, **options: product(state(*args, **options)))

        def call(*args: Any, **options: Any) -> Tensor:
            problem = state(*args, **options)
            if is_plain_eager(*args):
                return fused_matmul.eager(problem)
            for weight in (problem.b, problem.b_up):
                if isinstance(weight, PackedWeight):
                    return weight.multiply(problem)
            check_types(problem)
            return named(*args, **options)

        return call

    return register


@_named_op(
    "matmul_prelu(Tensor a, Tensor b, Tensor? bias, Tensor alpha, *, ScalarType? out_dtype=None)",
    "matmul_prelu.number(Tensor a, Tensor b, Tensor? bias, float alpha, *, ScalarType? out_dtype=None)",
)
def _matmul_prelu(a: Tensor, b: Tensor, bias: Any, alpha: Any, *, out_dtype: Any = None) -> Problem:
    alpha, slope = (alpha, 0.0) if isinstance(alpha, TENSOR_TYPES) else (None, alpha)
    return Problem(a, b, bias, alpha, activation="prelu", slope=slope, out_dtype=out_dtype, caller="matmul_prelu")


@_named_op("matmul_sigmoid(Tensor a, Tensor b, Tensor? bias=None, *, ScalarType? out_dtype=None)")
def _matmul_sigmoid(a: Tensor, b: Tensor, bias: Any = None, *, out_dtype: Any = None) -> Problem:
    return Problem(a, b, bias, activation="sigmoid", out_dtype=out_dtype, caller="matmul_sigmoid")


@_named_op(
    "matmul(Tensor a, Tensor b, Tensor? bias=None, Tensor? c=None, *, str? activation=None, float scale=1.0, "
    "float beta=1.0, ScalarType? out_dtype=None)"
)
def _matmul(
    a: Tensor, b: Tensor, bias: Any = None, c: Any = None, *, activation: Any = None, **options: Any
) -> Problem:
    return Problem(a, b, bias, c=c, activation=_activation("matmul", activation), **options)


@_named_op("matmul_gated_silu(Tensor a, Tensor b_gate, Tensor b_up, ScalarType? out_dtype)")
def _matmul_gated_silu(a: Tensor, b_gate: Tensor, b_up: Tensor, out_dtype: Any) -> Problem:
    return Problem(a, b_gate, activation="silu", out_dtype=out_dtype, caller="matmul_gated_silu", b_up=b_up)


@_named_op(
    "grouped_matmul(Tensor a, Tensor b, Tensor offsets, Tensor? bias, Tensor? b_up, Tensor? row_index, "
    "str activation, ScalarType? out_dtype)"
)
def _grouped_matmul(
    a: Tensor, b: Tensor, offsets: Tensor, bias: Any, b_up: Any, row_index: Any, activation: str, out_dtype: Any
) -> Problem:
    grouping = {"b_up": b_up, "offsets": offsets, "row_index": row_index}
    return Problem(a, b, bias, activation=activation, out_dtype=out_dtype, caller="grouped_matmul", **grouping)
