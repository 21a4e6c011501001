"""tanh, sigmoid and add."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._core.checks import FLOAT_DTYPES, TENSOR_TYPES, as_number, check_operand, check_tensor
from .._core.compat import elementwise_strides, is_plain_input, needs_no_dispatch
from .._core.registration import define
from .._core.sharding import elementwise_rule
from .._core.tensors import widen, with_rank
from .._matmul.accuracy import assert_within
from .._native.backends import Kernel, explained

_CODES = {"tanh": 0, "sigmoid": 1, "add": 2}  # as in backends/common/elementwise_abi.h


def tanh(x: Tensor) -> Tensor:
    """The hyperbolic tangent of each element, in the memory format of x."""
    try:  # here and below, the bypass is spelt out because a helper's frame would show in a small call's time
        out = _KERNEL.shortcuts["tanh"](x) if is_plain_input(_KERNEL.shortcut_is_cuda, x) else None
    except RuntimeError as error:
        raise explained(error, "tanh", x.device) from None
    return _tanh(check_tensor("tanh", "x", x)) if out is None else out


def sigmoid(x: Tensor) -> Tensor:
    """1 / (1 + exp(-x)) for each element, in the memory format of x."""
    try:
        out = _KERNEL.shortcuts["sigmoid"](x) if is_plain_input(_KERNEL.shortcut_is_cuda, x) else None
    except RuntimeError as error:
        raise explained(error, "sigmoid", x.device) from None
    return _sigmoid(check_tensor("sigmoid", "x", x)) if out is None else out


def add(x: Tensor, y: Tensor | float) -> Tensor:
    """x + y for floating-point tensors, broadcast and promoted as by torch.add. y may be a number."""
    if type(y) is not Tensor and not isinstance(y, TENSOR_TYPES):
        return _add_number(check_tensor("add", "x", x), as_number("add", "y", y, "a tensor or a number"))
    try:
        out = _KERNEL.shortcuts["add"](x, y) if needs_no_dispatch(_KERNEL.shortcut_is_cuda, x, y) else None
    except RuntimeError as error:
        raise explained(error, "add", x.device) from None
    return _add(check_tensor("add", "x", x), y) if out is None else out


def sigmoid_definition(x: Tensor) -> Tensor:
    # torch.sigmoid gives 0 once exp(-x) overflows. Far before that, the result equals exp(x).
    return torch.where(x < -40, x.clamp(max=0).exp(), x.sigmoid())


def add_definition(x: Tensor, y: Tensor | float) -> Tensor:
    if isinstance(y, Tensor) and (x.dim() == 0) == (y.dim() == 0):
        return x + y
    # PyTorch may round a scalar to the other operand's dtype before adding it.
    return (widen(x) + (widen(y) if isinstance(y, Tensor) else y)).to(torch.result_type(x, y))


def _trial(device: torch.device) -> None:
    """Reads a small matrix in each of the ways that the kernels can."""
    for dtype in FLOAT_DTYPES[:3]:
        values = torch.linspace(-6, 6, 40 * 40, device="cpu").view(40, 40).to(dtype)
        for view in (Tensor.detach, lambda x: x[1:, 1:], lambda x: x[::2, ::2]):
            x, exact = view(values.to(device)), view(values).double()
            assert_within(_compute_add(x, x), exact + exact, 0)
            assert_within(_compute_add(x, x.t()), exact + exact.t(), 0)
            for op, expected in (("tanh", exact.tanh()), ("sigmoid", exact.sigmoid())):
                assert_within(_compute_activation(op, x), expected, expected.abs() * 2**-16)


_KERNEL = Kernel("elementwise", trial=_trial, shortcuts=_CODES)


def _run(op: str, x: Tensor, y: Tensor | None = None, number: float = 0.0) -> Tensor | None:
    return _KERNEL.run(op, x, x, _CODES[op], y, number)


def _compute_activation(op: str, x: Tensor) -> Tensor:
    check_operand(op, "x", x, FLOAT_DTYPES, x.device)
    out = _run(op, x)
    return (torch.tanh if op == "tanh" else sigmoid_definition)(x) if out is None else out


def _fake_unary(op: str, x: Tensor, *_: float) -> Tensor:
    check_operand(op, "x", x, FLOAT_DTYPES, x.device)
    return x.neg()


def _is_host_scalar(x: Tensor) -> bool:
    """PyTorch lets such a tensor meet one on any device."""
    return x.dim() == 0 and x.is_cpu


def _check_add(x: Tensor, y: Tensor) -> None:
    check_operand("add", "x", x, FLOAT_DTYPES, x.device)
    check_operand("add", "y", y, FLOAT_DTYPES, y.device if _is_host_scalar(x) or _is_host_scalar(y) else x.device)
    if not all(a == b or a == 1 or b == 1 for a, b in zip(x.shape[::-1], y.shape[::-1], strict=False)):
        raise ValueError(f"add: y must broadcast with x of shape {list(x.shape)}, got {list(y.shape)}")


def _compute_add(x: Tensor, y: Tensor) -> Tensor:
    _check_add(x, y)
    dtype = torch.result_type(x, y)
    if x.device != y.device:
        tensor, scalar = (y, x) if x.is_cpu else (x, y)
        return _compute_add_number(tensor.to(dtype), scalar.item())
    out = None
    if dtype != torch.float64:
        x, y = (each.float() if each.dtype == torch.float64 else each for each in (x, y))  # only one with no axes
        out = _run("add", x, y)
    return add_definition(x, y) if out is None else out


def _compute_add_number(x: Tensor, y: float) -> Tensor:
    check_operand("add", "x", x, FLOAT_DTYPES, x.device)
    out = _run("add", x, number=y)
    return add_definition(x, y) if out is None else out


def _fake_add(x: Tensor, y: Tensor) -> Tensor:
    # A fake x + y would take shortcuts that give some views other strides than the real one has.
    _check_add(x, y)
    shape = torch.broadcast_shapes(x.shape, y.shape)

    def broadcast(each: Tensor) -> Tensor:
        added = len(shape) - each.dim()
        return each.as_strided(shape, (0,) * added + each.expand(shape).stride()[added:])

    strides = elementwise_strides(broadcast(x), broadcast(y))
    return (y if x.is_cpu else x).new_empty_strided(shape, strides, dtype=torch.result_type(x, y))


def _vmap_add(_: Any, in_dims: tuple[int | None, int | None], x: Tensor, y: Tensor) -> tuple[Tensor, int]:
    device = y.device if x.is_cpu else x.device
    x, y = (
        each[None].to(device) if dim is None else each.movedim(dim, 0)
        for each, dim in zip((x, y), in_dims, strict=True)
    )
    # The batch axis hides that a sample has no axes, which matters to promotion.
    dtype = torch.result_type(x, y) if (x.dim() == 1) == (y.dim() == 1) else max(x, y, key=Tensor.dim).dtype
    rank = max(x.dim(), y.dim())
    return _add(with_rank(x, rank), with_rank(y, rank)).to(dtype), 0


def _define_activation(op: str) -> Callable[[Tensor], Tensor]:
    def save_output(ctx: Any, _: Any, out: Tensor) -> None:
        ctx.save_for_backward(out)
        ctx.save_for_forward(out)

    def chain_rule(ctx: Any, change: Tensor) -> Tensor:
        return getattr(torch.ops.aten, f"{op}_backward")(change, *ctx.saved_tensors)

    operator: Callable[[Tensor], Tensor] = define(
        f"{op}(Tensor x) -> Tensor",
        partial(_compute_activation, op),
        partial(_fake_unary, op),
        setup_context=save_output,
        backward=chain_rule,
        jvp=chain_rule,
        vmap=lambda _, in_dims, x: (operator(x), in_dims[0]),
        sharding=elementwise_rule,
        standard=getattr(torch, op),
    )
    return operator


_tanh = _define_activation("tanh")
_sigmoid = _define_activation("sigmoid")
_add = define(
    "add(Tensor x, Tensor y) -> Tensor",
    _compute_add,
    _fake_add,
    setup_context=lambda *_: None,
    backward=lambda _, grad: (grad, grad),  # autograd sums over the broadcast axes and casts
    jvp=lambda _, x_tangent, y_tangent: x_tangent + y_tangent,
    vmap=_vmap_add,
    sharding=elementwise_rule,
    standard=torch.add,
)
_add_number: Callable[[Tensor, float], Tensor] = define(
    "add.number(Tensor x, float y) -> Tensor",
    _compute_add_number,
    partial(_fake_unary, "add"),
    setup_context=lambda *_: None,
    backward=lambda _, grad: (grad, None),
    jvp=lambda _, x_tangent, __: x_tangent.clone(),
    vmap=lambda _, in_dims, x, y: (_add_number(x, y), in_dims[0]),
    sharding=elementwise_rule,
    standard=torch.add,
)
