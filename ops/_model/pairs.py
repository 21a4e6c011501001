"""Runs a layer and the activation after it: fused where that gives the same result sooner, else as written.

The choice is made on every call, so a fused model follows hooks, adapters and other changes that come later.
"""

from typing import Any

from torch import Tensor

from .._core.compat import is_watched
from . import host_time, layers
from .activations import Epilogue, epilogue_of
from .layers import NO_ACTIVATION, is_plain, kernel_weight, rank_of

CALLER = "fuse"

Step = tuple[Any, Any, tuple[Any, ...], dict[str, Any]]  # an activation or None, its layer, and its other arguments
Resolved = tuple[int, Tensor, Epilogue]  # the layer's rank and weight, and what follows it


def resolve(step: Step) -> Resolved | None:
    """None unless the calls of the step's layer and activation may be left out."""
    activation, layer, args, kwargs = step
    rank = rank_of(layer)
    if not rank or is_watched(layer) or (weight := kernel_weight(layer)) is None:
        return None
    epilogue = NO_ACTIVATION if activation is None else epilogue_of(activation, *args, **kwargs)
    return epilogue and (rank, weight, epilogue)


def slopes_fit(layer: Any, resolved: Resolved, input_rank: int) -> bool:
    """Whether PReLU's slopes, which run along axis 1, are one for all or one for each of the layer's outputs."""
    rank, weight, (_, alpha, _) = resolved
    if alpha is None:
        return True
    if not is_plain(alpha) or alpha.dim() > 1:
        return False
    count = alpha.numel()
    return count == 1 or (input_rank == rank and count == layers.output_width(layer, rank, weight))


def fused(x: Tensor, layer: Any, resolved: Resolved, caller: str) -> Tensor | None:
    """The epilogue of a layer's outputs, with slopes along its channels; None where that gains nothing."""
    rank, weight, epilogue = resolved
    if rank == 2:
        return layers.linear(x, layer, weight, epilogue, caller)
    if not 0 <= rank - x.dim() <= 1:
        raise ValueError(f"{caller}: input must have {rank - 1} or {rank} axes, got {x.dim()}")
    if layers.is_pointwise(layer) and not layers.is_left_to_cudnn(layer):
        return layers.pointwise_convolution(x, layer, epilogue, caller)
    if epilogue[0] == "prelu" and layers.prelu_pass_wins(x):
        return layers.convolution_then_prelu(x, layer, rank, epilogue)
    return None


def run_step(x: Any, step: Step, resolved: Resolved | None) -> Any:
    activation, layer, _, _ = step
    if activation is None:
        return layer(x)
    if resolved is None or not is_plain(x) or not slopes_fit(layer, resolved, x.dim()):
        return _activate(layer(x), step)
    try:
        if not layers.lacks_kernels(x) and (out := fused(x, layer, resolved, CALLER)) is not None:
            return out
    except (TypeError, ValueError):  # the operands do not fit
        pass
    except RuntimeError as error:
        layers.name_in(error, layer)
        raise
    return _activate(layers.as_written(layer, x), step)


def run_as_written(x: Any, step: Step) -> Any:
    """On PyTorch's own ops, even if the layer would run on ours alone."""
    layer = step[1]
    z = layers.as_written(layer, x) if rank_of(layer) and not is_watched(layer) else layer(x)
    return z if step[0] is None else _activate(z, step)


def _activate(z: Any, step: Step) -> Any:
    activation, _, args, kwargs = step
    return getattr(z, activation)(*args, **kwargs) if isinstance(activation, str) else activation(z, *args, **kwargs)


def run_pair(activation: Any, layer: Any, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    """activation(layer(x), *args, **kwargs)."""
    step = (activation, layer, args, kwargs)
    if host_time.favours_as_written(x, layer, activation):
        return run_as_written(x, step)
    return run_step(x, step, resolve(step))
