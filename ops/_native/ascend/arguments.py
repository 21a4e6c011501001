"""The structs of backends/ascend/kernels/arguments.h."""

from ctypes import Structure, c_float, c_int32, c_int64
from typing import Any

import torch
from torch import Tensor

from ..._core.checks import DTYPE_CODES


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class MatmulArguments(Structure):
    _fields_ = (
        *_fields(c_int64, "batch depth a_batch_stride b_batch_stride c_batch_stride c_pitch"),
        *_fields(c_int32, "a_pitch b_pitch transpose_a transpose_b planes cores band_rows activation"),
        *_fields(c_int32, "gated alpha_per_column bias_dtype alpha_dtype c_dtype out_dtype"),
        *_fields(c_float, "scale beta slope"),
        ("tiling", c_int32 * 50),
    )


class ElementwiseArguments(Structure):
    _fields_ = (
        ("count", c_int64),
        *_fields(c_int32, "cores activation x_dtype y_dtype out_dtype"),
        ("addend", c_float),
    )


def dtype_code(tensor: Tensor | None) -> int:
    return 0 if tensor is None else DTYPE_CODES[tensor.dtype]


def on_host(arguments: Structure) -> Tensor:
    """The struct's bytes in the form that the binding takes."""
    return torch.frombuffer(arguments, dtype=torch.uint8)
