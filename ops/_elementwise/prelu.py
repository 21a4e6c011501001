"""Bias and PReLU along any axis, in one pass over memory forwards and one backwards."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.activations import through_activation, through_slopes
from .._core.checks import FLOAT_DTYPES, TENSOR_TYPES, as_number, check_operand, check_tensor
from .._core.compat import is_transformed
from .._core.registration import define, needs_autograd
from .._core.sharding import Rule
from .._core.tensors import widen
from .._matmul.accuracy import assert_within
from .._native.backends import SERVING, Kernel

Gradients = tuple[Any, Any, Any]  # of x, alpha and bias: each a tensor, or None if it was not wanted


class Operands(NamedTuple):
    x: Any
    alpha: Any  # None where `slope` holds for all
    bias: Any
    axis: int
    slope: float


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


def _check(operands: Operands) -> None:
    x, alpha, bias, axis, _ = operands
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


def _along_axis(vector: Tensor, operands: Operands) -> Tensor:
    """The vector, shaped to broadcast along the axis."""
    rank = operands.x.dim()
    return vector.reshape(vector.numel(), *[1] * (rank - 1 - operands.axis % rank))


def _preactivation_and_slopes(operands: Operands) -> tuple[Tensor, Any]:
    x, alpha, bias, _, slope = operands
    z = widen(x) if bias is None else widen(x) + _along_axis(bias, operands)
    return z, slope if alpha is None else _along_axis(alpha, operands)


def _definition(operands: Operands) -> Tensor:
    z, slopes = _preactivation_and_slopes(operands)
    return torch.where(z > 0, z, z * slopes).to(operands.x.dtype)


def _gradients_by_definition(grad: Tensor, *arguments: Any) -> Gradients:
    """The arguments are the operands, then whether each of the three gradients is wanted."""
    operands, wanted = Operands(*arguments[:-3]), arguments[-3:]

    def summed(terms: Tensor, vector: Tensor) -> Tensor:
        total = terms.sum_to_size(_along_axis(vector, operands).shape)
        return total.reshape(vector.shape).to(vector.dtype, copy=True)  # a sum over nothing is a view

    z, slopes = _preactivation_and_slopes(operands)
    dz = through_activation(grad, z, "prelu", slopes)
    return (
        dz.to(operands.x.dtype) if wanted[0] else None,
        summed(through_slopes(grad, z), operands.alpha) if wanted[1] else None,
        summed(dz, operands.bias) if wanted[2] else None,
    )


def _trial(device: torch.device) -> None:
    """Both passes, with the channels on the dense axis and off it."""
    x = torch.linspace(-60, 60, 5 * 24 * 24, device="cpu").sin().view(5, 24, 24).bfloat16()
    grad, tensors, wanted = x.flip(0), (x, x[0, 0], x[0, 1]), (True, True, True)
    for axis in (1, 2):
        ours = Operands._make([*(each.to(device) for each in tensors), axis, 0.0])
        exact = Operands._make([*(each.double() for each in tensors), axis, 0.0])
        found = (_compute(ours), *_compute_gradients(grad.to(device), *ours, *wanted))
        expected = (_definition(exact), *_gradients_by_definition(grad.double(), *exact, *wanted))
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


def _compute(operands: Operands) -> Tensor:
    x = operands.x
    out = _FORWARD.run("prelu", x, *operands) if has_kernel(x) else None
    if out is None:  # the binding refuses what is wrong, and leaves the message to us
        _check(operands)
        out = _laid_out_as(x, _definition(operands))
    return out


def _fake(operands: Operands) -> Tensor:
    _check(operands)
    return torch.empty_like(operands.x)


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
    is_differentiated = is_transformed() or needs_autograd(grad, *saved)
    run = _gradients_by_definition if is_differentiated else _gradients
    return *run(grad, *saved, *ctx.options, *ctx.needs_input_grad[:3]), None, None


def _jvp(ctx: Any, *tangents: Any) -> Tensor:
    operands = Operands(*ctx.saved_tensors, *ctx.options)
    z, slopes = _preactivation_and_slopes(operands)
    dz, dslopes = _preactivation_and_slopes(Operands(*tangents)._replace(axis=operands.axis))
    change = through_activation(dz, z, "prelu", slopes)
    return (change if dslopes is None else change + through_slopes(dslopes, z)).to(operands.x.dtype)


def _vmap(info: Any, axes: tuple[Any, ...], *arguments: Any) -> tuple[Tensor, int]:
    def batch_first(tensor: Any, at: int | None) -> Any:
        if tensor is None:
            return None
        return tensor.expand(info.batch_size, *tensor.shape) if at is None else tensor.movedim(at, 0)

    operands = Operands(*arguments)
    x, *terms = map(batch_first, arguments[:3], axes)
    sample = [each if each is None else each.new_empty(each.shape[1:]) for each in (x, *terms)]
    _check(Operands._make([*sample, *arguments[3:]]))
    axis = operands.axis + (operands.axis >= 0)
    if axes[1] is None and axes[2] is None:
        return operator(*operands._replace(x=x, axis=axis)), 0
    # Each sample has its own terms, so its channels count as further channels.
    x = x.movedim(axis, 1)
    terms = [each if each is None else each.view(len(x), -1).expand(x.shape[:2]).flatten() for each in terms]
    return operator(x.flatten(0, 1), *terms, 0, operands.slope).unflatten(0, x.shape[:2]).movedim(1, axis), 0


def _sharding_rule(operands: Operands) -> Rule:
    axes, vectors = tuple(range(operands.x.dim())), {1: operands.alpha, 2: operands.bias}
    along = {i: (axes[operands.axis],) * vector.dim() for i, vector in vectors.items() if vector is not None}
    return Rule({0: axes, **along}, axes)


operator = define(
    "prelu(Tensor x, Tensor? alpha, Tensor? bias, int axis, float slope) -> Tensor",
    _compute,
    _fake,
    spec=Operands,
    setup_context=_setup_context,
    backward=_backward,
    jvp=_jvp,
    vmap=_vmap,
    sharding=_sharding_rule,
    standard=_definition,
)
_gradients = define(
    "prelu_backward(Tensor grad, Tensor x, Tensor? alpha, Tensor? bias, int axis, float slope, bool wants_x, "
    "bool wants_alpha, bool wants_bias) -> (Tensor?, Tensor?, Tensor?)",
    _compute_gradients,
    _fake_gradients,
)
