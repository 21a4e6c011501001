"""fusedops::grouped_matmul, and its gradients."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core import tf32 as _tf32
from ..._core.registration import autocast_dtype, define
from ..._native.backends import Kernel
from ..._quantized.product import check_weight, refuse_weight_gradient
from ..._quantized.weight import QuantizedWeight
from .. import gate as _gate
from ..accuracy import relative_rms_error
from ..cases import Case
from ..epilogue_backward import epilogue_gradients, is_transposed
from ..reference import NEEDS_PREACTIVATION, widen
from ..spec import ACTIVATIONS, FLOAT_DTYPES, check_operand, check_out_dtype, check_tensor
from . import definition

_OP = "grouped_matmul"
_NAMED_ACTIVATIONS = tuple(name for name in ACTIVATIONS if name not in ("none", "prelu"))


class GroupedProblem(NamedTuple):
    """The op's arguments."""

    a: Tensor
    b: Tensor
    offsets: Tensor
    bias: Tensor | None = None
    b_up: Tensor | None = None
    row_index: Tensor | None = None
    activation: str = "none"
    out_dtype: torch.dtype | None = None


def grouped_matmul(
    a: Tensor,
    b: Tensor | QuantizedWeight,
    offsets: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    b_up: Tensor | QuantizedWeight | None = None,
    row_index: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """activation(a[rows] @ b[g] + bias[g]) for each group g, whose rows run from offsets[g - 1] to offsets[g].

    a is [T, K], b is [G, K, N], bias is [N] or [G, N], and offsets is int32 [G] on their device. With b_up, the result
    is multiplied by a[rows] @ b_up[g]. With row_index, a[row_index] takes the place of a.
    """
    check_tensor(_OP, "a", a)
    b, b_up = _as_tensor("b", b, a), None if b_up is None else _as_tensor("b_up", b_up, a)
    check_tensor(_OP, "offsets", offsets)
    check_tensor(_OP, "bias", bias, optional=True)
    check_tensor(_OP, "row_index", row_index, optional=True)
    if out_dtype is not None and not isinstance(out_dtype, torch.dtype):
        raise TypeError(f"{_OP}: out_dtype must be a torch.dtype or None, got {out_dtype!r}")
    if activation is not None and activation not in _NAMED_ACTIVATIONS:
        raise ValueError(f"{_OP}: activation must be None or one of {_NAMED_ACTIVATIONS}, got {activation!r}")
    return _grouped(a, b, offsets, bias, b_up, row_index, activation or "none", out_dtype)


def _as_tensor(name: str, weight: Any, a: Tensor) -> Tensor:
    if not isinstance(weight, QuantizedWeight):
        check_tensor(_OP, name, weight)
        return weight
    check_weight(_OP, name, a, weight)
    values = weight.dequantize()
    if weight.requires_grad and a.requires_grad and not torch.compiler.is_compiling():
        values.requires_grad_().register_hook(lambda _: refuse_weight_gradient(_OP))
    return values


def _check(problem: GroupedProblem) -> tuple[int, int]:
    a, b, offsets, bias, b_up, row_index, activation, out_dtype = problem
    check_operand(_OP, "a", a, FLOAT_DTYPES, a.device)
    for name, tensor, dtypes in (
        ("b", b, (a.dtype,)),
        ("offsets", offsets, (torch.int32,)),
        ("bias", bias, (a.dtype, torch.float32)),
        ("b_up", b_up, (a.dtype,)),
        ("row_index", row_index, (torch.int64, torch.int32)),
    ):
        if tensor is not None:
            check_operand(_OP, name, tensor, dtypes, a.device)
    check_out_dtype(_OP, a.dtype, out_dtype)
    if activation != "none" and activation not in _NAMED_ACTIVATIONS:
        raise ValueError(f"{_OP}: activation must be 'none' or one of {_NAMED_ACTIVATIONS}, got {activation!r}")

    def refuse(name: str, expected: str, tensor: Tensor) -> None:
        raise ValueError(f"{_OP}: {name} must have shape {expected}, got {list(tensor.shape)}")

    if a.dim() != 2:
        refuse("a", "[T, K]", a)
    if b.dim() != 3 or b.shape[0] < 1 or b.shape[1] != a.shape[1]:
        refuse("b", f"[G, {a.shape[1]}, N] with G > 0, to match a of shape {list(a.shape)}", b)
    groups, _, n = b.shape
    if offsets.shape != (groups,):
        refuse("offsets", f"[{groups}], one end for each matrix of b", offsets)
    if bias is not None and bias.shape != ((n,) if bias.dim() == 1 else (groups, n)):
        refuse("bias", f"[{n}] or [{groups}, {n}]", bias)
    if b_up is not None and b_up.shape != b.shape:
        refuse("b_up", f"{list(b.shape)} like b", b_up)
    if row_index is not None and row_index.dim() != 1:
        refuse("row_index", "[rows]", row_index)
    return (a if row_index is None else row_index).shape[0], n


def by_definition(
    problem: GroupedProblem, keep: bool, product: Callable[..., Tensor] = definition.product
) -> tuple[Tensor, Any, Any]:
    a, b, offsets, bias, b_up, row_index, activation, out_dtype = problem
    rows, wide = definition.gather(a, row_index), torch.promote_types(a.dtype, torch.float32)
    z, up = product(rows, b, offsets, wide), None if b_up is None else product(rows, b_up, offsets, wide)
    owner = definition.group_of(torch.arange(z.shape[0], device=a.device), definition.borders(offsets, z.shape[0])[1:])
    if bias is not None:
        z = z + definition.gather(bias.expand(b.shape[0], -1), owner)
    out, kept_z, kept_up = _gate.finish(z, up, activation, out_dtype or a.dtype, keep)
    return torch.where(owner[:, None] < b.shape[0], out, 0), kept_z, kept_up


def _trial(device: torch.device) -> None:
    a, b = Case(70, 72, 136, torch.bfloat16, b_batch=(3,)).build()[:2]
    offsets = torch.tensor([9, 9, 66], dtype=torch.int32)
    for op, operands, options in (
        (_grouped, (a, b, offsets, b[:, 0]), (None, None, "gelu", None)),
        (_outer, (a, a, offsets), (None,)),
    ):
        expected = op(*(x.double() if x.is_floating_point() else x for x in operands), *options)
        if not (error := relative_rms_error(op(*(x.to(device) for x in operands), *options), expected)) < 2**-8:
            raise AssertionError(f"the relative RMS error is {error:.2g}")


_KERNEL = Kernel("grouped_matmul", backends=("cuda",), trial=_trial)
_OUTER_KERNEL = Kernel("grouped_outer", backends=("cuda",))


def _allows_tf32(tensor: Tensor) -> bool:
    return tensor.dtype is torch.float32 and _tf32.allowed("matmul")


def _run(problem: GroupedProblem, keep: bool) -> tuple[Tensor, Any, Any]:
    a, b, offsets, bias, b_up, row_index, activation, out_dtype = problem
    _check(problem)
    index = None if row_index is None else row_index.long().contiguous()
    options = (ACTIVATIONS[activation], out_dtype is torch.float32, _allows_tf32(a), keep)
    return _KERNEL.run(_OP, a, a, b, offsets.contiguous(), bias, b_up, index, *options) or by_definition(problem, keep)


def _fake(*arguments: Any) -> Tensor:
    problem = GroupedProblem._make(arguments)
    return problem.a.new_empty(_check(problem), dtype=problem.out_dtype)


def _autocast(*arguments: Any) -> GroupedProblem:
    def cast(tensor: Any) -> Any:
        return None if tensor is None else tensor.to(autocast_dtype(tensor) or tensor.dtype)

    problem = GroupedProblem._make(arguments)
    bias = problem.bias if problem.bias is None or problem.bias.dtype == torch.float32 else cast(problem.bias)
    return problem._replace(a=cast(problem.a), b=cast(problem.b), bias=bias, b_up=cast(problem.b_up))


def _keep_products(*arguments: Any) -> Tensor | None:
    problem = GroupedProblem._make(arguments)
    needs_products = problem.b_up is not None or problem.activation in NEEDS_PREACTIVATION
    return _with_products(*problem)[0] if needs_products else None


def _setup_context(ctx: Any, arguments: tuple[Any, ...], result: Any) -> None:
    ctx.activation = arguments[6]
    saved = result[1:] if isinstance(result, tuple) else (None if ctx.activation == "none" else result, None)
    ctx.save_for_backward(*arguments[:6], *saved)
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad: Any, grad_z: Any = None, grad_up: Any = None) -> tuple[Tensor | None, ...]:
    if grad is None and grad_z is None and grad_up is None:
        return (None,) * 8
    a, b, offsets, bias, b_up, row_index, saved, up = ctx.saved_tensors
    wants, wide = ctx.needs_input_grad, torch.promote_types(a.dtype, torch.float32)
    if b_up is None:
        dz = epilogue_gradients(grad, grad_z, saved, None, ctx.activation, 0.0, False, a.dtype, None, False)[0]
        dup = None
    else:
        dz, dup = (x.to(a.dtype) for x in _gate.gate_gradients((grad, grad_z, grad_up), saved, up, ctx.activation))
    da = db = dbias = db_up = None
    with torch._C._DisableAutocast():  # a gradient has the precision that the forward pass had
        if wants[0]:
            da = _product(dz, b.mT, offsets, None if b_up is None and row_index is None else wide)
            da = da if dup is None else da + _product(dup, b_up.mT, offsets, wide)
            da = (da if row_index is None else definition.scatter_add(da, row_index, a.shape[0])).to(a.dtype)
        rows = definition.gather(a, row_index) if wants[1] or wants[4] else a
        if wants[1]:
            db = _weight_gradient(rows, dz, offsets, b)
        if wants[4]:
            db_up = _weight_gradient(rows, dup, offsets, b_up)
        if wants[3]:
            sums = _outer(dz.new_ones(dz.shape[0], 1), dz, offsets, wide)
            dbias = sums[:, 0].sum_to_size(bias.shape).to(bias.dtype)
    return da, db, None, dbias, db_up, None, None, None


def _product(a: Tensor, b: Tensor, offsets: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
    return _grouped(*GroupedProblem(a, b, offsets, out_dtype=out_dtype))


def _weight_gradient(rows: Tensor, dz: Any, offsets: Tensor, like: Tensor) -> Tensor:
    return _outer(dz, rows, offsets, None).mT if is_transposed(like) else _outer(rows, dz, offsets, None)


def _compute_outer(left: Tensor, right: Tensor, offsets: Tensor, out_dtype: torch.dtype | None) -> Tensor:
    options = (out_dtype is torch.float32, _allows_tf32(left))
    out = _OUTER_KERNEL.run(_OP, left, left, right, offsets.contiguous(), *options)
    if out is not None:
        return out
    return definition.outer(widen(left), widen(right), offsets).to(out_dtype or left.dtype)


def _outer_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    left, right, offsets = ctx.saved_tensors
    grad = grad.to(left.dtype)
    return _product(right, grad.mT, offsets), _product(left, grad, offsets), None, None


_SCHEMA = (
    "(Tensor a, Tensor b, Tensor offsets, Tensor? bias, Tensor? b_up, Tensor? row_index, str activation, "
    "ScalarType? out_dtype)"
)
_RULES: dict[str, Any] = {"setup_context": _setup_context, "backward": _backward, "autocast": _autocast}

_grouped = define(
    f"grouped_matmul{_SCHEMA} -> Tensor",
    lambda *arguments: _run(GroupedProblem._make(arguments), False)[0],
    _fake,
    redirect=_keep_products,
    **_RULES,
)

# What training calls when the gradient needs z. It is an output so that second derivatives can flow through it.
_with_products = define(
    f"grouped_matmul_with_products{_SCHEMA} -> (Tensor, Tensor, Tensor?)",
    lambda *arguments: _run(GroupedProblem._make(arguments), True),
    lambda *arguments: (_fake(*arguments), _fake(*arguments), None if arguments[4] is None else _fake(*arguments)),
    **_RULES,
)

# left.t() @ right over each group's rows.
_outer = define(
    "grouped_outer(Tensor left, Tensor right, Tensor offsets, ScalarType? out_dtype) -> Tensor",
    _compute_outer,
    lambda left, right, offsets, dtype: left.new_empty(offsets.shape[0], left.shape[1], right.shape[1], dtype=dtype),
    setup_context=lambda ctx, arguments, _: ctx.save_for_backward(*arguments[:3]),
    backward=_outer_backward,
)
