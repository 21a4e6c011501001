"""The ops on DTensors. Each rank runs the ordinary op on its shards, so autograd and the kernels see plain tensors.

A rule names the axes of each operand and of the result, as einsum does. For each axis of the device mesh one name is
chosen: operands that have it are sharded along it, and the others are replicated.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.utils._pytree import tree_map, tree_map_only

from .._core.registration import autocast_dtype
from . import reference as _definition
from .spec import Problem

Axis = int | str  # broadcast axes are numbered from the last
Axes = tuple[Axis, ...]
SUMMED = "k"


class Rule(NamedTuple):
    operands: dict[int, Axes]  # by position, those whose sharding is best kept first; the rest are replicated
    out: Axes


def _product_rule(arguments: Sequence[Any], weights: Sequence[int], terms: Sequence[int]) -> Rule:
    a, b = arguments[:2]
    rows = ("m",) if a.dim() > 1 else ()
    out = (*range(2 - max(a.dim(), b.dim()), 0), *rows, "n")
    operands: dict[int, Axes] = dict.fromkeys(weights, (*range(2 - b.dim(), 0), SUMMED, "n"))
    operands[0] = (*range(2 - a.dim(), 0), *rows, SUMMED)
    return Rule(operands | {i: out[len(out) - arguments[i].dim() :] for i in terms if arguments[i] is not None}, out)


def _grouped_rule(arguments: Sequence[Any]) -> Rule:
    """Only columns can be split: the offsets speak of all rows and all groups."""
    weight, bias = ("g", SUMMED, "n"), ("g", "n")
    operands = {1: weight, 4: weight, 3: bias}
    return Rule(
        {i: axes[-arguments[i].dim() :] for i, axes in operands.items() if arguments[i] is not None}, ("m", "n")
    )


def _elementwise_rule(arguments: Sequence[Any]) -> Rule:
    operands: dict[int, Axes] = {i: tuple(range(-x.dim(), 0)) for i, x in enumerate(arguments) if isinstance(x, Tensor)}
    return Rule(operands, max(operands.values(), key=len))


RULES: dict[str, Callable[[Sequence[Any]], Rule]] = {
    "fused_matmul": lambda arguments: _product_rule(arguments, weights=[1], terms=[2, 3, 4]),
    "matmul_gated_silu": lambda arguments: _product_rule(arguments, weights=[1, 2], terms=[]),
    "grouped_matmul": _grouped_rule,
    **dict.fromkeys(("tanh", "sigmoid", "add", "add.number"), _elementwise_rule),
}


def run_sharded(name: str, call: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """`call(*arguments)` for the op of that name. An op with no rule runs whole on every rank."""
    tensors = [x for x in arguments if isinstance(x, Tensor)]
    mesh = next(x for x in tensors if isinstance(x, DTensor)).device_mesh
    if not all(isinstance(x, DTensor) and x.device_mesh == mesh for x in tensors):
        raise TypeError(f"fusedops.{name}: when one tensor is a DTensor, all must be DTensors on one device mesh")
    # Checks the arguments as a whole, so that every rank raises the same error before any of them communicates.
    whole = call(*tree_map_only(Tensor, lambda x: _shape_only(x, autocast_dtype(x)), arguments))
    rule = RULES[name](arguments) if name in RULES else Rule({}, ())
    may_split = (*rule.out, SUMMED) if name == "fused_matmul" else rule.out
    split = [_axis_to_split(arguments, rule, mesh_axis, may_split) for mesh_axis in range(mesh.ndim)]

    shards = [
        _local_shard(x, rule.operands.get(index, ()), split) if isinstance(x, DTensor) else x
        for index, x in enumerate(arguments)
    ]
    placements = [Shard(rule.out.index(axis)) if axis in rule.out else Replicate() for axis in split]

    def assemble(local: Tensor, like: Tensor, placements: Sequence[Placement] = placements) -> DTensor:
        return DTensor.from_local(local, mesh, placements, shape=like.shape, stride=like.stride())

    if SUMMED not in split:
        return tree_map(assemble, call(*shards), whole)
    partial = [Partial() if axis == SUMMED else placement for axis, placement in zip(split, placements, strict=True)]
    problem = Problem._make(shards)
    z = assemble(call(*_product_alone(problem)), whole, partial).redistribute(mesh, placements).to_local()
    return assemble(_epilogue(z, problem).to(whole.dtype), whole)


def _shape_only(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=dtype or x.dtype, device="meta")


def _axis_to_split(arguments: Sequence[Any], rule: Rule, mesh_axis: int, may_split: Axes) -> Axis | None:
    for index, axes in rule.operands.items():
        x = arguments[index]
        placement = x.placements[mesh_axis]
        if type(placement) is Shard and axes[placement.dim] in may_split and x.shape[placement.dim] > 1:
            return axes[placement.dim]
    return None


def _local_shard(x: DTensor, axes: Axes, split: Sequence[Axis | None]) -> Tensor:
    placements: list[Placement] = []
    gradients: list[Placement] = []
    for axis in split:
        is_split = axis is not None and axis in axes and x.shape[axes.index(axis)] > 1
        placements.append(Shard(axes.index(axis)) if is_split else Replicate())
        # An operand that serves every shard of the result gets a part of its gradient from each.
        gradients.append(placements[-1] if is_split or axis in (None, SUMMED) else Partial())
    return x.redistribute(x.device_mesh, placements).to_local(grad_placements=gradients)


def _product_alone(problem: Problem) -> Problem:
    """The ranks' partial sums stay in float32, so that the result is still rounded once."""
    wide = torch.promote_types(problem.a.dtype, torch.float32)
    return problem._replace(bias=None, alpha=None, c=None, activation="none", out_dtype=wide)


def _epilogue(z: Tensor, problem: Problem) -> Tensor:
    z = z if problem.bias is None else z + problem.bias
    z = z if problem.c is None else z.add(problem.c, alpha=problem.beta)
    return _definition.activate(z, problem.activation, problem.alpha, problem.slope)
