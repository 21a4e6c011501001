"""The op behind a chain that one kernel takes: fusedops::fused_mlp, on a matrix x."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._core import compat
from .._core.autocast import cast_operand, cast_term
from .._core.checks import ACTIVATIONS
from .._core.registration import LIBRARY, define, needs_autograd
from .._matmul import native, transforms
from .._matmul.operator import product
from .._matmul.spec import NEEDS_PREACTIVATION, Problem
from .._native.backends import Kernel
from . import autograd
from .spec import SCHEMA, Layer, check, flatten, layers_of

KERNEL = Kernel("mlp", backends=("cuda",), optional=True)


def cast_for_autocast(x: Tensor, layers: Sequence[Layer]) -> tuple[Tensor, list[Layer]]:
    cast = [Layer(cast_operand(y.weight), cast_term(y.bias), cast_term(y.alpha), y.activation, y.slope) for y in layers]
    return cast_operand(x), cast


def _one_by_one(run: Callable[[Problem], Sequence[Any]], x: Tensor, caller: str, *fields: Any) -> tuple[Tensor, ...]:
    """What the op that keeps its results gives, from a function that gives a product's output and z."""
    layers = layers_of(fields)
    results: list[Tensor] = []
    check(caller, x, layers)
    for layer in layers:
        found = run(layer.problem(x, caller))
        results[:0] = found[: 2 if layer.activation in NEEDS_PREACTIVATION else 1]
        x = found[0]
    return tuple(results)


def chain_product(x: Tensor, layers: Sequence[Layer], caller: str) -> Tensor:
    """The registered op's result. Plain inference is spared its rules."""
    fields = flatten(layers)
    if compat.is_plain_eager(x, *fields) and not (compat.is_autocast_on() or needs_autograd(x, *fields)):
        return _compute(False, x, caller, layers)[0]
    return fused_mlp(x, caller, *fields)


def _compute(keep: bool, x: Tensor, caller: str, layers: Sequence[Layer]) -> tuple[Tensor, ...]:
    weights, biases, alphas, activations, slopes = zip(*layers, strict=True)
    codes = [ACTIVATIONS[name] for name in activations]
    allow_tf32 = x.dtype is torch.float32 and compat.allows_tf32("matmul")
    results = KERNEL.run(caller, x, x, weights, biases, alphas, codes, slopes, allow_tf32, keep)
    if results:
        return tuple(results)
    return _one_by_one(
        lambda problem: native.compute(problem, problem.needs_preactivation()), x, caller, *flatten(layers)
    )


def _fake(*arguments: Any) -> tuple[Tensor, ...]:
    return _one_by_one(lambda p: [p.a.new_empty(p.a.shape[0], p.b.shape[1]) for _ in range(2)], *arguments)


def _in_products(x: Tensor, caller: str, *fields: Any) -> Tensor:
    for layer in layers_of(fields):
        x = product(layer.problem(x, caller))
    return x


def _redirect(*_: Any) -> Any:
    """The chain has a backward pass of its own, and leaves other derivatives to its layers."""
    if compat.is_forward_ad_on() or compat.is_func_transforming():
        return lambda *arguments: [_in_products(*arguments)]
    return with_results


def _autocast(x: Tensor, caller: str, *fields: Any) -> tuple[Any, ...]:
    x, layers = cast_for_autocast(x, layers_of(fields))
    return x, caller, *flatten(layers)


_RULES: dict[str, Any] = {
    "setup_context": autograd.setup_context,
    "backward": autograd.backward,
    "autocast": _autocast,
    "flops": lambda x, _, *fields: sum(2 * x.shape[0] * layer.weight.numel() for layer in layers_of(fields)),
}

fused_mlp = define(
    f"fused_mlp{SCHEMA} -> Tensor",
    lambda x, caller, *fields: _compute(False, x, caller, layers_of(fields))[0],
    lambda *arguments: _fake(*arguments)[0],
    redirect=_redirect,
    standard=lambda *arguments: _one_by_one(transforms.in_standard_ops, *arguments)[0],
    **_RULES,
)
LIBRARY.impl("fused_mlp", _in_products, "FuncTorchBatchedDecomposition")  # vmap

# What training calls. Everything that the backward pass needs is a result, so that second derivatives reach it.
with_results = define(
    f"fused_mlp_with_results{SCHEMA} -> Tensor[]",
    lambda x, caller, *fields: _compute(True, x, caller, layers_of(fields)),
    _fake,
    standard=lambda *arguments: list(_one_by_one(transforms.in_standard_ops, *arguments)),
    **_RULES,
)
