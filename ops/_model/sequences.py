"""Runs modules that follow one another: each layer with its activation, and narrow layers several to a kernel."""

from collections.abc import Iterable, Iterator
from functools import reduce
from typing import Any

from torch import nn
from torch.fx import Proxy

from .._core.compat import is_watched, parameter
from .._mlp import chain
from .._mlp.spec import MAX_WIDTH, Layer
from . import host_time
from .activations import ACTIVATION_MODULES, WRAPS
from .layers import is_plain, output_width, rank_of
from .pairs import CALLER, Resolved, Step, resolve, run_as_written, run_step, slopes_fit
from .stand_in import original


def run_steps(x: Any, steps: Iterable[Step]) -> Any:
    """Each step in turn. Narrow linear layers wait for one another, as they may be worth one kernel."""
    if host_time.expects_second_derivatives(x):
        return reduce(run_as_written, steps, x)
    waiting: list[tuple[Step, Resolved]] = []
    for step in steps:
        activation, layer, _, _ = step
        is_single = not waiting and not (isinstance(layer, nn.Linear) and layer.out_features <= MAX_WIDTH)
        if is_single and activation is not None and host_time.favours_as_written(x, layer, activation):
            x = run_as_written(x, step)
            continue
        resolved = resolve(step)
        if resolved and resolved[0] == 2 and output_width(layer, 2, resolved[1]) <= MAX_WIDTH:
            waiting.append((step, resolved))
            continue
        if waiting:
            x, waiting = _run_narrow(x, waiting), []
        x = run_step(x, step, resolved)
    return _run_narrow(x, waiting) if waiting else x


def _run_narrow(x: Any, waiting: list[tuple[Step, Resolved]]) -> Any:
    while waiting:
        layers = _leading_layers(x, waiting) if len(waiting) > 1 and is_plain(x) and chain.has_kernel(x) else []
        length = chain.run_length(x, layers) if layers else 0
        try:
            out = chain.run_fused(x, layers[:length], CALLER) if length else None
        except (TypeError, ValueError):  # the operands do not fit: the layer at fault will say so
            out = None
        if out is None:
            (step, resolved), length = waiting[0], 1
            is_small = host_time.favours_as_written(x, step[1], step[0])
            out = run_as_written(x, step) if is_small else run_step(x, step, resolved)
        x, waiting = out, waiting[length:]
    return x


def _leading_layers(x: Any, waiting: list[tuple[Step, Resolved]]) -> list[Layer]:
    layers, rank = [], x.dim()
    for (_, layer, _, _), resolved in waiting:
        if not slopes_fit(layer, resolved, rank):
            break
        _, weight, (activation, alpha, slope) = resolved
        weight = weight if isinstance(layer, nn.Linear) else weight.t()
        layers.append(Layer(weight, parameter(layer, "bias"), alpha, activation, slope))
    return layers


def _steps(modules: Iterable[Any]) -> Iterator[Step]:
    layer = None
    for module in modules:
        kind = type(module)
        is_identity = kind is nn.Identity or (kind is nn.Dropout and not (module.training and module.p))
        if is_identity and not is_watched(module):
            continue
        if layer is not None and (original(kind) in ACTIVATION_MODULES or hasattr(kind, WRAPS)):
            yield module, layer, (), {}
            layer = None
            continue
        if layer is not None:
            yield None, layer, (), {}
        layer = module if rank_of(module) else None
        if layer is None:
            yield None, module, (), {}
    if layer is not None:
        yield None, layer, (), {}


def run_in_order(modules: Iterable[Any], x: Any) -> Any:
    """for module in modules: x = module(x)."""
    if isinstance(x, Proxy):  # a trace must hold every module
        return reduce(lambda x, module: module(x), modules, x)
    return run_steps(x, _steps(modules))


def sequential_forward(self: nn.Sequential, input: Any) -> Any:
    return run_in_order(self, input)
