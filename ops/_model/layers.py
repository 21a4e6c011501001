"""nn.Linear and 1x1 convolutions as fused products. Shared by ops.nn and ops.fuse, and on every call's path."""

from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from .._matmul.operator import fused_matmul
from .._matmul.shortcut import shortcut

# An activation's name, its tensor of slopes if it has one, and else its slope.
Epilogue = tuple[str, Tensor | None, float]


def is_watched(module: nn.Module) -> bool:
    """Whether calling the module does more than its class's forward, so that the call cannot be left out."""
    state = module.__dict__
    return bool(
        state["_forward_hooks"]
        or state["_forward_pre_hooks"]
        or state["_backward_hooks"]
        or state["_backward_pre_hooks"]
        or "forward" in state
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


def parameter(module: nn.Module, name: str) -> Any:
    """getattr, without the microsecond that Module.__getattr__ takes."""
    parameters = module._parameters
    return parameters[name] if name in parameters else getattr(module, name)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, epilogue: Epilogue, caller: str) -> Tensor:
    activation, alpha, slope = epilogue
    b = weight.t()
    if (out := shortcut(caller, x, b, bias, alpha, activation, None, slope)) is not None:
        return out
    return fused_matmul(x, b, bias, alpha, None, activation, slope, 1.0, 1.0, None, False, "matmul", caller)


def convolution(x: Tensor, weight: Tensor, bias: Tensor | None, epilogue: Epilogue, caller: str) -> Tensor:
    """Reads and writes channels in place, in the memory format that PyTorch's convolution would give."""
    activation, alpha, slope = epilogue
    terms = (weight.flatten(1).t(), bias, alpha, None, activation, slope, 1.0, 1.0, None)
    if weight.dim() == 3 and x.shape[-1] != 1:
        return fused_matmul(x.mT, *terms, True, "conv", caller).mT
    channel_axis = 1 - weight.dim()
    positions, rows = x.shape[channel_axis + 1 :], x.flatten(channel_axis + 1)
    if rows.shape[-1] == 1:  # after global pooling, the batch is one matrix
        out = fused_matmul(rows.squeeze(-1), *terms, False, "conv", caller)
        return out.view(*out.shape, *positions)
    channels_last = weight.stride(3) != 1 or (x.dim() == 4 and x.stride(1) == 1 and x.stride(2) >= x.stride(3) > 1)
    return fused_matmul(rows.mT, *terms, not channels_last, "conv", caller).mT.unflatten(-1, positions)
