"""Subclasses whose methods have their sites fused, and the copies of a model's modules that use them."""

import gc
from collections import OrderedDict
from functools import cache, partial, wraps
from types import FunctionType, MethodType
from typing import Any
from weakref import ReferenceType

import torch
from torch import nn

from . import syntax
from .analysis import SEQUENTIAL, SiteKeys
from .pairs import run_in_order, run_pair
from .source import Method, Unreadable

ORIGIN = "_fusedops_origin"  # on a fused class: the class that it came from
_MODULE_STATE = frozenset(vars(nn.Module()))


def original_class(module: nn.Module) -> type:
    return vars(type(module)).get(ORIGIN, type(module))


@cache
def fused_class(base: type, sites: SiteKeys) -> type:
    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return new_instance, (base, sites), self.__getstate__()

    namespace: dict[str, Any] = {
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "__doc__": base.__doc__,
        ORIGIN: base,
        syntax.RUN_PAIR: staticmethod(run_pair),
        syntax.RUN_IN_ORDER: staticmethod(run_in_order),
    }
    if base.__reduce__ is object.__reduce__ and base.__reduce_ex__ is object.__reduce_ex__:
        namespace["__reduce_ex__"] = reduce
    for name in {name for name, _ in sites}:
        if name == "forward" and SEQUENTIAL in sites:
            namespace[name] = _sequential_forward
        elif function := _fused_method(base, name, sites):
            namespace[name] = function
    return type(base)(base.__name__, (base,), namespace)  # type: ignore[misc]


@wraps(nn.Sequential.forward, assigned=("__name__",))  # TorchScript then reads the original"s source
def _sequential_forward(self: nn.Sequential, input: Any) -> Any:
    return run_in_order(self._modules.values(), input)


def _fused_method(base: type, name: str, sites: SiteKeys) -> FunctionType | None:
    try:
        method = Method(getattr(base, name))
    except (Unreadable, AttributeError):  # a pickle may be loaded where the class has changed; it then runs unfused
        return None
    syntax.rewrite(method.tree, lambda site: (name, site.key) in sites)
    return method.build()


def new_instance(base: type, sites: SiteKeys) -> Any:
    """An empty module. Pickles of fused models call this function by its name."""
    return object.__new__(fused_class(base, sites) if sites else base)


def can_be_copied(module: nn.Module) -> bool:
    """False if the copy would be tied to the original: by a compiler, a wrapper, or a closure over a module."""
    wrappers = (torch.jit.ScriptModule, nn.parallel.DistributedDataParallel)
    if isinstance(module, wrappers) or hasattr(module, "_get_fsdp_state"):
        return False
    return not any(_hides_module(value) for name, value in vars(module).items() if name not in _MODULE_STATE)


def _hides_module(value: Any, depth: int = 0) -> bool:
    """Whether the value is a function that holds a module where `carry` cannot replace it."""
    if isinstance(value, nn.Module):
        return depth > 0
    if isinstance(value, FunctionType):
        inner = [x for cell in value.__closure__ or () for x in gc.get_referents(cell)]
    elif isinstance(value, partial):
        inner = [value.func, *value.args, *value.keywords.values()]
    elif isinstance(value, MethodType) and depth:
        inner = [value.__self__]
    elif isinstance(value, ReferenceType):
        inner = [value()]
    else:
        return False
    return depth < 4 and any(_hides_module(x, depth + 1) for x in inner)


def fill_twins(twins: dict[int, tuple[nn.Module, nn.Module]]) -> None:
    """Gives each empty twin its original's attributes, with references to modules turned to their twins."""

    def carry(value: Any, always_copy: bool = False) -> Any:
        kind = type(value)
        if id(value) in twins:
            return twins[id(value)][1]
        if kind is MethodType and id(value.__self__) in twins:
            return MethodType(value.__func__, carry(value.__self__))
        if kind in (list, tuple, set, dict, OrderedDict):
            items = list(value.values() if isinstance(value, dict) else value)
            carried = [carry(item) for item in items]
            if always_copy or any(new is not old for new, old in zip(carried, items, strict=True)):
                return kind(zip(value, carried, strict=True) if isinstance(value, dict) else carried)
        return value

    for original, twin in twins.values():
        vars(twin).update({name: carry(value, name in _MODULE_STATE) for name, value in vars(original).items()})
