"""A fused product's arguments, and the one place where they are checked."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# In the order of Activation in backends/common/abi.h.
ACTIVATIONS = {name: code for code, name in enumerate(["none", "prelu", "relu", "gelu", "silu", "tanh", "sigmoid"])}
HALF_DTYPES = (torch.float16, torch.bfloat16)
FLOAT_DTYPES = (*HALF_DTYPES, torch.float32, torch.float64)
TENSOR_TYPES = (Tensor, torch.fx.Proxy)


class Problem(NamedTuple):
    """activation(scale * (a @ b) + bias + beta * c). The fields are the arguments of fusedops::fused_matmul."""

    a: Tensor
    b: Tensor
    bias: Tensor | None = None
    alpha: Tensor | None = None  # PReLU's slopes
    c: Tensor | None = None
    activation: str = "none"
    slope: float = 0.0  # PReLU's slope where alpha is None
    scale: float = 1.0
    beta: float = 1.0
    out_dtype: torch.dtype | None = None
    transposed_out: bool = False  # the result's last two axes are stored the other way round
    tf32_switch: str = "matmul"  # whose TF32 setting applies: "matmul", "conv", or "off" for nobody's
    caller: str = "matmul"  # the name in error messages


SCHEMA = (
    "(Tensor a, Tensor b, Tensor? bias, Tensor? alpha, Tensor? c, str activation, float slope, float scale, "
    "float beta, ScalarType? out_dtype, bool transposed_out, str tf32_switch, str caller)"
)


def check_tensor(op: str, name: str, value: object, *, optional: bool = False) -> None:
    if not isinstance(value, TENSOR_TYPES) and not (optional and value is None):
        raise TypeError(f"{op}: {name} must be a tensor{' or None' if optional else ''}, got {type(value).__name__}")
    if isinstance(value, Tensor) and value.is_nested:
        raise TypeError(f"{op}: {name} must be a dense tensor, got a nested one")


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


def check(problem: Problem) -> tuple[int, ...]:
    """Returns the result's shape, or raises an error that names the bad argument."""
    a, b, bias, alpha, c = problem[:5]
    op, device = problem.caller, a.device
    check_operand(op, "a", a, FLOAT_DTYPES, device)
    check_operand(op, "b", b, (a.dtype,), device)
    for name, tensor in (("bias", bias), ("alpha", alpha), ("c", c)):
        if tensor is not None:
            check_operand(op, name, tensor, (a.dtype, torch.float32), device)
    check_out_dtype(op, a.dtype, problem.out_dtype)
    if problem.activation not in ACTIVATIONS:
        raise ValueError(f"{op}: activation must be one of {', '.join(ACTIVATIONS)}, got {problem.activation!r}")

    shape = _product_shape(op, a, b)
    n = shape[-1]
    if bias is not None and bias.shape != (n,):
        raise ValueError(f"{op}: bias must have shape [{n}], one value for each column of b, got {list(bias.shape)}")
    if alpha is not None and not (alpha.dim() <= 1 and (alpha.numel() == n or alpha.numel() == 1)):
        raise ValueError(f"{op}: alpha must have shape [], [1] or [{n}] (along the last axis), got {list(alpha.shape)}")
    if c is not None and not (c.dim() <= len(shape) and all(map(_stretches, c.shape[::-1], shape[::-1]))):
        raise ValueError(f"{op}: c must broadcast to the result's shape {list(shape)}, got {list(c.shape)}")
    return shape


def _stretches(size: int, target: int) -> bool:
    return size == target or size == 1


def _product_shape(op: str, a: Tensor, b: Tensor) -> tuple[int, ...]:
    if a.dim() < 1:
        raise ValueError(f"{op}: a must have shape [..., K], got []")
    if b.dim() < 2 or b.shape[-2] != a.shape[-1]:
        raise ValueError(
            f"{op}: b must have shape [..., {a.shape[-1]}, N] to match a of shape {list(a.shape)}, got {list(b.shape)}"
        )
    if b.dim() == 2:
        return (*a.shape[:-1], b.shape[-1])
    try:
        return (*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], b.shape[-1])
    except (RuntimeError, ValueError):
        expected, got = list(a.shape[:-2]), list(b.shape[:-2])
        raise ValueError(f"{op}: b must have batch axes that broadcast with a's {expected}, got {got}") from None


def empty_result(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None, transposed: bool) -> Tensor:
    """An uninitialised tensor with the strides that every backend gives a result."""
    order = list(range(len(shape)))
    if transposed:
        order[-2:] = order[:-3:-1]
    return torch.empty_permuted(shape, order, dtype=dtype or like.dtype, device=like.device)
