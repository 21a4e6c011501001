"""The public dense products. Each is a named op that calls fusedops::fused_matmul."""

from numbers import Real
from typing import Any

import torch
from torch import Tensor

from .._core.registration import define_composite, is_plain_eager
from .._quantized.product import product as quantized_product
from .._quantized.weight import QuantizedWeight
from .operator import fused_matmul
from .shortcut import shortcut
from .spec import TENSOR_TYPES, check_tensor

_NAMED_ACTIVATIONS = ("relu", "gelu", "silu", "tanh", "sigmoid")


def matmul_prelu(
    a: Tensor,
    b: Tensor | QuantizedWeight,
    bias: Tensor | None,
    alpha: Tensor | float,
    *,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """z = a @ b + bias, then z where z > 0 and alpha * z elsewhere.

    a is [..., K]; b is [K, N], or batched as in torch.matmul; bias is None or [N]. alpha is a number, or a tensor of
    1 or N slopes along the last axis. Half inputs may ask for out_dtype=torch.float32.
    """
    if type(alpha) is float:
        out = shortcut("matmul_prelu", a, b, bias, None, "prelu", out_dtype, alpha)
    else:
        out = None if alpha is None else shortcut("matmul_prelu", a, b, bias, alpha, "prelu", out_dtype)
    if out is not None:
        return out
    _check_types("matmul_prelu", a, b, bias, out_dtype)
    if not isinstance(alpha, TENSOR_TYPES):
        alpha = _number("matmul_prelu", "alpha", alpha, "a number or a tensor")
    if isinstance(b, QuantizedWeight):
        slopes, slope = (None, alpha) if isinstance(alpha, float) else (alpha, 0.0)
        return quantized_product("matmul_prelu", a, b, (bias, slopes, None), "prelu", slope, 1.0, 1.0, out_dtype)
    run = _matmul_prelu if is_plain_eager(a, b, bias, alpha) else torch.ops.fusedops.matmul_prelu
    return run(a, b, bias, alpha, out_dtype=out_dtype)


def matmul_sigmoid(
    a: Tensor, b: Tensor | QuantizedWeight, bias: Tensor | None = None, *, out_dtype: torch.dtype | None = None
) -> Tensor:
    """sigmoid(a @ b + bias), with the operands of `matmul_prelu`."""
    if (out := shortcut("matmul_sigmoid", a, b, bias, None, "sigmoid", out_dtype)) is not None:
        return out
    _check_types("matmul_sigmoid", a, b, bias, out_dtype)
    if isinstance(b, QuantizedWeight):
        return quantized_product("matmul_sigmoid", a, b, (bias, None, None), "sigmoid", 0.0, 1.0, 1.0, out_dtype)
    run = _matmul_sigmoid if is_plain_eager(a, b, bias) else torch.ops.fusedops.matmul_sigmoid
    return run(a, b, bias, out_dtype=out_dtype)


def matmul(
    a: Tensor,
    b: Tensor | QuantizedWeight,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    scale: float = 1.0,
    c: Tensor | None = None,
    beta: float = 1.0,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """activation(scale * (a @ b) + bias + beta * c), with the operands of `matmul_prelu`.

    activation is "relu", "gelu", "silu", "tanh", "sigmoid" or None. c broadcasts to the result's shape.
    """
    _check_activation(activation)
    is_usual = c is None and type(scale) is type(beta) is float and scale == 1.0
    if is_usual and (out := shortcut("matmul", a, b, bias, None, activation or "none", out_dtype)) is not None:
        return out
    _check_types("matmul", a, b, bias, out_dtype)
    check_tensor("matmul", "c", c, optional=True)
    scale, beta = _number("matmul", "scale", scale), _number("matmul", "beta", beta)
    if isinstance(b, QuantizedWeight):
        return quantized_product("matmul", a, b, (bias, None, c), activation or "none", 0.0, scale, beta, out_dtype)
    run = _matmul if is_plain_eager(a, b, bias, c) else torch.ops.fusedops.matmul
    return run(a, b, bias, c, activation=activation, scale=scale, beta=beta, out_dtype=out_dtype)


def _check_types(op: str, a: object, b: object, bias: object, out_dtype: object) -> None:
    check_tensor(op, "a", a)
    if not isinstance(b, QuantizedWeight):
        check_tensor(op, "b", b)
    check_tensor(op, "bias", bias, optional=True)
    if out_dtype is not None and not isinstance(out_dtype, torch.dtype):
        raise TypeError(f"{op}: out_dtype must be a torch.dtype or None, got {out_dtype!r}")


def _check_activation(activation: object) -> None:
    if activation is not None and activation not in _NAMED_ACTIVATIONS:
        raise ValueError(f"matmul: activation must be None or one of {_NAMED_ACTIVATIONS}, got {activation!r}")


def _number(op: str, name: str, value: Any, expected: str = "a number") -> float:
    if not isinstance(value, (float, int, torch.SymFloat, torch.SymInt, Real)):
        raise TypeError(f"{op}: {name} must be {expected}, got {type(value).__name__}")
    return float(value)


def _matmul_prelu(a: Tensor, b: Tensor, bias: Any, alpha: Any, *, out_dtype: Any = None) -> Tensor:
    alpha, slope = (alpha, 0.0) if isinstance(alpha, Tensor) else (None, alpha)
    return fused_matmul(a, b, bias, alpha, None, "prelu", slope, 1.0, 1.0, out_dtype, False, "matmul", "matmul_prelu")


def _matmul_sigmoid(a: Tensor, b: Tensor, bias: Any = None, *, out_dtype: Any = None) -> Tensor:
    return fused_matmul(a, b, bias, None, None, "sigmoid", 0.0, 1.0, 1.0, out_dtype, False, "matmul", "matmul_sigmoid")


def _matmul(
    a: Tensor,
    b: Tensor,
    bias: Any = None,
    c: Any = None,
    *,
    activation: Any = None,
    scale: float = 1.0,
    beta: float = 1.0,
    out_dtype: Any = None,
) -> Tensor:
    _check_activation(activation)
    return fused_matmul(
        a, b, bias, None, c, activation or "none", 0.0, scale, beta, out_dtype, False, "matmul", "matmul"
    )


_OUT = "ScalarType? out_dtype=None) -> Tensor"
define_composite(f"matmul_prelu(Tensor a, Tensor b, Tensor? bias, Tensor alpha, *, {_OUT}", _matmul_prelu)
define_composite(f"matmul_prelu.number(Tensor a, Tensor b, Tensor? bias, float alpha, *, {_OUT}", _matmul_prelu)
define_composite(f"matmul_sigmoid(Tensor a, Tensor b, Tensor? bias=None, *, {_OUT}", _matmul_sigmoid)
define_composite(
    "matmul(Tensor a, Tensor b, Tensor? bias=None, Tensor? c=None, *, str? activation=None, float scale=1.0, "
    f"float beta=1.0, {_OUT}",
    _matmul,
)
