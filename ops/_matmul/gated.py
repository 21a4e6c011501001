"""silu(a @ b_gate) * (a @ b_up) in one kernel."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._core import tf32 as _tf32
from .._core.registration import autocast_dtype, define
from .._native.backends import Kernel
from .._quantized.product import product as quantized_product
from .._quantized.product import product_dtype
from .._quantized.weight import QuantizedWeight
from . import gate as _gate
from .accuracy import relative_rms_error
from .autograd import _summed_product as summed_product
from .cases import Case
from .epilogue_backward import is_transposed
from .operator import fused_matmul
from .reference import widen
from .spec import Problem, check, check_operand, check_out_dtype, check_tensor, empty_result

_OP = "matmul_gated_silu"


def matmul_gated_silu(
    a: Tensor, b_gate: Tensor | QuantizedWeight, b_up: Tensor | QuantizedWeight, *, out_dtype: torch.dtype | None = None
) -> Tensor:
    """silu(a @ b_gate) * (a @ b_up), with the operands of `matmul_prelu`.

    The weights are read where they lie: two tensors, or two halves of one. Both may be quantised instead.
    """
    check_tensor(_OP, "a", a)
    if out_dtype is not None and not isinstance(out_dtype, torch.dtype):
        raise TypeError(f"{_OP}: out_dtype must be a torch.dtype or None, got {out_dtype!r}")
    if isinstance(b_gate, QuantizedWeight) and isinstance(b_up, QuantizedWeight):
        return _quantized(a, b_gate, b_up, out_dtype)
    if isinstance(b_gate, QuantizedWeight) or isinstance(b_up, QuantizedWeight):
        raise TypeError(f"{_OP}: b_gate and b_up must both be quantised or both be tensors")
    check_tensor(_OP, "b_gate", b_gate)
    check_tensor(_OP, "b_up", b_up)
    if torch._C._are_functorch_transforms_active():
        return _from_dense_products(*_autocast(a, b_gate, b_up, out_dtype))
    return gated_matmul(a, b_gate, b_up, out_dtype)


def _quantized(a: Tensor, b_gate: QuantizedWeight, b_up: QuantizedWeight, out_dtype: torch.dtype | None) -> Tensor:
    _check_same_shape(b_gate, b_up)
    dtype = product_dtype(a)
    check_out_dtype(_OP, dtype, out_dtype)
    wide = torch.promote_types(dtype, torch.float32)
    gate = quantized_product(_OP, a, b_gate, (None, None, None), "silu", 0.0, 1.0, 1.0, wide)
    up = quantized_product(_OP, a, b_up, (None, None, None), "none", 0.0, 1.0, 1.0, wide)
    if gate.requires_grad or torch.compiler.is_compiling():
        return (gate * up).to(out_dtype or dtype)
    return torch.mul(gate, up, out=torch.empty_like(gate, dtype=out_dtype or dtype))  # rounds in the same pass


def _check_same_shape(b_gate: Any, b_up: Any) -> None:
    if b_up.shape != b_gate.shape:
        raise ValueError(f"{_OP}: b_up must have the shape of b_gate, {list(b_gate.shape)}, got {list(b_up.shape)}")


def _check(a: Tensor, b_gate: Tensor, b_up: Tensor, out_dtype: torch.dtype | None) -> tuple[int, ...]:
    try:
        shape = check(Problem(a, b_gate, out_dtype=out_dtype, caller=_OP))
    except (TypeError, ValueError) as error:
        raise type(error)(str(error).replace(": b must", ": b_gate must")) from None
    check_operand(_OP, "b_up", b_up, (a.dtype,), a.device)
    _check_same_shape(b_gate, b_up)
    return shape


def _trial(device: torch.device) -> None:
    a, b = Case(70, 144, 136, torch.bfloat16).build()[:2]
    expected = gated_matmul(a.double(), *b.double().chunk(2, 1), None)
    if not (error := relative_rms_error(gated_matmul(a.to(device), *b.to(device).chunk(2, 1), None), expected)) < 2**-8:
        raise AssertionError(f"the relative RMS error is {error:.2g}")


_KERNEL = Kernel("gated_matmul", backends=("cuda", "ascend"), trial=_trial)


def _run(keep: bool, a: Tensor, b_gate: Tensor, b_up: Tensor, out_dtype: torch.dtype | None) -> tuple[Any, ...]:
    operands, shape = [a, b_gate, b_up], None
    # The binding makes its own cheap checks of the tensors; whatever it refuses is checked here below.
    if out_dtype is not None or b_gate.dim() > 2:
        shape = _check(a, b_gate, b_up, out_dtype)
    if shape is not None and b_gate.dim() > 2:
        batch = torch.Size(shape[: -min(a.dim(), 2)])
        matrices = [torch.atleast_2d(a), b_gate, b_up]
        operands = [x.expand(*batch, -1, -1).reshape(batch.numel(), *x.shape[-2:]) for x in matrices]
    allow_tf32 = a.dtype is torch.float32 and _tf32.allowed("matmul")
    try:
        results = _KERNEL.run(_OP, a, *operands, out_dtype is torch.float32, allow_tf32, keep)
    except RuntimeError:
        _check(a, b_gate, b_up, out_dtype)
        raise
    if results is not None and results[0] is not None:
        if b_gate.dim() == 2:
            return results
        return tuple(None if x is None else torch.ops.aten._unsafe_view(x, shape) for x in results)
    _check(a, b_gate, b_up, out_dtype)
    return _gate.finish(widen(a) @ widen(b_gate), widen(a) @ widen(b_up), "silu", out_dtype or a.dtype, keep)


def _fake(a: Tensor, b_gate: Tensor, b_up: Tensor, out_dtype: torch.dtype | None) -> Tensor:
    return empty_result(a, _check(a, b_gate, b_up, out_dtype), out_dtype, False)


def _autocast(*arguments: Any) -> tuple[Any, ...]:
    return *(x.to(autocast_dtype(x) or x.dtype) for x in arguments[:3]), arguments[3]


def _differentiable(a: Tensor, b_gate: Tensor, b_up: Tensor, out_dtype: torch.dtype | None) -> Tensor:
    if forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
        return _from_dense_products(a, b_gate, b_up, out_dtype)
    return _with_products(a, b_gate, b_up, out_dtype)[0]


def _from_dense_products(a: Tensor, b_gate: Tensor, b_up: Tensor, out_dtype: torch.dtype | None) -> Tensor:
    """The same result by ops that have rules for every transform."""
    _check(a, b_gate, b_up, out_dtype)
    wide = torch.promote_types(a.dtype, torch.float32)
    gate = fused_matmul(*Problem(a, b_gate, activation="silu", out_dtype=wide, caller=_OP))
    return (gate * fused_matmul(*Problem(a, b_up, out_dtype=wide, caller=_OP))).to(out_dtype or a.dtype)


def _setup_context(ctx: Any, arguments: tuple[Any, ...], results: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*arguments[:3], *results[1:])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
    if all(grad is None for grad in grads):
        return None, None, None, None
    a, b_gate, b_up, z, up = ctx.saved_tensors
    wants = ctx.needs_input_grad
    dz, dup = (x.to(a.dtype) for x in _gate.gate_gradients(grads, z, up, "silu"))
    rows = a
    if a.dim() == 1:
        rows, dz, dup = a.unsqueeze(0), dz.unsqueeze(-2), dup.unsqueeze(-2)
    da = None
    if wants[0]:
        with torch._C._DisableAutocast():
            part = fused_matmul(*Problem(dz, b_gate.mT, caller=_OP))
            da = fused_matmul(*Problem(dup, b_up.mT, c=part, caller=_OP)).sum_to_size(a.shape)
    dgate, db_up = (
        summed_product(rows.mT, grad, weight.shape, is_transposed(weight), 1.0, "matmul", _OP) if wanted else None
        for grad, weight, wanted in ((dz, b_gate, wants[1]), (dup, b_up, wants[2]))
    )
    return da, dgate, db_up, None


_SCHEMA = "(Tensor a, Tensor b_gate, Tensor b_up, ScalarType? out_dtype)"
_RULES: dict[str, Any] = {"setup_context": _setup_context, "backward": _backward, "autocast": _autocast}

gated_matmul = define(
    f"matmul_gated_silu{_SCHEMA} -> Tensor",
    lambda *arguments: _run(False, *arguments)[0],
    _fake,
    redirect=_differentiable,
    **_RULES,
)

# What training calls. The two products are outputs so that second derivatives can flow through them.
_with_products = define(
    f"matmul_gated_silu_with_products{_SCHEMA} -> (Tensor, Tensor, Tensor)",
    lambda *arguments: _run(True, *arguments),
    lambda *arguments: tuple(_fake(*arguments) for _ in range(3)),
    **_RULES,
)
