"""Runs a layer and the activation after it: as one kernel where that gives the same result, else as written.

The choice is made on every call, so a fused model follows hooks, adapters and other changes that come later.
"""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from .._matmul.spec import FLOAT_DTYPES
from .layers import Epilogue, convolution, is_watched, linear, parameter

LAYER_RANKS = {nn.Linear: 2, nn.Conv1d: 3, nn.Conv2d: 4}  # of an input whose channels are on axis 1
LAYER_TYPES: tuple[type[nn.Module], ...] = tuple(LAYER_RANKS)
CALLER = "fuse"

_SIMPLE_MODULES = {nn.ReLU: "relu", nn.Sigmoid: "sigmoid", nn.Tanh: "tanh", nn.SiLU: "silu"}
ACTIVATION_MODULES = frozenset([*_SIMPLE_MODULES, nn.PReLU, nn.LeakyReLU, nn.GELU])
ACTIVATION_METHODS = {name + suffix: name for name in ("relu", "sigmoid", "tanh") for suffix in ("", "_")}
ACTIVATION_FUNCTIONS = {
    **{getattr(torch, spelling): name for spelling, name in ACTIVATION_METHODS.items()},
    **{getattr(F, name): name for name in ("relu", "sigmoid", "tanh", "silu", "gelu", "leaky_relu", "prelu")},
    F.leaky_relu_: "leaky_relu",
}
_PLAIN_TENSORS = frozenset([Tensor, nn.Parameter, FakeTensor, FunctionalTensor])


def epilogue_of(activation: Any, *args: Any, **kwargs: Any) -> Epilogue | None:
    """What `activation(z, *args, **kwargs)` computes, if a kernel can. A string names a method of z."""
    kind = type(activation)
    if kind in ACTIVATION_MODULES:
        if args or kwargs or is_watched(activation):
            return None
        if kind is nn.PReLU:
            return "prelu", parameter(activation, "weight"), 0.0
        if kind is nn.LeakyReLU:
            return "prelu", None, float(activation.negative_slope)
        if kind is nn.GELU:
            return ("gelu", None, 0.0) if activation.approximate == "none" else None
        return _SIMPLE_MODULES[kind], None, 0.0
    name = (ACTIVATION_METHODS if kind is str else ACTIVATION_FUNCTIONS).get(activation)
    if name is None or "out" in kwargs or kwargs.get("approximate", "none") != "none":
        return None
    if name == "leaky_relu":
        slope = args[0] if args else kwargs.get("negative_slope", 0.01)
        return ("prelu", None, float(slope)) if isinstance(slope, float | int) else None
    if name == "prelu":
        alpha = args[0] if args else kwargs.get("weight")
        return None if alpha is None else ("prelu", alpha, 0.0)
    return name, None, 0.0


def layer_obstacle(layer: Any) -> str | None:
    """Why the layer is not a plain matrix product, if it is not."""
    kind = type(layer)
    if kind not in LAYER_RANKS:
        return "its class is a subclass, which may compute something else"
    if kind is not nn.Linear:
        if layer.kernel_size not in ((1,), (1, 1)):
            return "its kernel is not 1x1"
        if layer.stride != layer.kernel_size or layer.groups != 1 or any(layer._reversed_padding_repeated_twice):
            return "it has a stride, groups or padding"
    if is_watched(layer):
        return "it has hooks"
    weight = parameter(layer, "weight")
    if type(weight) not in _PLAIN_TENSORS or weight.dtype not in FLOAT_DTYPES or weight.layout != torch.strided:
        return "its weight is not a plain floating-point tensor"
    return None


def slopes_fit(alpha: Tensor, layer: Any, rank: int) -> bool:
    """Whether PReLU's slopes, which run along axis 1, are one for all or one for each of the layer's outputs."""
    if type(alpha) not in _PLAIN_TENSORS or alpha.dim() > 1:
        return False
    count = alpha.numel()
    return count == 1 or (rank == LAYER_RANKS[type(layer)] and count == parameter(layer, "weight").shape[0])


def run_pair(activation: Any, layer: Any, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    """activation(layer(x), *args, **kwargs)."""
    if type(x) in _PLAIN_TENSORS and x.layout == torch.strided and not x.is_nested and not layer_obstacle(layer):
        epilogue = epilogue_of(activation, *args, **kwargs)
        if epilogue and (epilogue[1] is None or slopes_fit(epilogue[1], layer, x.dim())):
            if type(layer) is nn.Linear:
                return linear(x, parameter(layer, "weight"), parameter(layer, "bias"), epilogue, CALLER)
            if 0 <= LAYER_RANKS[type(layer)] - x.dim() <= 1:
                return convolution(x, parameter(layer, "weight"), parameter(layer, "bias"), epilogue, CALLER)
    z = layer(x)
    return getattr(z, activation)(*args, **kwargs) if type(activation) is str else activation(z, *args, **kwargs)


def run_in_order(modules: Iterable[Any], x: Any) -> Any:
    """for module in modules: x = module(x)."""
    waiting = None
    for module in modules:
        if waiting is not None:
            layer, waiting = waiting, None
            if type(module) in ACTIVATION_MODULES:
                x = run_pair(module, layer, x)
                continue
            x = layer(x)
        if type(module) in LAYER_RANKS:
            waiting = module
        else:
            x = module(x)
    return x if waiting is None else waiting(x)
