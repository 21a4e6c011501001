"""The one autocast rule: what is multiplied takes autocast's dtype, and what is added may stay float32."""

from typing import Any

import torch
from torch import Tensor

from . import compat

_CAST_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """The dtype that autocast would give the tensor for a matrix product; None if it would leave it alone."""
    if not compat.is_autocast_on() or tensor.dtype not in _CAST_DTYPES or tensor.is_meta:
        return None
    kind = "cuda" if tensor.is_cuda else tensor.device.type  # the first is several times quicker
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def cast_operand(x: Any) -> Any:
    """As in PyTorch's own layers, a parameter is cast once in an autocast region, however often it is used."""
    dtype = autocast_dtype(x) if isinstance(x, Tensor) else None
    if dtype is None or dtype == x.dtype:
        return x
    is_weight = x.requires_grad and x.dtype == torch.float32 and compat.is_plain_eager(x)
    has_cache = is_weight and torch.is_autocast_cache_enabled() and not torch.is_inference_mode_enabled()
    if not has_cache or compat.is_forward_ad_on():
        return x.to(dtype=dtype)
    base = compat.view_base(x)
    if base is None:
        return compat.autocast_cached(x, dtype) if x.is_leaf else x.to(dtype)
    # Such as weight.t(), or one half of a gated layer's weight.
    if base.is_leaf and base.dtype == x.dtype and base.is_contiguous() and 2 * x.numel() >= base.numel():
        return _view_of_cast(x, base, compat.autocast_cached(base, dtype).detach())
    return x.to(dtype)


def cast_term(x: Any) -> Any:
    """A float32 bias costs no cast and loses nothing."""
    return cast_operand(x) if isinstance(x, Tensor) and x.dtype != torch.float32 else x


def _same_view(_: Any, view: Tensor, base: Tensor, cast: Tensor) -> Tensor:
    return cast.as_strided(view.shape, view.stride(), view.storage_offset() - base.storage_offset())


# The gradient goes to the view itself, which may have hooks or be asked for. Autograd restores its dtype.
_view_of_cast = compat.autograd_apply("Autocast", forward=_same_view, backward=lambda _, grad: (grad, None, None))
