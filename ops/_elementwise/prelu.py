"""Bias and PReLU along any axis, in one pass over memory forwards and one backwards."""

from typing import Any

import torch
from torch import Tensor

from .._core.checks import FLOAT_DTYPES, TENSOR_TYPES, as_number, check_operand, check_tensor
from .._core.compat import is_transformed
from .._core.registration import define, needs_autograd
from .._core.tensors import widen
from .._matmul.accuracy import assert_within
from .._matmul.reference import through_activation, through_slopes
from .._native.backends import SERVING, Kernel

Gradients = tuple[Any, Any, Any]  # of x, alpha and bias: each a tensor, or None if it was not wanted


def prelu(x: Tensor, alpha: Tensor | float, bias: Tensor | None = None, *, axis: int = -1) -> Tensor:
    """z = x + bias, then z where z > 0 and alpha * z elsewhere, in the memory format of x.

    bias is None or has one value for each index of `axis`. alpha is a number, or a tensor of 1 or as many slopes.
    """
    check_tensor("prelu", "x", x)
    check_tensor("prelu", "bias", bias, optional=True)
    if type(axis) is not int:
        raise TypeError(f"prelu: axis must be an int, got {type(axis).__name__}")
    if isinstance(alpha, TENSOR_TYPES):
        return operator(x, alpha, bias, axis, 0.0)
    return operator(x, None, bias, axis, as_number("prelu", "alpha", alpha, "a number or a tensor"))


def _check(x: Tensor, alpha: Tensor | None, bias: Tensor | None, axis: int) -> None:
    check_operand("prelu", "x", x, FLOAT_DTYPES, x.device)
    if not -x.dim() <= axis < x.dim():
        raise ValueError(f"prelu: axis must be an axis of x, whose shape is {list(x.shape)}, got {axis}")
    for name, vector in (("alpha", alpha), ("bias", bias)):
        if vector is None:
            continue
        check_operand("prelu", name, vector, (x.dtype, torch.float32), x.device)
        is_one_slope = name == "alpha" and vector.dim() <= 1 and vector.numel() == 1
        if not is_one_slope and vector.shape != (x.shape[axis],):
            expected = f"[{x.shape[axis]}]" + (" or [1]" if name == "alpha" else "")
            raise ValueError(f"prelu: {name} must have shape {expected} for axis {axis}, got {list(vector.shape)}")


def _along(vector: Tensor, x: Tensor, axis: int) -> Tensor:
    """The vector, shaped to broadcast along that axis of x."""
    return vector.reshape(vector.numel(), *[1] * (x.dim() - 1 - axis % x.dim()))


def _preactivation_and_slopes(x: Tensor, alpha: Any, bias: Any, axis: int, slope: float) -> tuple[Tensor, Any]:
    z = widen(x) if bias is None else widen(x) + _along(bias, x, axis)
    return z, slope if alpha is None else _along(alpha, x, axis)


def definition(x: Tensor, alpha: Tensor | None, bias: Tensor | None, axis: int, slope: float) -> Tensor:
    z, slopes = _preactivation_and_slopes(x, alpha, bias, axis, slope)
    return torch.where(z > 0, z, z * slopes).to(x.dtype)


def _gradients_by_definition(
    grad: Tensor, x: Tensor, alpha: Any, bias: Any, axis: int, slope: float, *wanted: bool
) -> Gradients:
    def summed(terms: Tensor, vector: Tensor) -> Tensor:
        total = terms.sum_to_size(_along(vector, x, axis).shape)
        return total.reshape(vector.shape).to(vector.dtype, copy=True)  # a sum over nothing is a view

    z, slopes = _preactivation_and_slopes(x, alpha, bias, axis, slope)
    dz = through_activation(grad, z, "prelu", slopes)
    return (
        dz.to(x.dtype) if wanted[0] else None,
        summed(through_slopes(grad, z), alpha) if wanted[1] else None,
        summed(dz, bias) if wanted[2] else None,
    )


def _trial(device: torch.device) -> None:
    """Both passes, with the channels on the dense axis and off it."""
    values = torch.linspace(-6, 6, 5 * 24 * 24, device="cpu").sin().view(5, 24, 24).bfloat16()
    tensors = (values.flip(0), values, values[0, 0], values[0, 1])
    for axis in (1, 2):
        ours, exact = [each.to(device) for each in tensors], [each.double() for each in tensors]
        found = (_compute(*ours[1:], axis, 0.0), *_compute_gradients(*ours, axis, 0.0, True, True, True))
        expected = (definition(*exact[1:], axis, 0.0), *_gradients_by_definition(*exact, axis, 0.0, True, True, True))
        for result, value in zip(found, expected, strict=True):
            assert_within(result, value, 1e-4)


_FORWARD = Kernel("prelu", backends=("cuda", "rocm"), trial=_trial)
_BACKWARD = Kernel("prelu_backward", backends=("cuda", "rocm"))


def has_kernel(x: Tensor) -> bool:
    """On Ascend, the definition is the ordinary route."""
    return x.is_cuda or ("cpu" in SERVING and x.is_cpu)


def _laid_out_as(x: Tensor, values: Tensor) -> Tensor:
    out = torch.empty_like(x)
    return values if values.stride() == out.stride() else out.copy_(values)


def _compute(x: Tensor, alpha: Tensor | None, bias: Tensor | None, axis: int, slope: float) -> Tensor:
    out = _FORWARD.run("prelu", x, x, alpha, bias, axis, slope) if has_kernel(x) else None
    if out is None:  # the binding refuses what is wrong, and leaves the message to us
        _check(x, alpha, bias, axis)
        out = _laid_out_as(x, definition(x, alpha, bias, axis, slope))
    return out


def _fake(x: Tensor, alpha: Tensor | None, bias: Tensor | None, axis: int, _: float) -> Tensor:
    _check(x, alpha, bias, axis)
    return torch.empty_like(x)


def _compute_gradients(grad: Tensor, x: Tensor, *others: Any) -> Gradients:
    if has_kernel(x) and (found := _BACKWARD.run("prelu", x, grad, x, *others)) is not None:
        return found
    dx, dalpha, dbias = _gradients_by_definition(grad, x, *others)
    return None if dx is None else _laid_out_as(x, dx), dalpha, dbias


def _fake_gradients(_: Tensor, x: Tensor, alpha: Any, bias: Any, axis: int, slope: float, *wanted: bool) -> Gradients:
    return (
        torch.empty_like(x) if wanted[0] else None,
        alpha.new_empty(alpha.shape) if wanted[1] else None,
        bias.new_empty(bias.shape) if wanted[2] else None,
    )


def _setup_context(ctx: Any, arguments: tuple[Any, ...], _: Tensor) -> None:
    ctx.save_for_backward(*arguments[:3])
    ctx.save_for_forward(*arguments[:3])
    ctx.options = arguments[3:]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    is_differentiated = needs_autograd(grad, *saved) or is_transformed()
    run = _gradients_by_definition if is_differentiated else _gradients
    return *run(grad, *saved, *ctx.options, *ctx.needs_input_grad[:3]), None, None


def _jvp(ctx: Any, dx: Tensor, dalpha: Tensor | None, dbias: Tensor | None, *_: None) -> Tensor:
    x, alpha, bias = ctx.saved_tensors
    axis, slope = ctx.options
    z, slopes = _preactivation_and_slopes(x, alpha, bias, axis, slope)
    dz, dslopes = _preactivation_and_slopes(dx, dalpha, dbias, axis, 0.0)
    change = through_activation(dz, z, "prelu", slopes)
    return (change if dalpha is None else change + through_slopes(dslopes, z)).to(x.dtype)


def _vmap(info: Any, axes: tuple[Any, ...], *arguments: Any) -> tuple[Tensor, int]:
    def batch_first(tensor: Any, at: int | None) -> Any:
        return tensor.expand(info.batch_size, *tensor.shape) if at is None else tensor.movedim(at, 0)

    x, alpha, bias = (
        each if each is None else batch_first(each, at) for each, at in zip(arguments[:3], axes, strict=False)
    )
    axis, slope = arguments[3:]
    _check(*(each if each is None else each.new_empty(each.shape[1:]) for each in (x, alpha, bias)), axis)
    axis += axis >= 0
    if axes[1] is None and axes[2] is None:
        return operator(x, *arguments[1:3], axis, slope), 0
    # Each sample has its own terms, so its channels count as further channels.
    x = x.movedim(axis, 1)
    terms = [each if each is None else each.view(len(x), -1).expand(x.shape[:2]).flatten() for each in (alpha, bias)]
    return operator(x.flatten(0, 1), *terms, 0, slope).unflatten(0, x.shape[:2]).movedim(1, axis), 0


operator = define(
    "prelu(Tensor x, Tensor? alpha, Tensor? bias, int axis, float slope) -> Tensor",
    _compute,
    _fake,
    setup_context=_setup_context,
    backward=_backward,
    jvp=_jvp,
    vmap=_vmap,
    standard=definition,
)
_gradients = define(
    "prelu_backward(Tensor grad, Tensor x, Tensor? alpha, Tensor? bias, int axis, float slope, bool wants_x, "
    "bool wants_alpha, bool wants_bias) -> (Tensor?, Tensor?, Tensor?)",
    _compute_gradients,
    _fake_gradients,
)
