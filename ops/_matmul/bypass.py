"""The usual layer in plain eager code, from the public function straight to the binding.

Each line here, and each argument that the binding is given, is timed in nanoseconds.
"""

from typing import Any

import torch
from torch import Tensor

from .._core import compat
from .._core.activations import ACTIVATIONS, NEEDS_PREACTIVATION
from .._core.autocast import cast_operand, cast_term
from .._core.compat import allows_tf32, needs_no_dispatch
from .._core.registration import needs_autograd
from .._native.backends import explained
from .autograd import save_call
from .native import DENSE, GATED, refusal
from .operator import derivatives
from .spec import PackedWeight, Problem

_FLOAT32 = torch.float32


def bypass(
    op: str,
    a: Any,
    b: Any,
    bias: Any,
    alpha: Any,
    activation: str,
    out_dtype: Any = None,
    slope: float = 0.0,
    form: str = "matmul",
) -> Tensor | None:
    """activation(a @ b + bias), or None for a call that is unusual or wrong: the registered op is then to serve it.

    In the form "linear", b is an nn.Linear's weight, and stands for its transpose.
    """
    if b is None or not (out_dtype is None or out_dtype is _FLOAT32):
        return None
    if not needs_no_dispatch(DENSE.shortcut_is_cuda, a, b, bias, alpha):
        if isinstance(b, PackedWeight):
            return b.bypass(op, a, bias, alpha, activation, out_dtype, slope)
        return _with_autocast_or_autograd(op, a, b, bias, alpha, activation, out_dtype, slope, form)
    shortcut, allow_tf32 = DENSE.shortcuts[form], a.dtype is _FLOAT32 and allows_tf32("matmul")
    try:
        if allow_tf32 or out_dtype or (alpha is None and activation == "prelu"):
            return shortcut(a, b, bias, alpha, ACTIVATIONS[activation], allow_tf32, slope, out_dtype is _FLOAT32)
        if alpha is None:
            return shortcut(a, b, bias, None, ACTIVATIONS[activation])
        return shortcut(a, b, bias, alpha)
    except RuntimeError as error:
        raise explained(error, op, a.device) from None


def bypass_gated(a: Any, b_gate: Any, b_up: Any) -> Tensor | None:
    """The same for silu(a @ b_gate) * (a @ b_up)."""
    if b_gate is None or not needs_no_dispatch(GATED.shortcut_is_cuda, a, b_gate, b_up):
        return None
    try:
        return GATED.shortcuts["gated"](a, b_gate, b_up, a.dtype is _FLOAT32 and allows_tf32("matmul"))
    except RuntimeError as error:
        raise explained(error, "matmul_gated_silu", a.device) from None


def _with_autocast_or_autograd(op: str, a: Any, b: Any, bias: Any, alpha: Any, *options: Any) -> Tensor | None:
    if not compat.are_plain_operands(a, b, bias, alpha) or a.is_cuda is not DENSE.shortcut_is_cuda:
        return None
    if compat.is_autocast_on():
        cast = cast_operand(a), cast_operand(b), cast_term(bias), cast_term(alpha)
        with compat.autocast_off():
            return None if compat.is_autocast_on() else bypass(op, *cast, *options)
    if a.dtype is torch.float64 or not needs_autograd(b, a, bias, alpha):
        return None
    activation, out_dtype, slope, form = options
    b = b.t() if form == "linear" else b
    results = _record(a, b, bias, alpha, (activation, slope, 1.0, 1.0, out_dtype, False, "matmul", op))
    return results[0] if activation in NEEDS_PREACTIVATION else results


def _forward(ctx: Any, a: Tensor, b: Tensor, bias: Any, alpha: Any, options: tuple[Any, ...]) -> Any:
    """`options` are a Problem's, from `activation` to `caller`."""
    activation, slope, _, _, out_dtype, _, _, op = options
    keep, allow_tf32 = activation in NEEDS_PREACTIVATION, a.dtype is _FLOAT32 and allows_tf32("matmul")
    flags = (out_dtype is _FLOAT32, False, allow_tf32, keep)
    try:
        out, z = DENSE.run(op, a, a, b, bias, alpha, None, ACTIVATIONS[activation], slope, 1.0, 1.0, *flags)
    except NotImplementedError:  # the dispatcher's word for a sparse or nested tensor
        out = z = None
    if out is None:
        raise refusal(Problem(a, b, bias, alpha, None, *options))
    save_call(ctx, a, b, bias, alpha, None, options, z if keep else None if activation == "none" else out)
    return (out, z) if keep else out


_record = compat.autograd_apply("FusedMatmul", forward=_forward, backward=derivatives.backward)
