"""Runs a layer and the activation after it: fused where that gives the same result sooner, else as written.

The choice is made on every call, so a fused model follows hooks, adapters and other changes that come later.
"""

from typing import Any

from torch import Tensor

from . import host_time, layers
from .activations import Epilogue, epilogue_of
from .layers import can_be_replaced, is_plain, rank_of, widths

CALLER = "fuse"


def slopes_fit(alpha: Tensor | None, layer: Any, rank: int) -> bool:
    """Whether PReLU's slopes, which run along axis 1, are one for all or one for each of the layer's outputs."""
    if alpha is None:
        return True
    if not is_plain(alpha) or alpha.dim() > 1:
        return False
    return alpha.numel() == 1 or (rank == rank_of(layer) and alpha.numel() == widths(layer)[1])


def fused(layer: Any, x: Tensor, epilogue: Epilogue, caller: str) -> Tensor | None:
    """The epilogue of a layer's outputs, with slopes along its channels; None where that gains nothing."""
    rank = rank_of(layer)
    if rank == 2:
        return layers.linear(x, layer, epilogue, caller)
    if not 0 <= rank - x.dim() <= 1:
        raise ValueError(f"{caller}: input must have {rank - 1} or {rank} axes, got {x.dim()}")
    if layers.is_pointwise(layer) and not layers.is_left_to_cudnn(layer):
        return layers.pointwise_convolution(x, layer, epilogue, caller)
    if epilogue[0] == "prelu" and layers.prelu_pass_wins(x):
        return layers.convolution_then_prelu(x, layer, epilogue)
    return None


def run_pair(activation: Any, layer: Any, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    """activation(layer(x), *args, **kwargs)."""
    epilogue = epilogue_of(activation, *args, **kwargs) if rank_of(layer) and is_plain(x) else None
    if epilogue and can_be_replaced(layer) and slopes_fit(epilogue[1], layer, x.dim()):
        try:
            is_worth_it = not host_time.favours_pair_as_written(x, layer, epilogue)
            if is_worth_it and (out := fused(layer, x, epilogue, CALLER)) is not None:
                return out
        except (TypeError, ValueError):  # the operands do not fit
            pass
        except RuntimeError as error:
            layers.name_in(error, layer)
            raise
        return run_as_written(x, activation, layer, args, kwargs)
    return _activate(layer(x), activation, args, kwargs)


def run_as_written(x: Tensor, activation: Any, layer: Any, args: Any, kwargs: Any) -> Any:
    """PyTorch's own layer, which has no hooks, then the activation if there is one."""
    z = layers.as_written(layer, x)
    return z if activation is None else _activate(z, activation, args, kwargs)


def _activate(z: Any, activation: Any, args: Any, kwargs: Any) -> Any:
    return getattr(z, activation)(*args, **kwargs) if isinstance(activation, str) else activation(z, *args, **kwargs)
