"""The backward pass as far as z: through an activation with the sums for bias and alpha, or through a gate."""

from typing import Any

import torch
from torch import Tensor

from .._core import compat
from .._core.activations import ACTIVATIONS, through_activation, through_gate, through_slopes
from .._core.checks import DTYPE_CODES
from .._core.registration import define, needs_autograd
from .._core.tensors import empty_result, is_transposed, widen
from .._native.backends import Kernel
from .accuracy import assert_within
from .cases import Case

Gradients = tuple[Any, Any, Any]  # dz, dbias and dalpha: each a tensor, or None if it was not wanted

_KERNEL_TYPES = (Tensor, *compat.TRACING_TENSORS)  # other subclasses know PyTorch's ops better than ours


def _suits_kernel(grad: Any, *saved: Any) -> bool:
    """The kernels of this file have no derivatives of their own."""
    return type(grad) in _KERNEL_TYPES and not compat.is_transformed() and not needs_autograd(grad, *saved)


def epilogue_gradients(
    grad: Any,
    grad_z: Tensor | None,
    saved: Tensor | None,
    alpha: Tensor | None,
    activation: str,
    slope: float,
    transposed: bool,
    dz_dtype: torch.dtype | None,
    bias_dtype: torch.dtype | None,
    wants_alpha: bool,
) -> Gradients:
    """A dtype of None says that the gradient is not wanted. grad_z, and no grad, come only in second derivatives."""
    wants_alpha = wants_alpha and activation == "prelu" and grad is not None
    arguments = (grad, saved, alpha, activation, slope, transposed, dz_dtype, bias_dtype, wants_alpha)
    if grad_z is not None or not _suits_kernel(grad, saved, alpha):
        return _by_definition(*arguments, grad_z)
    if saved is None and dz_dtype in (None, grad.dtype) and (grad.stride(-1) == 1 or is_transposed(grad)):
        dbias = bias_dtype and _operator(grad, None, None, activation, slope, transposed, None, bias_dtype, False)[1]
        return dz_dtype and grad, dbias, None  # with no activation, dz is grad itself
    return _operator(*arguments)


def _by_definition(*arguments: Any) -> Gradients:
    grad, saved, alpha, activation, slope, _, dz_dtype, bias_dtype, wants_alpha, grad_z = arguments
    dz = grad_z
    if grad is not None:
        dz = through_activation(grad, saved, activation, slope if alpha is None else alpha)
        dz = dz if grad_z is None else dz + grad_z
    dbias = bias_dtype and widen(dz).sum_to_size(dz.shape[-1]).to(bias_dtype)
    dalpha = through_slopes(grad, saved).sum_to_size(alpha.shape).to(alpha.dtype) if wants_alpha else None
    return dz_dtype and dz.to(dz_dtype), dbias, dalpha


def _fake(*arguments: Any) -> Gradients:
    grad, _, alpha, _, _, transposed, dz_dtype, bias_dtype, wants_alpha = arguments
    dz = dz_dtype and empty_result(grad, grad.shape, dz_dtype, transposed)
    dbias = bias_dtype and grad.new_empty(grad.shape[-1], dtype=bias_dtype)
    return dz, dbias, alpha.new_empty(alpha.shape) if wants_alpha else None


def _trial(device: torch.device) -> None:
    z, grad = Case(72, 72, 72, torch.bfloat16, b_layout="row").build()[:2]
    alpha = grad[0] * 8
    options = ("prelu", 0.0, False, torch.bfloat16, torch.float32, True)
    found = _compute(grad.to(device), z.to(device), alpha.to(device), *options)
    expected = _by_definition(grad.double(), z.double(), alpha.double(), *options[:3], *[torch.float64] * 2, True, None)
    for result, exact in zip(found, expected, strict=True):
        assert_within(result, exact, 1e-4)


KERNEL = Kernel("epilogue_backward", backends=("cuda", "rocm"), trial=_trial, optional=True)


def _compute(*arguments: Any) -> Gradients:
    grad, saved, alpha, activation, slope, transposed, dz_dtype, bias_dtype, wants_alpha = arguments
    options = (slope, transposed, DTYPE_CODES[dz_dtype], DTYPE_CODES[bias_dtype], wants_alpha)
    if results := KERNEL.run("the backward pass", grad, grad, saved, alpha, ACTIVATIONS[activation], *options):
        return results
    dz, dbias, dalpha = _by_definition(*arguments, None)
    if dz is not None and (dz is grad or transposed or not dz.is_contiguous()):
        dz = empty_result(dz, dz.shape, None, transposed).copy_(dz)
    # A sum over nothing is a view of its input, which an op must not return.
    return dz, None if dbias is None else dbias.clone(), dalpha


_operator = define(
    "epilogue_backward(Tensor grad, Tensor? saved, Tensor? alpha, str activation, float slope, bool transposed, "
    "ScalarType? dz_dtype, ScalarType? bias_dtype, bool wants_alpha) -> (Tensor?, Tensor?, Tensor?)",
    _compute,
    _fake,
)


def gate_gradients(grad: Any, grad_z: Any, grad_up: Any, z: Tensor, up: Tensor, activation: str) -> tuple[Tensor, ...]:
    """dz and dup. grad_z and grad_up, and no grad, come only in second derivatives."""
    if grad_z is None and grad_up is None and _suits_kernel(grad, z, up):
        return _gate_operator(grad, z, up, activation)
    dz, dup = _gate_by_definition(torch.zeros_like(z) if grad is None else grad, z, up, activation)
    return dz if grad_z is None else dz + grad_z, dup if grad_up is None else dup + grad_up


def _gate_by_definition(grad: Tensor, z: Tensor, up: Tensor, activation: str) -> tuple[Tensor, ...]:
    return tuple(x.to(z.dtype).contiguous() for x in through_gate(grad, grad, z, up, activation))


def _gate_trial(device: torch.device) -> None:
    grad, z, up = torch.linspace(-4, 4, 3 * 136).view(136, 3).t().bfloat16()
    found = _compute_gate(grad.to(device), z.to(device), up.to(device), "silu")
    expected = _gate_by_definition(grad.double(), z.double(), up.double(), "silu")
    for result, exact in zip(found, expected, strict=True):
        assert_within(result, exact, 1e-3)


_GATE_KERNEL = Kernel("gate_backward", backends=("cuda",), trial=_gate_trial, optional=True)


def _compute_gate(grad: Tensor, z: Tensor, up: Tensor, activation: str) -> tuple[Tensor, ...]:
    dense = (grad.contiguous(), z.contiguous(), up.contiguous())
    found = _GATE_KERNEL.run("the backward pass", grad, *dense, ACTIVATIONS[activation])
    return found if found and found[0] is not None else _gate_by_definition(*dense, activation)


_gate_operator = define(
    "gate_backward(Tensor grad, Tensor z, Tensor up, str activation) -> (Tensor, Tensor)",
    _compute_gate,
    lambda grad, z, up, activation: (z.new_empty(z.shape), z.new_empty(z.shape)),
)
