"""Derivatives of the fused product: one pass through the epilogue, then two products on our own kernels."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._core import tf32 as _tf32
from .._core.registration import is_plain_eager, needs_autograd
from .._native.backends import Kernel
from . import operator as _fused_matmul
from . import reference as _definition
from .epilogue_backward import DTYPE_CODES, epilogue_gradients, is_transposed
from .epilogue_backward import KERNEL as EPILOGUE_KERNEL
from .reference import stacked_rows
from .spec import ACTIVATIONS

_WHOLE_PASS = Kernel("matmul_backward", backends=EPILOGUE_KERNEL.backends, trial=EPILOGUE_KERNEL.trial)
_NO_OPTION_GRADIENTS = (None,) * 8


def setup_context(ctx: Any, arguments: tuple[Any, ...], result: Any) -> None:
    a, b, bias, alpha, c, activation = arguments[:6]
    saved = result[1] if isinstance(result, tuple) else None if activation == "none" else result
    wants = ctx.needs_input_grad
    ctx.save_for_backward(a if wants[1] else None, b if wants[0] else None, alpha, saved)
    if forward_ad._current_level >= 0:
        ctx.save_for_forward(a, b, alpha, saved)
    ctx.set_materialize_grads(False)
    ctx.options = arguments[5:]
    ctx.operands = (a.dtype, a.shape, is_transposed(a), b.shape, is_transposed(b))
    ctx.terms = (bias.dtype if wants[2] else None, (c.dtype, c.shape) if wants[4] else None)


def backward(ctx: Any, grad: Tensor | None, grad_z: Tensor | None = None) -> tuple[Tensor | None, ...]:
    wants = ctx.needs_input_grad
    if grad is None and grad_z is None:
        return (None,) * len(wants)
    a, b, alpha, saved = ctx.saved_tensors
    activation, slope, scale, beta, out_dtype, transposed_out, tf32_switch, caller = ctx.options
    dtype, a_shape, a_transposed, b_shape, b_transposed = ctx.operands
    bias_dtype, c_description = ctx.terms

    # The usual layer takes one native call, which spares the host most of the work below.
    if (
        grad is not None
        and grad.is_cuda is _fused_matmul.KERNEL.shortcut_is_cuda
        and len(b_shape) == 2
        and (wants[0] or wants[1])
        and not (grad_z is not None or c_description or transposed_out)
        and is_plain_eager(grad, a, b, alpha, saved)
        and not needs_autograd(grad, a, b, alpha, saved)
    ):
        allow_tf32 = dtype is torch.float32 and _tf32.allowed(tf32_switch)
        options = (slope, scale, DTYPE_CODES[bias_dtype], wants[3], a_transposed, b_transposed, allow_tf32)
        found = _WHOLE_PASS.run(caller, grad, grad, a, b, alpha, saved, ACTIVATIONS[activation], *options)
        if found and (found[0] is not None or found[1] is not None):
            return *found, None, *_NO_OPTION_GRADIENTS

    dz_dtype = (out_dtype or dtype) if c_description else dtype if wants[0] or wants[1] else None
    dz, dbias, dalpha = epilogue_gradients(
        grad, grad_z, saved, alpha, activation, slope, transposed_out, dz_dtype, bias_dtype, wants[3]
    )
    da = db = dc = None
    if c_description:
        dc, dz = dz.to(c_description[0]).sum_to_size(c_description[1]), dz.to(dtype)
        dc = dc if beta == 1 else dc * beta
    if len(a_shape) == 1 and dz is not None:
        a, dz = None if a is None else a.unsqueeze(0), dz.unsqueeze(-2)
    if wants[0]:
        da = _summed_product(dz, b.mT, a_shape, a_transposed, scale, tf32_switch, caller)
    if wants[1]:
        db = _summed_product(a.mT, dz, b_shape, b_transposed, scale, tf32_switch, caller)
    return da, db, dbias, dalpha, dc, *_NO_OPTION_GRADIENTS


def _product(
    left: Tensor, right: Tensor, dtype: torch.dtype | None, transposed: bool, scale: float, tf32_switch: str, op: str
) -> Tensor:
    arguments = (left, right, None, None, None, "none", 0.0, scale, 1.0, dtype, transposed, tf32_switch, op)
    if not torch._C._is_any_autocast_enabled():
        return _fused_matmul.fused_matmul(*arguments)
    with torch._C._DisableAutocast():  # a gradient has the precision that the forward pass had
        return _fused_matmul.fused_matmul(*arguments)


def _summed_product(left: Tensor, right: Tensor, shape: torch.Size, transposed: bool, *options: Any) -> Tensor:
    """left @ right, summed over the batch axes that `shape` lacks."""
    if left.dim() == right.dim() == len(shape) == 2 or (right.dim() == 2 and left.shape[:-1] == shape[:-1]):
        return _product(left, right, None, transposed, *options)
    if len(shape) == 2 and left.shape[:-2] == right.shape[:-2] and _joins_cheaply(left.mT, right):
        return _product(stacked_rows(left.mT).mT, stacked_rows(right), None, transposed, *options)
    batch = torch.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    if batch == shape[:-2] and len(shape) > 1:
        return _product(left, right, None, transposed, *options)
    parts = _product(left, right, torch.promote_types(left.dtype, torch.float32), transposed, *options)
    if transposed:
        return parts.mT.sum_to_size(*shape[:-2], shape[-1], shape[-2]).to(left.dtype).mT
    return parts.sum_to_size(shape).to(left.dtype)


def _joins_cheaply(x: Tensor, y: Tensor) -> bool:
    """Whether stacking the batches of x and y by rows is free, or at least cheaper than a product for each batch."""
    rows, k, n = x.shape[-2], x.shape[-1], y.shape[-1]
    is_free = not (is_transposed(x) or is_transposed(y)) or all(size == 1 for size in x.shape[:-2])
    return is_free or rows * (k + n) < k * n


def jvp(ctx: Any, *tangents: Any) -> Any:
    a, b, alpha, saved = ctx.saved_tensors
    da, db, dbias, dalpha, dc = tangents[:5]
    activation, slope, scale, beta, out_dtype, transposed_out, tf32_switch, caller = ctx.options
    options = (torch.promote_types(a.dtype, torch.float32), transposed_out, scale, tf32_switch, caller)
    dz = a.new_zeros((), dtype=options[0])
    for left, right in ((da, b), (a, db)):
        if left is not None and right is not None:
            dz = dz + _product(left, right, *options)
    if dbias is not None:
        dz = dz + dbias
    if dc is not None:
        dz = dz + beta * _definition.widen(dc)
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    dz = dz.expand(*batch, *a.shape[-2:-1], b.shape[-1]).contiguous()
    dout = _definition.through_activation(dz, saved, activation, slope if alpha is None else alpha)
    if dalpha is not None and activation == "prelu":
        dout = dout + _definition.through_slopes(dalpha, saved)
    dtype = out_dtype or a.dtype
    return (dout.to(dtype), dz.to(dtype)) if activation in _definition.NEEDS_PREACTIVATION else dout.to(dtype)
