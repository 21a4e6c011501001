"""The fused product and its epilogue's gradients in PyTorch's own ops: float32 or better, rounded once."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .spec import Problem, empty_result

# The activations whose gradient needs z. The others' gradients follow from their output.
NEEDS_PREACTIVATION = ("prelu", "gelu", "silu")


def widen(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.float()


def stacked_rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def activate(z: Tensor, activation: str, alpha: Tensor | None = None, slope: float = 0.0) -> Tensor:
    if activation == "prelu":
        # F.prelu would run the slopes along axis 1; the op under it broadcasts them.
        return F.leaky_relu(z, slope) if alpha is None else torch.ops.aten._prelu_kernel(z, alpha.to(z.dtype))
    if activation == "gelu":
        # Unlike F.gelu, this keeps its accuracy in the lower tail and gives infinity for infinity.
        return 0.5 * z * torch.erfc(z * -math.sqrt(0.5))
    return z if activation == "none" else getattr(F, activation)(z)


def _activate_in_place(z: Tensor, activation: str, slope: float) -> Tensor:
    if activation == "prelu":
        return F.leaky_relu_(z, slope)
    if activation == "gelu":
        return z.mul_((z * -math.sqrt(0.5)).erfc_().mul_(0.5))
    return z if activation == "none" else getattr(torch.ops.aten, f"{activation}_")(z)


def product(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """a @ b + bias, in float32 or better."""
    if a.dim() != 2 and b.dim() == 2:
        rows = product(stacked_rows(a), b, bias)
        return torch.ops.aten._unsafe_view(rows, (*a.shape[:-1], b.shape[-1]))
    if a.dim() == 1:
        return product(a.unsqueeze(0), b, bias).squeeze(-2)
    length = _longest_safe_sum(a, b)
    a, b = widen(a), widen(b)
    if length:
        whole = a.shape[-1] // length * length
        chunks = a[..., :whole].unflatten(-1, (-1, length)).transpose(-2, -3) @ b[..., :whole, :].unflatten(
            -2, (-1, length)
        )
        z = chunks.sum(-3) + a[..., whole:] @ b[..., whole:, :]
    elif bias is not None and a.dim() == b.dim() == 2:
        return torch.addmm(bias.to(a.dtype), a, b)
    else:
        z = a @ b
    return z if bias is None else z.add_(bias)


def _longest_safe_sum(a: Tensor, b: Tensor) -> int | None:
    """The length of chunk that K must be cut into, if any.

    On the CPU, BLAS sums K in blocks, which is accurate, except for thin results: those get one running sum, or one
    for each SIMD lane where both operands are dense along K.
    """
    if type(a) not in (Tensor, torch.nn.Parameter) or not a.is_cpu or a.dtype == torch.float64:
        return None
    (m, k), n = a.shape[-2:], b.shape[-1]
    has_lanes = a.stride(-1) == b.stride(-2) == 1 and m * n >= 16
    length = 128 * (4 if has_lanes else 1) * (1 if a.dtype == torch.float32 else 16)
    return length if min(m, n) < 16 and k > 1.5 * length else None


def preactivation(problem: Problem) -> Tensor:
    a, b, bias, c = problem.a, problem.b, problem.bias, problem.c
    if problem.transposed_out and a.dim() > 1:
        z = product(b.mT, a.mT).mT
    elif problem.scale == 1:
        z, bias = product(a, b, bias), None
    else:
        z = product(a, b)
    if problem.scale != 1:
        z.mul_(problem.scale)
    if bias is not None:
        z.add_(bias)
    return z if c is None else z.add_(c, alpha=problem.beta)


def fused_matmul(problem: Problem, keep_preactivation: bool) -> tuple[Tensor, Tensor | None]:
    def finish(values: Tensor) -> Tensor:
        dtype = problem.out_dtype or problem.a.dtype
        is_transposed = problem.transposed_out and values.dim() > 1
        if values.dtype == dtype and (values.mT if is_transposed else values).is_contiguous() and not values._is_view():
            return values
        return empty_result(values, values.shape, dtype, problem.transposed_out).copy_(values)

    z = preactivation(problem)
    if not (keep_preactivation or z.requires_grad) and problem.alpha is None:
        return finish(_activate_in_place(z, problem.activation, problem.slope)), None
    out = finish(activate(z, problem.activation, problem.alpha, problem.slope))
    return out, finish(z) if keep_preactivation else None


def through_activation(grad: Tensor, saved: Tensor | None, activation: str, slopes: Tensor | float) -> Tensor:
    """grad * activation'(z), differentiably. `saved` is z or the output, by NEEDS_PREACTIVATION."""
    if saved is None:
        return grad
    grad, saved = widen(grad), widen(saved)
    if activation == "prelu":
        return torch.where(saved > 0, grad, grad * slopes)
    if activation == "relu":
        return torch.ops.aten.threshold_backward(grad, saved, 0)
    if activation == "silu":
        sigmoid = torch.sigmoid(saved)
        return grad * sigmoid * (1 + saved * (1 - sigmoid))
    return getattr(torch.ops.aten, f"{activation}_backward")(grad, saved)


def through_slopes(grad: Tensor, z: Tensor) -> Tensor:
    """grad * d prelu / d alpha, for each element."""
    return torch.where(z > 0, 0, widen(grad) * widen(z))
