"""Finds what can be fused in a model, and why the rest cannot. It changes nothing and runs none of its code."""

import ast
import inspect
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import nn

from .._core.compat import is_watched, submodules
from . import classes, layers, syntax
from .activations import ACTIVATION_MODULES, Epilogue, constants, epilogue_of, read_wrapper
from .resolve import Resolver, members
from .source import Method, Unreadable
from .stand_in import ALONE, SEQUENTIAL, WRAPPER, original, sites_of

LAYER_TYPES = tuple(layers.RANKS)


class Pair(NamedTuple):
    """A layer's activation, and the place that calls both."""

    activation: Any
    label: str
    epilogue: Epilogue
    owner: nn.Module
    site: tuple[str, str]


class Survey:
    def __init__(self, caller: str, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"{caller}: model must be a torch.nn.Module, got {type(model).__name__}")
        # By the id of a module, whose own __eq__ and __hash__ may mean anything.
        self.sites: dict[int, set[tuple[str, str]]] = {id(module): set() for module in model.modules()}
        self.pairs: dict[int, Pair] = {}
        self.reasons: dict[int, str] = {}  # why a layer has no pair
        kinds = {original(type(module)) for module in model.modules()}
        self._compared = frozenset().union(*map(classes.classes_compared_by_identity, kinds))
        self._patched = sorted(kind.__name__ for kind in kinds if _is_patched(kind))
        for module in model.modules():
            if can_run_alone(module) and not self.obstacle_to_subclassing(module):
                self.sites[id(module)].add(ALONE)
            elif any(is_layer(layer) for layer in module.modules() if layer is not module):
                self._search(module)

    def obstacle_to_subclassing(self, module: nn.Module) -> str | None:
        name = type(module).__name__
        if self._patched:  # any fused place might meet it
            return f"the forward of {self._patched[0]} has been patched"
        if name in self._compared:
            return f"the model tests for the class {name} with `is`"
        obstacle = classes.obstacle_to_subclassing(module)
        return obstacle and f"{name} {obstacle}"

    def _search(self, module: nn.Module) -> None:
        kind = original(type(module))
        if kind.forward is nn.Sequential.forward or SEQUENTIAL in sites_of(module):  # as in ops.nn
            self._judge_sequence(module, SEQUENTIAL, list(submodules(module).values()))
        for name, function in _own_methods(kind, set(submodules(module))):
            try:
                method = Method(function)
            except Unreadable as cause:
                for child in module.modules():
                    self.reasons.setdefault(id(child), f"{kind.__name__}.{name} {cause}")
            else:
                syntax.rewrite(method.tree, partial(self._judge_site, module, name, Resolver(method, module)))

    def _judge_site(self, owner: nn.Module, method: str, resolver: Resolver, site: syntax.Site) -> bool:
        key, found, call = (method, site.key), resolver.values(site.layer), site.activation
        if call is None:
            return sum(self._judge_sequence(owner, key, members(sequence)) for sequence in found) > 0
        activations = [name] if (name := syntax.method_name(call)) else resolver.values(call.func)
        return sum(self._judge(owner, key, x, f, site.obstacle, call) for x in found for f in activations) > 0

    def _judge_sequence(self, owner: nn.Module, site: tuple[str, str], modules: list[Any]) -> bool:
        return sum(self._judge(owner, site, layer, after) for layer, after in pairwise(modules)) > 0

    def _judge(
        self,
        owner: nn.Module,
        site: tuple[str, str],
        layer: Any,
        activation: Any,
        obstacle: str | None = None,
        call: ast.Call | None = None,
    ) -> bool:
        if not is_layer(layer):
            return False
        is_module = isinstance(activation, nn.Module)
        is_wrapper = is_module and original(type(activation)) not in ACTIVATION_MODULES
        epilogue = self._wrapped(activation) if is_wrapper else _epilogue_at(call, activation)
        if epilogue is None and (is_wrapper or not is_module):
            return False
        name = type(activation).__name__ if is_module else getattr(activation, "__name__", None)
        obstacle = layer_obstacle(layer) or obstacle
        if epilogue is None or (is_module and is_watched(activation)):
            self.reasons[id(layer)] = obstacle or f"its {name} has hooks, or options that the kernels lack"
            return False
        if obstacle := obstacle or _pair_obstacle(layer, epilogue) or self.obstacle_to_subclassing(owner):
            self.reasons[id(layer)] = obstacle
            return False
        self.pairs[id(layer)] = Pair(activation, name or epilogue[0], epilogue, owner, site)
        self.sites[id(owner)].add(site)
        if is_wrapper:
            self.sites[id(activation)].add(WRAPPER)
        return True

    def _wrapped(self, module: nn.Module) -> Epilogue | None:
        if id(module) not in self.sites or self.obstacle_to_subclassing(module):
            return None
        wrapped = read_wrapper(original(type(module)))
        return epilogue_of(getattr(module, wrapped, None)) if isinstance(wrapped, str) else wrapped


def is_layer(module: Any) -> bool:
    return isinstance(module, LAYER_TYPES) or layers.rank_of(module) > 0


def layer_obstacle(layer: Any) -> str | None:
    """Why the product of a layer cannot be computed from its weight, if it cannot."""
    if isinstance(layer, nn.modules.lazy.LazyModuleMixin):
        return "it is lazy: fuse it after its first call"
    if not layers.rank_of(layer):
        return "its class is a subclass, which may compute something else"
    if is_watched(layer):
        return "it has hooks, or a forward of its own"
    is_usable = layers.kernel_weight(layer) is not None
    return None if is_usable else "its weight is not a plain float32 or half-precision tensor"


def can_run_alone(module: Any) -> bool:
    """Whether it is a PReLU or a float32 Linear layer: those that gain with nothing else to fuse."""
    is_prelu = original(type(module)) is nn.PReLU
    if not (is_prelu or layers.rank_of(module) == 2) or "forward" in vars(module):
        return False
    weight = layers.kernel_weight(module)
    return weight is not None and (is_prelu or weight.dtype is torch.float32)


def _is_patched(kind: Any) -> bool:
    """Whether it is a class whose calls we may leave out, and its forward comes from elsewhere."""
    is_known = kind in layers.RANKS or kind in ACTIVATION_MODULES or layers.is_hugging_face_conv1d(kind)
    return is_known and getattr(kind.forward, "__globals__", {}).get("__name__") != kind.__module__


def _epilogue_at(call: ast.Call | None, activation: Any) -> Epilogue | None:
    """Arguments that are not constants are known only at run time, and assumed here to fit."""
    if call is None or isinstance(activation, nn.Module):
        return epilogue_of(activation)
    return epilogue_of(activation, (), constants(call.keywords) | {"weight": torch.empty(1, device="meta")})


def _pair_obstacle(layer: Any, epilogue: Epilogue) -> str | None:
    rank, alpha = layers.rank_of(layer), epilogue[1]
    width = layers.output_width(layer) if rank == 2 else layer.out_channels
    if alpha is not None and not (layers.is_plain(alpha) and alpha.dim() <= 1 and alpha.numel() in (1, width)):
        return "its PReLU's slopes run along another axis"
    if rank > 2 and epilogue[0] != "prelu" and not layers.is_pointwise(layer):
        return "it is not 1x1 with no stride, groups or padding, and its activation is not a PReLU or LeakyReLU"
    return None


def _own_methods(kind: type, children: set[str]) -> Iterator[tuple[str, FunctionType]]:
    """forward, and the other ordinary methods that name a child."""
    for name in dir(kind):
        function = inspect.getattr_static(kind, name, None)
        if not isinstance(function, FunctionType) or name.startswith("__") or function is nn.Sequential.forward:
            continue
        code = getattr(inspect.unwrap(function), "__code__", None)
        if code and function is not nn.Module.forward and (name == "forward" or children & classes.names_in(code)):
            yield name, function
