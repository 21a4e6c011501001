"""The usual eager call, straight from the public function to the binding. Every line here is timed in nanoseconds."""

from typing import Any

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled, is_grad_enabled
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from .._core.registration import is_plain_eager
from .._core.tf32 import allowed as tf32_allowed
from .operator import KERNEL, cast_for_autocast, fused_matmul, with_preactivation
from .reference import NEEDS_PREACTIVATION
from .spec import ACTIVATIONS

_TENSORS = (Tensor, torch.nn.Parameter)
_FLOAT32 = torch.float32


def shortcut(
    op: str, a: Any, b: Any, bias: Any, alpha: Any, activation: str, out_dtype: Any, slope: float = 0.0
) -> Tensor | None:
    """The result, or None for any call that is unusual or wrong: the ordinary path then serves it, or says why not.

    The dispatcher makes the private op return None under modes, transforms and tracers, and resolves lazy negation.
    """
    if (
        is_dynamo_compiling()
        or type(a) is not Tensor
        or type(b) not in _TENSORS
        or a.is_cuda is not KERNEL.shortcut_is_cuda
        or forward_ad._current_level >= 0
    ):
        return None
    try:
        if _is_any_autocast_enabled():
            a, b, bias, alpha, _ = cast_for_autocast(a, b, bias, alpha, None)
            with torch._C._DisableAutocast():
                return (
                    None
                    if _is_any_autocast_enabled()
                    else shortcut(op, a, b, bias, alpha, activation, out_dtype, slope)
                )
        if is_grad_enabled() and (
            b.requires_grad
            or a.requires_grad
            or (bias is not None and bias.requires_grad)
            or (alpha is not None and alpha.requires_grad)
        ):
            if not is_plain_eager(bias, alpha):
                return None
            arguments = (a, b, bias, alpha, None, activation, slope, 1.0, 1.0, out_dtype, False, "matmul", op)
            if activation in NEEDS_PREACTIVATION:
                return with_preactivation.record(*arguments)[0]
            return fused_matmul.record(*arguments)
        allow_tf32 = a.dtype is _FLOAT32 and tf32_allowed("matmul")
        if out_dtype is not None:
            if out_dtype is not _FLOAT32 and out_dtype is not a.dtype:
                return None
            return KERNEL.shortcut(a, b, bias, alpha, ACTIVATIONS[activation], allow_tf32, slope, out_dtype is _FLOAT32)
        if alpha is not None and not allow_tf32:
            return KERNEL.shortcut(a, b, bias, alpha)
        return KERNEL.shortcut(a, b, bias, alpha, ACTIVATIONS[activation], allow_tf32, slope)
    except (AttributeError, RuntimeError, TypeError):
        return None
