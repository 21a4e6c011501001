"""The ops on DTensors. Each rank runs the ordinary op on its shards, so autograd and the kernels see plain tensors.

A rule names the axes of each operand and of the result, as einsum does. For each axis of the device mesh one name is
chosen: operands that have it are sharded along it, and the others are replicated.

torch.distributed.tensor is slow to import, and so is left until a DTensor arrives.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .autocast import autocast_dtype
from .compat import Function

Axis = int | str  # broadcast axes are numbered from the last
Axes = tuple[Axis, ...]
SUMMED = "k"


class Rule(NamedTuple):
    operands: dict[int, Axes]  # by position, those whose sharding is best kept first; the rest are replicated
    out: Axes
    # If the summed axis may be split: maps a function that sums over the ranks, then the shards, to the rank's result.
    with_split_sum: Function | None = None


def elementwise_rule(*arguments: Any) -> Rule:
    operands: dict[int, Axes] = {i: tuple(range(-x.dim(), 0)) for i, x in enumerate(arguments) if isinstance(x, Tensor)}
    return Rule(operands, max(operands.values(), key=len))


def has_dtensor(arguments: Sequence[Any]) -> bool:
    return any(type(argument).__name__ == "DTensor" for argument in arguments)


def run_sharded(name: str, call: Function, make_rule: Function | None, arguments: Sequence[Any]) -> Any:
    """`call(*arguments)` for the op of that name."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    tensors = [x for x in arguments if isinstance(x, Tensor)]
    mesh = next(x for x in tensors if isinstance(x, DTensor)).device_mesh
    if not all(isinstance(x, DTensor) and x.device_mesh == mesh for x in tensors):
        raise TypeError(f"fusedops.{name}: when one tensor is a DTensor, all must be DTensors on one device mesh")
    # Checks the arguments as a whole, so that every rank raises the same error before any of them communicates.
    whole = call(*(_shape_only(x) if isinstance(x, Tensor) else x for x in arguments))
    rule = make_rule(*arguments) if make_rule else Rule({}, ())
    split = [_axis_to_split(arguments, rule, mesh_axis) for mesh_axis in range(mesh.ndim)]
    shards = [
        _local_shard(x, rule.operands.get(index, ()), split) if isinstance(x, Tensor) else x
        for index, x in enumerate(arguments)
    ]
    placements = [Shard(rule.out.index(axis)) if axis in rule.out else Replicate() for axis in split]

    def assemble(local: Any, like: Any, placements: Sequence[Any] = placements) -> Any:
        if not isinstance(local, Tensor):
            return local and tuple(map(assemble, local, like))
        return DTensor.from_local(local, mesh, placements, shape=like.shape, stride=like.stride())

    def sum_over_ranks(part: Tensor) -> Tensor:
        partial = [Partial() if axis == SUMMED else each for axis, each in zip(split, placements, strict=True)]
        return assemble(part, whole, partial).redistribute(mesh, placements).to_local()

    if rule.with_split_sum and SUMMED in split:
        return assemble(rule.with_split_sum(sum_over_ranks, *shards).to(whole.dtype), whole)
    return assemble(call(*shards), whole)


def _shape_only(x: Tensor) -> Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=autocast_dtype(x) or x.dtype, device="meta")


def _axis_to_split(arguments: Sequence[Any], rule: Rule, mesh_axis: int) -> Axis | None:
    from torch.distributed.tensor import Shard

    may_split = (*rule.out, SUMMED) if rule.with_split_sum else rule.out
    for index, axes in rule.operands.items():
        x = arguments[index]
        placement = x.placements[mesh_axis]
        if type(placement) is Shard and axes[placement.dim] in may_split and x.shape[placement.dim] > 1:
            return axes[placement.dim]
    return None


def _local_shard(x: Any, axes: Axes, split: Sequence[Axis | None]) -> Tensor:
    from torch.distributed.tensor import Partial, Replicate, Shard

    placements: list[Any] = []
    gradients: list[Any] = []
    for axis in split:
        is_split = axis is not None and axis in axes and x.shape[axes.index(axis)] > 1
        placements.append(Shard(axes.index(axis)) if is_split else Replicate())
        # An operand that serves every shard of the result gets a part of its gradient from each.
        gradients.append(placements[-1] if is_split or axis in (None, SUMMED) else Partial())
    return x.redistribute(x.device_mesh, placements).to_local(grad_placements=gradients)
