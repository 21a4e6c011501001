"""Runs a fused model's layers: each with its activation, narrow ones several to a kernel, or else as written.

The choice is made on every call, so a fused model follows hooks, adapters and other changes that come later.
"""

from collections.abc import Iterable, Iterator
from functools import reduce
from typing import Any

from torch import Tensor, nn
from torch.fx import Proxy

from .._core.compat import is_watched, parameter
from .._mlp import chain
from .._mlp.spec import MAX_WIDTH, Layer
from . import layers
from .activations import ACTIVATION_MODULES, WRAPS, Epilogue, epilogue_of
from .host_time import expects_second_derivatives, favours_as_written
from .layers import NO_ACTIVATION, as_written, is_plain, output_width, rank_of
from .stand_in import original

CALLER = "fuse"

Step = tuple[Any, Any, tuple[Any, ...], dict[str, Any]]  # an activation or None, its layer, and its other arguments


def run_pair(activation: Any, layer: Any, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    """activation(layer(x), *args, **kwargs)."""
    return _run_step(x, (activation, layer, args, kwargs))


def _run_step(x: Any, step: Step) -> Any:
    activation, layer, args, kwargs = step
    if activation is None or not (rank := rank_of(layer)) or is_watched(layer) or not isinstance(x, Tensor):
        return _activate(layer(x), step)
    if favours_as_written(x, layer, activation):
        return _activate(as_written(layer, x), step)
    epilogue = epilogue_of(activation, args, kwargs)
    if epilogue is None or not _slopes_follow_outputs(x, rank, epilogue):
        return _activate(layer(x), step)
    try:
        if (out := layers.fused(x, layer, rank, epilogue, CALLER, layers.suits_kernels)) is not None:
            return out
    except (TypeError, ValueError):  # the operands do not fit
        pass
    except RuntimeError as error:
        layers.name_in(error, layer)
        raise
    return _activate(as_written(layer, x), step)


def _run_as_written(x: Any, step: Step) -> Any:
    """On PyTorch's own ops, even if the layer would run on ours alone."""
    layer = step[1]
    return _activate(as_written(layer, x) if rank_of(layer) and not is_watched(layer) else layer(x), step)


def _activate(z: Any, step: Step) -> Any:
    activation, _, args, kwargs = step
    if activation is None:
        return z
    return getattr(z, activation)(*args, **kwargs) if isinstance(activation, str) else activation(z, *args, **kwargs)


def _slopes_follow_outputs(x: Tensor, rank: int, epilogue: Epilogue) -> bool:
    """PReLU's slopes run along axis 1, and the kernels' along the layer's outputs."""
    alpha = epilogue[1]
    return alpha is None or x.dim() == rank or (isinstance(alpha, Tensor) and alpha.numel() == 1)


def run_steps(x: Any, steps: Iterable[Step]) -> Any:
    """Each step in turn. Narrow linear layers wait for one another, as they may be worth one kernel."""
    if expects_second_derivatives(x):
        return reduce(_run_as_written, steps, x)
    waiting: list[Step] = []
    for step in steps:
        if 0 < output_width(step[1]) <= MAX_WIDTH:
            waiting.append(step)
        else:
            x, waiting = _run_step(_run_narrow(x, waiting) if waiting else x, step), []
    return _run_narrow(x, waiting)


def _run_narrow(x: Any, steps: list[Step]) -> Any:
    while len(steps) > 1:
        leading = list(_leading_layers(x, steps)) if is_plain(x) and chain.has_kernel(x) else []
        length = chain.run_length(x, leading)
        try:
            out = chain.run_fused(x, leading[:length], CALLER) if length else None
        except (TypeError, ValueError):  # the operands do not fit: the layer at fault will say so
            out = None
        x, steps = (_run_step(x, steps[0]), steps[1:]) if out is None else (out, steps[length:])
    return _run_step(x, steps[0]) if steps else x


def _leading_layers(x: Tensor, steps: list[Step]) -> Iterator[Layer]:
    """As far as the calls of the steps' layers and activations may be left out."""
    for activation, layer, args, kwargs in steps:
        if rank_of(layer) != 2 or is_watched(layer) or (weight := layers.kernel_weight(layer)) is None:
            return
        epilogue = NO_ACTIVATION if activation is None else epilogue_of(activation, args, kwargs)
        if epilogue is None or not _slopes_follow_outputs(x, 2, epilogue):
            return
        name, alpha, slope = epilogue
        yield Layer(
            weight if isinstance(layer, nn.Linear) else weight.t(), parameter(layer, "bias"), alpha, name, slope
        )


def _steps(modules: Iterable[Any]) -> Iterator[Step]:
    """Each layer waits to see whether an activation follows it."""
    waiting = None
    for module in modules:
        kind = type(module)
        is_identity = kind is nn.Identity or (kind is nn.Dropout and not (module.training and module.p))
        if is_identity and not is_watched(module):
            continue
        if waiting is not None and (original(kind) in ACTIVATION_MODULES or hasattr(kind, WRAPS)):
            yield module, waiting, (), {}
            waiting = None
            continue
        if waiting is not None:
            yield None, waiting, (), {}
        waiting = module if rank_of(module) else None
        if waiting is None:
            yield None, module, (), {}
    if waiting is not None:
        yield None, waiting, (), {}


def run_in_order(self: Iterable[Any], input: Any) -> Any:
    """nn.Sequential's forward, for any modules."""
    if isinstance(input, Proxy):  # a trace must hold every module
        return reduce(lambda x, module: module(x), self, input)
    return run_steps(input, _steps(self))
