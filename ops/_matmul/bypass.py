"""The usual layer in plain eager code, from the public function straight to the binding.

Each line here, and each argument that the binding is given, is timed in nanoseconds.
"""

from typing import Any

import torch
from torch import Tensor

from .._core import compat
from .._core.activations import ACTIVATIONS
from .._core.autocast import cast_operand, cast_term
from .._core.checks import FLOAT_DTYPES
from .._core.compat import allows_tf32, needs_no_dispatch
from .._core.registration import define_composite, needs_autograd
from .._native import versioned
from .._native.backends import explained
from .autograd import NO_GRADIENTS, WHOLE_PASS, Forward
from .native import DENSE, GATED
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
    if not (needs_autograd(b, a, bias, alpha) and (record := versioned.record()) and WHOLE_PASS.find(op, a.device)):
        return None
    activation, out_dtype, slope, form = options
    epilogue = (ACTIVATIONS[activation], slope, out_dtype is _FLOAT32)
    return record(a, b.t() if form == "linear" else b, bias, alpha, *epilogue, op, WHOLE_PASS.namespace)


def _layer_backward(grad: Any, grad_z: Any, a: Any, b: Any, alpha: Any, saved: Any, *description: Any) -> Any:
    """For the passes that a recorded call's node does not do itself. An operand is given for the other's gradient."""
    activation, slope, caller, dtype, bias_dtype, wants_alpha, *layouts = description
    problem = Problem(a, b, None, alpha, None, list(ACTIVATIONS)[activation], slope, caller=caller)
    wanted = NO_GRADIENTS._replace(a=b is not None, b=a is not None, bias=bias_dtype >= 0, alpha=wants_alpha)
    kept = [] if saved is None else [saved]
    forward = Forward(problem, kept, FLOAT_DTYPES[dtype], *layouts, FLOAT_DTYPES[bias_dtype], None)  # type: ignore[call-arg]
    return derivatives.gradients(forward, wanted, grad, grad_z)[:4]


define_composite(
    "layer_backward(Tensor? grad, Tensor? grad_z, Tensor? a, Tensor? b, Tensor? alpha, Tensor? saved, int activation, "
    "float slope, str caller, int dtype, int bias_dtype, bool wants_alpha, int[] a_shape, bool a_is_transposed, "
    "int[] b_shape, bool b_is_transposed) -> (Tensor?, Tensor?, Tensor?, Tensor?)",
    _layer_backward,
)
