"""PyTorch's layers on our kernels. Shared by ops.nn and ops.fuse, and on every call's path."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_compiling

from .._core.autocast import cast_operand
from .._core.checks import FLOAT_DTYPES
from .._core.compat import (
    TRACING_TENSORS,
    allows_tf32,
    convolve_without_bias,
    is_plain_eager,
    parameter,
    stored,
)
from .._elementwise import prelu
from .._matmul.bypass import bypass
from .._matmul.operator import product
from .._matmul.spec import Problem
from .._native.backends import SERVING
from .activations import Epilogue
from .stand_in import original, replaced_forward

NAME = "_fusedops_name"  # on a fused layer: its name in the model, for errors
NO_ACTIVATION: Epilogue = ("none", None, 0.0)
Suits = Callable[[Tensor, Any, Any], bool]  # whether our ops are to take an input, a weight and slopes

# The rank of a batch of inputs whose channels are on axis 1, where PReLU's slopes run.
RANKS: dict[type, int] = {nn.Linear: 2, nn.Conv1d: 3, nn.Conv2d: 4, nn.Conv3d: 5}
RANKS |= {nn.ConvTranspose1d: 3, nn.ConvTranspose2d: 4, nn.ConvTranspose3d: 5}
_TRANSPOSED_CONVOLUTIONS = {3: F.conv_transpose1d, 4: F.conv_transpose2d, 5: F.conv_transpose3d}
_PLAIN_TENSORS = frozenset([Tensor, nn.Parameter, *TRACING_TENSORS])

# Past this many input channels, cuDNN's TF32 product saves about as much time as a fused float32 one does.
_TF32_CHANNELS = 512


def is_hugging_face_conv1d(kind: type) -> bool:
    """GPT-2's name for a Linear layer whose weight is stored [in, out]."""
    return kind.__name__ == "Conv1D" and kind.__module__ == "transformers.pytorch_utils"


def rank_of(module: Any) -> int:
    """Its entry in RANKS; 0 for a module that is not a layer, and for a subclass, which may compute anything."""
    kind = original(type(module))
    return RANKS[kind] if kind in RANKS else 2 * is_hugging_face_conv1d(kind)


def is_plain(x: Any) -> bool:
    """Whether it is an ordinary dense tensor of a dtype that our ops take."""
    return type(x) in _PLAIN_TENSORS and x.dtype in FLOAT_DTYPES and x.layout == torch.strided and not x.is_nested


def kernel_weight(layer: Any) -> Tensor | None:
    """Its weight, if that is a plain tensor of a dtype that we have kernels for."""
    weight = stored(layer, "weight")
    return weight if is_plain(weight) and weight.dtype is not torch.float64 else None


def suits_kernels(x: Tensor, weight: Any, alpha: Any) -> bool:
    """Not an eager call on a device such as the CPU, where our ops are slower than PyTorch's layers."""
    if not x.is_cuda and is_plain_eager(x) and x.device.type not in SERVING:
        return False
    return is_plain(x) and is_plain(weight) and weight.dtype is not torch.float64 and (alpha is None or is_plain(alpha))


def output_width(module: Any) -> int:
    """That of a linear layer; 0 for any other module."""
    if isinstance(module, nn.Linear):
        return module.out_features
    return module.nf if is_hugging_face_conv1d(type(module)) else 0


def is_pointwise(layer: Any) -> bool:
    """Whether a convolution is a plain matrix product."""
    return (
        layer.kernel_size in ((1,), (1, 1))
        and layer.stride == layer.kernel_size
        and layer.groups == 1
        and not layer.transposed
        and (isinstance(layer.padding, str) or not any(layer.padding))
    )


def is_left_to_cudnn(layer: Any) -> bool:
    """Ours never uses TF32, since cuDNN, which may, does not say when it does."""
    weight = parameter(layer, "weight")
    is_large = layer.in_channels > _TF32_CHANNELS and weight.is_cuda and weight.dtype is torch.float32
    return is_large and not torch.is_autocast_enabled("cuda") and (is_compiling() or allows_tf32("conv"))


def fused(x: Tensor, layer: Any, rank: int, epilogue: Epilogue, caller: str, suits: Suits) -> Tensor | None:
    """The epilogue of a layer's outputs, with slopes along its channels; None where that gains nothing."""
    if rank == 2:
        return linear(x, layer, epilogue, caller, suits)
    if not suits(x, stored(layer, "weight"), epilogue[1]):
        return None
    if not 0 <= rank - x.dim() <= 1:
        raise ValueError(f"{caller}: input must have {rank - 1} or {rank} axes, got {x.dim()}")
    if is_pointwise(layer) and not is_left_to_cudnn(layer):
        return _pointwise_convolution(x, layer, epilogue, caller)
    return _convolution_then_prelu(x, layer, rank, epilogue) if epilogue[0] == "prelu" and prelu_pass_wins(x) else None


def linear(x: Tensor, layer: Any, epilogue: Epilogue, caller: str, suits: Suits) -> Tensor | None:
    """The bypass makes its own checks, so `suits` is asked only about what that declines."""
    if (weight := stored(layer, "weight")) is None:
        return None
    activation, alpha, slope = epilogue
    bias, form = parameter(layer, "bias"), "linear" if isinstance(layer, nn.Linear) else "matmul"
    out = bypass(caller, x, weight, bias, alpha, activation, None, slope, form)
    if out is not None or not suits(x, weight, alpha):
        return out
    b = cast_operand(weight).t() if form == "linear" else weight  # the op would take longer to cast a view
    return product(Problem(x, b, bias, alpha, activation=activation, slope=slope, caller=caller))


def _pointwise_convolution(x: Tensor, layer: Any, epilogue: Epilogue, caller: str) -> Tensor:
    """Reads and writes channels in place, in the memory format that PyTorch's convolution would give."""
    activation, alpha, slope = epilogue
    weight = parameter(layer, "weight")
    b, bias = weight.flatten(1).t(), parameter(layer, "bias")
    options: dict[str, Any] = {"activation": activation, "slope": slope, "tf32_switch": "off", "caller": caller}
    if weight.dim() == 3 and x.shape[-1] != 1:
        return product(Problem(x.mT, b, bias, alpha, transposed_out=True, **options)).mT
    channel_axis = 1 - weight.dim()
    positions, rows = x.shape[channel_axis + 1 :], x.flatten(channel_axis + 1)
    if rows.shape[-1] == 1:  # after global pooling, the batch is one matrix
        out = product(Problem(rows.squeeze(-1), b, bias, alpha, **options))
        return out.view(*out.shape, *positions)
    channels_last = weight.stride(3) != 1 or (x.dim() == 4 and x.stride(1) == 1 and x.stride(2) >= x.stride(3) > 1)
    out = product(Problem(rows.mT, b, bias, alpha, transposed_out=not channels_last, **options))
    return out.mT.unflatten(-1, positions)


def prelu_pass_wins(x: Tensor) -> bool:
    """A compiler fuses these steps itself, and with their neighbours too."""
    return not is_compiling() and prelu.has_kernel(x)


def _convolution_then_prelu(x: Tensor, layer: Any, rank: int, epilogue: Epilogue) -> Tensor:
    """PyTorch's convolution, whose bias would be a pass of its own, then one pass for bias and PReLU."""
    if layer.transposed:
        options = (layer.stride, layer.padding, layer.output_padding, layer.groups, layer.dilation)
        z = _TRANSPOSED_CONVOLUTIONS[rank](x, parameter(layer, "weight"), None, *options)
    else:
        z = convolve_without_bias(layer, x)
    return prelu.operator(z, epilogue[1], parameter(layer, "bias"), 1 - rank, epilogue[2])


def name_in(error: RuntimeError, layer: Any) -> None:
    """Puts the layer's name before PyTorch's message."""
    if type(error) is RuntimeError and (name := vars(layer).get(NAME)):
        error.args = (f"{name}: {error}",)


def as_written(layer: Any, x: Any) -> Any:
    """PyTorch's own result or error."""
    try:
        if isinstance(layer, nn.Linear):  # sooner than its forward, which repays the checks that led here
            return F.linear(x, parameter(layer, "weight"), parameter(layer, "bias"))
        if isinstance(layer, nn.PReLU):
            return F.prelu(x, parameter(layer, "weight"))
        return replaced_forward(type(layer))(layer, x)
    except RuntimeError as error:
        name_in(error, layer)
        raise
