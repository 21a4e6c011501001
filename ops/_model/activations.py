"""Which modules, functions and methods are activations that a kernel can apply."""

import ast
import math
from collections.abc import Mapping, Sequence
from functools import cache, partial
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._core.compat import is_watched, parameter
from .resolve import Resolver
from .source import Method, Unreadable
from .stand_in import original

# An activation's name, its tensor of slopes if it has one, and else its slope.
Epilogue = tuple[str, Tensor | None, float]

WRAPS = "_fusedops_wraps"  # on the stand-in for a thin wrapper: what read_wrapper found

_SIMPLE_MODULES = {nn.ReLU: "relu", nn.Sigmoid: "sigmoid", nn.Tanh: "tanh", nn.SiLU: "silu"}
ACTIVATION_MODULES = frozenset([*_SIMPLE_MODULES, nn.PReLU, nn.LeakyReLU, nn.GELU])
ACTIVATION_METHODS = {name + suffix: name for name in ("relu", "sigmoid", "tanh") for suffix in ("", "_")}
_FUNCTIONS = {
    **{getattr(torch, spelling): name for spelling, name in ACTIVATION_METHODS.items()},
    **{getattr(F, name): name for name in ("relu", "sigmoid", "tanh", "silu", "gelu", "leaky_relu", "prelu")},
    F.leaky_relu_: "leaky_relu",
}
_GELUS = {"none": "gelu", "tanh": "gelu_tanh"}
# As GPT-2 and its descendants spell it out.
_GELU_TANH = "0.5 * {x} * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * ({x} + 0.044715 * torch.pow({x}, 3.0))))"


def epilogue_of(activation: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] = {}) -> Epilogue | None:
    """What `activation(z, *args, **kwargs)` computes, if a kernel can. A string names a method of z."""
    if isinstance(activation, nn.Module):
        return None if args or kwargs or is_watched(activation) else _module_epilogue(activation)
    if isinstance(activation, partial):
        return None if activation.args else epilogue_of(activation.func, args, {**activation.keywords, **kwargs})
    if isinstance(activation, str):
        name = ACTIVATION_METHODS.get(activation)
    else:
        name = _FUNCTIONS.get(activation) if isinstance(activation, (FunctionType, BuiltinFunctionType)) else None
    if name is None or "out" in kwargs:
        return None
    if name == "gelu":
        return _gelu(kwargs.get("approximate", "none"))
    if name == "leaky_relu":
        return _leaky_relu(args[0] if args else kwargs.get("negative_slope", 0.01))
    if name == "prelu":
        alpha = args[0] if args else kwargs.get("weight")
        return None if alpha is None else ("prelu", alpha, 0.0)
    return name, None, 0.0


def _module_epilogue(module: Any) -> Epilogue | None:
    kind = original(type(module))
    if kind is nn.PReLU:
        return "prelu", parameter(module, "weight"), 0.0
    if kind is nn.LeakyReLU:
        return _leaky_relu(module.negative_slope)
    if kind is nn.GELU:
        return _gelu(module.approximate)
    if kind is type(module):
        return (_SIMPLE_MODULES[kind], None, 0.0) if kind in _SIMPLE_MODULES else None
    wrapped = getattr(type(module), WRAPS, None)
    return epilogue_of(getattr(module, wrapped)) if isinstance(wrapped, str) else wrapped


def _gelu(approximate: str) -> Epilogue | None:
    return (_GELUS[approximate], None, 0.0) if approximate in _GELUS else None


def _leaky_relu(slope: Any) -> Epilogue | None:
    return ("prelu", None, float(slope)) if isinstance(slope, (float, int)) else None


def constants(keywords: list[ast.keyword]) -> dict[str, Any]:
    """Those of a call's keyword arguments that are constants."""
    return {each.arg: each.value.value for each in keywords if each.arg and isinstance(each.value, ast.Constant)}


@cache
def read_wrapper(kind: Any) -> Epilogue | str | None:
    """For a module whose forward only applies an activation: that activation, or the attribute that holds it."""
    if kind.__call__ is not nn.Module.__call__ or not isinstance(kind.forward, FunctionType):
        return None
    try:
        method = Method(kind.forward)
    except Unreadable:
        return None
    tree = method.tree
    match [x.arg for x in tree.args.args], tree.body[ast.get_docstring(tree) is not None :]:
        case [owner, x], [ast.Return(value=ast.expr() as result)] if method.function is kind.forward:
            pass
        case _:
            return None
    if ast.unparse(result) == _GELU_TANH.format(x=x):
        names = method.variables()
        return _gelu("tanh") if names.get("torch") is torch and names.get("math") is math else None
    match result:
        case ast.Call(func=function, args=[ast.Name(id=argument)], keywords=keywords) if argument == x:
            options = constants(keywords)
        case _:
            return None
    match function:
        case ast.Attribute(value=ast.Name(id=holder), attr=attribute) if holder == owner:
            return None if keywords else attribute
    found = Resolver(method, None).values(function)
    return epilogue_of(found[0], (), options) if found and len(options) == len(keywords) else None
