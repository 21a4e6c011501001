"""Runs a layer and the activation after it: fused where that gives the same result sooner, else as written.

The choice is made on every call, so a fused model follows hooks, adapters and other changes that come later.
"""

from collections.abc import Iterable, Iterator
from functools import reduce
from typing import Any

from torch import Tensor, nn
from torch.fx import Proxy

from .._core.compat import is_watched
from . import host_time, layers
from .activations import Epilogue, epilogue_of
from .layers import can_be_replaced, is_plain, rank_of, widths

CALLER = "fuse"

Step = tuple[Any, Any, tuple[Any, ...], dict[str, Any]]  # an activation or None, its layer, and its other arguments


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
        z = layers.as_written(layer, x)
    else:
        z = layer(x)
    return getattr(z, activation)(*args, **kwargs) if isinstance(activation, str) else activation(z, *args, **kwargs)


def run_steps(x: Any, steps: Iterable[Step]) -> Any:
    """Each step in turn. Narrow linear layers wait for one another, as they may be worth one kernel."""
    waiting: list[Step] = []
    for step in steps:
        if _is_narrow(step):
            waiting.append(step)
            continue
        if waiting:
            x, waiting = _run_chain(x, waiting), []
        x = _run_step(x, step)
    return _run_chain(x, waiting) if waiting else x


def _run_step(x: Any, step: Step) -> Any:
    activation, layer, args, kwargs = step
    return layer(x) if activation is None else run_pair(activation, layer, x, *args, **kwargs)


def _is_narrow(step: Step) -> bool:
    layer = step[1]
    return rank_of(layer) == 2 and widths(layer)[1] <= 128 and not is_watched(layer)


def _run_chain(x: Any, steps: list[Step]) -> Any:
    for step in steps:
        x = _run_step(x, step)
    return x


def _steps(modules: Iterable[Any]) -> Iterator[Step]:
    waiting = None
    for module in modules:
        if _is_inert(module):
            continue
        if waiting is not None:
            layer, waiting = waiting, None
            if epilogue_of(module):
                yield module, layer, (), {}
                continue
            yield None, layer, (), {}
        if rank_of(module) and not is_watched(module):
            waiting = module
        else:
            yield None, module, (), {}
    if waiting is not None:
        yield None, waiting, (), {}


def _is_inert(module: Any) -> bool:
    kind = type(module)
    is_identity = kind is nn.Identity or (kind is nn.Dropout and not (module.training and module.p))
    return is_identity and not is_watched(module)


def run_in_order(modules: Iterable[Any], x: Any) -> Any:
    """for module in modules: x = module(x)."""
    if isinstance(x, Proxy):  # a trace must hold every module
        return reduce(lambda x, module: module(x), modules, x)
    return run_steps(x, _steps(modules))


def sequential_forward(self: nn.Sequential, input: Any) -> Any:
    return run_in_order(self, input)
