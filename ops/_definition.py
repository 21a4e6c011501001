"""The fused product and its epilogue's gradients in PyTorch's own ops: float32 or better, rounded once."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ._problem import Problem, empty_result

# The activations whose gradient needs z. The others' gradients follow from their output.
NEEDS_PREACTIVATION = ("prelu", "gelu", "silu")


def widen(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.float()


def activate(z: Tensor, activation: str, alpha: Tensor | None = None, slope: float = 0.0) -> Tensor:
    if activation == "prelu":
        # F.prelu would run the slopes along axis 1; the op under it broadcasts them.
        return F.leaky_relu(z, slope) if alpha is None else torch.ops.aten._prelu_kernel(z, alpha.to(z.dtype))
    if activation == "gelu":
        # Unlike F.gelu, this keeps its accuracy in the lower tail and gives infinity for infinity.
        return 0.5 * z * torch.erfc(z * -math.sqrt(0.5))
    return z if activation == "none" else getattr(F, activation)(z)


def preactivation(problem: Problem) -> Tensor:
    a, b, bias, c = widen(problem.a), widen(problem.b), problem.bias, problem.c
    if bias is not None and problem.scale == 1 and a.dim() == b.dim() == 2:
        z = torch.addmm(bias.to(a.dtype), a, b)
    else:
        z = (b.mT @ a.mT).mT if problem.transposed_out and a.dim() > 1 else a @ b
        if problem.scale != 1:
            z.mul_(problem.scale)
        if bias is not None:
            z.add_(bias)
    return z if c is None else z.add_(c, alpha=problem.beta)


def fused_matmul(problem: Problem, keep_preactivation: bool) -> tuple[Tensor, Tensor | None]:
    def finish(values: Tensor) -> Tensor:
        dtype = problem.out_dtype or problem.a.dtype
        if values.dtype == dtype and not problem.transposed_out and values.is_contiguous() and not values._is_view():
            return values
        return empty_result(values, values.shape, dtype, problem.transposed_out).copy_(values)

    z = preactivation(problem)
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
