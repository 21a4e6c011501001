"""The subclasses that fused modules take, and the modules whose class must stay as it is."""

import dis
import inspect
from abc import ABCMeta
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import nn

from . import alone, merging, steps, syntax
from .activations import WRAPS, read_wrapper
from .source import Method, Unreadable, variant
from .stand_in import ALONE, SEQUENTIAL, WRAPPER, Sites, mark, original


@cache
def _metaclass(parent: Any) -> Any:
    class StandIn(parent):
        """Equal to the original, for `type(module) == nn.Linear` and for tables of classes."""

        def __eq__(cls, other: object) -> bool:
            return original(cls) is original(other)

        def __hash__(cls) -> int:
            return type.__hash__(original(cls))

    return StandIn


@cache
def fused_class(base: Any, sites: Sites) -> type:
    def reduce(self: nn.Module, protocol: int) -> Any:
        if type(self) is not kind:  # another library's subclass
            return object.__reduce_ex__(self, protocol)
        return new_instance, (base, sites), self.__getstate__()

    namespace: dict[str, Any] = {
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "__doc__": base.__doc__,
        "__slots__": (),
        syntax.RUN_PAIR: staticmethod(steps.run_pair),
        syntax.RUN_IN_ORDER: staticmethod(steps.run_in_order),
        syntax.RUN_STEPS: staticmethod(steps.run_steps),
    }
    if base.__reduce__ is object.__reduce__ and base.__reduce_ex__ is object.__reduce_ex__:
        namespace["__reduce_ex__"] = reduce
    if WRAPPER in sites:
        namespace[WRAPS] = read_wrapper(base)
    methods = {name: _fused_method(base, name, sites) for name, _ in sites - {WRAPPER}}
    namespace |= {name: method for name, method in methods.items() if method}
    kept = frozenset(site for site in sites if site == WRAPPER or methods[site[0]])
    parent: Any = type(base)
    kind = _metaclass(parent)(base.__name__, (nn.Module,), namespace)
    kind.__bases__ = (base,)  # only now, so that no __init_subclass__ registers it or sets it up afresh
    return mark(kind, kept)


def _fused_method(base: Any, name: str, sites: Sites) -> FunctionType | None:
    """None if the class has changed since a pickle named these sites: the method then runs as written."""
    if name == "forward" and SEQUENTIAL in sites:
        return variant(base.forward, steps.run_in_order) if base.forward is nn.Sequential.forward else None
    if name == "forward" and ALONE in sites:
        forward = {nn.Linear: alone.linear_alone, nn.PReLU: alone.prelu_alone}.get(base, alone.conv1d_alone)
        return variant(base.forward, forward)
    try:
        method = Method(getattr(base, name))
    except (Unreadable, AttributeError):
        return None
    syntax.rewrite(method.tree, lambda site: (name, site.key) in sites)
    merging.merge_runs(method.tree)
    return method.build()


def new_instance(base: type, sites: Sites) -> Any:
    """An empty module. Pickles of fused models call this function by its name."""
    return object.__new__(fused_class(base, sites) if sites else base)


def obstacle_to_subclassing(module: nn.Module) -> str | None:
    """Why a subclass might not behave as the module's class does."""
    kind = original(type(module))
    if isinstance(module, getattr(torch.jit, "ScriptModule", ())) or hasattr(module, "set_requires_gradient_sync"):
        return "is scripted or sharded"
    if isinstance(module, nn.modules.lazy.LazyModuleMixin):
        return "is lazy: fuse it after its first call"
    if isinstance(module, torch.fx.GraphModule):
        return "rewrites its own class"
    if type(kind) not in (type, ABCMeta) or kind.__basicsize__ != nn.Module.__basicsize__:
        return "has a metaclass or slots"
    return "looks at its own class" if any(map(_reads_own_class, map(code_of, functions_of(kind)))) else None


def functions_of(kind: type) -> Iterator[FunctionType]:
    """The methods and properties of a class that are not PyTorch's own."""
    for each in kind.__mro__:
        if not each.__module__.startswith("torch."):
            found = (value.fget if isinstance(value, property) else value for value in vars(each).values())
            yield from (value for value in found if isinstance(value, FunctionType))


def code_of(function: FunctionType) -> CodeType:
    return getattr(inspect.unwrap(function), "__code__", function.__code__)


def names_in(code: CodeType) -> set[str]:
    """The globals and attributes that a function names, with those of the functions inside it."""
    return set(code.co_names).union(*(names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def instructions_of(code: CodeType) -> Iterator[dis.Instruction]:
    """Those of a function, and of the functions inside it."""
    yield from (x for x in dis.get_instructions(code) if x.opname not in ("PRECALL", "PUSH_NULL", "EXTENDED_ARG"))
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from instructions_of(inner)


@cache
def _reads_own_class(code: CodeType) -> bool:
    """Whether a method uses `self.__class__` or `type(self)`, as in a call of super, for more than its name."""
    if not {"type", "__class__"} & names_in(code):
        return False
    words = [x.argval[-1] if isinstance(x.argval, tuple) and x.argval else x.argval for x in instructions_of(code)]
    for owner in code.co_varnames[: min(code.co_argcount, 1)]:
        for pattern in ([owner, "__class__"], ["type", owner, 1]):
            ends = (end for end in range(len(pattern), len(words)) if words[end - len(pattern) : end] == pattern)
            if any(words[end] not in ("__name__", "__qualname__") for end in ends):
                return True
    return False


@cache
def classes_compared_by_identity(kind: type) -> frozenset[str]:
    """The names after `is` in the class's methods, such as Linear in `type(layer) is nn.Linear`."""
    names = set()
    for code in map(code_of, functions_of(kind)):
        if {"type", "__class__"} & names_in(code):
            names |= {str(x.argval) for x, after in pairwise(instructions_of(code)) if after.opname == "IS_OP"}
    return frozenset(names)
