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
from .activations import epilogue_of
from .layers import NO_ACTIVATION, has_kernel_weight, is_plain, rank_of, widths
from .pairs import CALLER, run_as_written, run_pair, slopes_fit

Step = tuple[Any, Any, tuple[Any, ...], dict[str, Any]]  # an activation or None, its layer, and its other arguments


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
    return rank_of(layer) == 2 and widths(layer)[1] <= MAX_WIDTH and not is_watched(layer)


def _run_chain(x: Any, steps: list[Step]) -> Any:
    is_chain = len(steps) > 1 and is_plain(x) and chain.has_kernel(x)
    if is_chain and host_time.favours_chain_as_written(x):
        return reduce(lambda x, step: run_as_written(x, *step), steps, x)
    links = [_link(step, x.dim()) for step in steps] if is_chain else []
    while steps:
        usable = links[: links.index(None)] if None in links else links
        length = chain.run_length(x, usable) if usable and is_plain(x) else 0
        try:
            out = chain.run_fused(x, usable[:length], CALLER) if length else None
        except (TypeError, ValueError):  # the operands do not fit: the layer at fault will say so
            out = None
        x, done = (_run_step(x, steps[0]), 1) if out is None else (out, length)
        steps, links = steps[done:], links[done:]
    return x


def _link(step: Step, rank: int) -> Any:
    """The step as a layer of a chain, or None."""
    activation, layer, args, kwargs = step
    epilogue = NO_ACTIVATION if activation is None else epilogue_of(activation, *args, **kwargs)
    if not (epilogue and has_kernel_weight(layer) and slopes_fit(epilogue[1], layer, rank)):
        return None
    weight = parameter(layer, "weight")
    weight = weight if isinstance(layer, nn.Linear) else weight.t()
    return Layer(weight, parameter(layer, "bias"), epilogue[1], epilogue[0], epilogue[2])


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
