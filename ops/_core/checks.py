"""What all ops say about their arguments."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from .activations import ACTIVATIONS

HALF_DTYPES = (torch.float16, torch.bfloat16)
FLOAT_DTYPES = (*HALF_DTYPES, torch.float32, torch.float64)  # in the order of DType in abi.h, and of saved weights
DTYPE_CODES = {dtype: code for code, dtype in enumerate((None, *FLOAT_DTYPES), start=-1)}
TENSOR_TYPES = (Tensor, torch.fx.Proxy)


def check_tensor(op: str, name: str, value: Any, *, optional: bool = False) -> Any:
    """Returns the value."""
    if not isinstance(value, TENSOR_TYPES) and not (optional and value is None):
        raise TypeError(f"{op}: {name} must be a tensor{' or None' if optional else ''}, got {type(value).__name__}")
    if isinstance(value, Tensor) and value.is_nested:
        raise TypeError(f"{op}: {name} must be a dense tensor, got a nested one")
    return value


def check_operand(op: str, name: str, tensor: Tensor, dtypes: Sequence[torch.dtype], device: torch.device) -> None:
    if tensor.layout != torch.strided:
        raise TypeError(f"{op}: {name} must be a dense tensor, got {tensor.layout}")
    if tensor.dtype not in dtypes:
        expected = " or ".join(str(dtype) for dtype in dict.fromkeys(dtypes))
        raise TypeError(f"{op}: {name} must have dtype {expected}, got {tensor.dtype}")
    if tensor.device != device:
        raise ValueError(f"{op}: {name} must be on {device} like the first operand, got {tensor.device}")


def check_out_dtype(op: str, input_dtype: torch.dtype, out_dtype: object) -> None:
    if out_dtype not in (None, input_dtype) and not (out_dtype == torch.float32 and input_dtype in HALF_DTYPES):
        expected = f"{input_dtype} or torch.float32" if input_dtype in HALF_DTYPES else input_dtype
        raise TypeError(f"{op}: out_dtype must be {expected} for inputs of {input_dtype}, got {out_dtype!r}")


def check_activation(op: str, name: object) -> None:
    if name not in ACTIVATIONS:
        raise ValueError(f"{op}: activation must be one of {', '.join(ACTIVATIONS)}, got {name!r}")


def as_number(op: str, name: str, value: Any, expected: str = "a number") -> float:
    if not isinstance(value, (float, int, torch.SymFloat, torch.SymInt, Real)):
        raise TypeError(f"{op}: {name} must be {expected}, got {type(value).__name__}")
    return float(value)


def product_shape(op: str, a: Tensor, b: Tensor, b_name: str = "b") -> tuple[int, ...]:
    """The shape of a @ b."""
    if a.dim() < 1:
        raise ValueError(f"{op}: a must have shape [..., K], got []")
    if b.dim() < 2 or b.shape[-2] != a.shape[-1]:
        expected = f"[..., {a.shape[-1]}, N] to match a of shape {list(a.shape)}"
        raise ValueError(f"{op}: {b_name} must have shape {expected}, got {list(b.shape)}")
    if b.dim() == 2:
        return (*a.shape[:-1], b.shape[-1])
    try:
        return (*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], b.shape[-1])
    except (RuntimeError, ValueError):
        expected = f"batch axes that broadcast with a's {list(a.shape[:-2])}"
        raise ValueError(f"{op}: {b_name} must have {expected}, got {list(b.shape[:-2])}") from None
