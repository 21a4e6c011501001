"""torch.vmap over the fused product: the mapped axis becomes one more batch axis of a single call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .reference import activate, widen
from .spec import Problem, check


def mapped_call(run: Callable[..., Any], keeps_z: bool, size: int, axes: Any, problem: Problem) -> tuple[Any, Any]:
    """`run` is fused_matmul; `axes` has each argument's mapped axis. Returns what register_vmap expects."""
    mapped = [axis is not None for axis in axes[:5]]
    tensors: Any = problem[:5]
    tensors = [x if axis is None else x.movedim(axis, 0) for x, axis in zip(tensors, axes, strict=False)]
    samples = [x.new_empty(()).expand(x.shape[1:]) if flag else x for x, flag in zip(tensors, mapped, strict=True)]
    rank = len(check(Problem._make([*samples, *problem[5:]])))

    # A vector a meets a batched b as a matrix of one row.
    adds_row = samples[0].dim() == 1 and (mapped[1] or samples[1].dim() > 2)
    if adds_row:
        rank += 1
        tensors[0] = tensors[0].unsqueeze(-2)
        if samples[4] is not None and samples[4].dim() > 0:
            tensors[4] = tensors[4].unsqueeze(-2)
    if not (mapped[0] or mapped[1]):
        tensors[0], mapped[0] = tensors[0].expand(size, *tensors[0].shape), True
    a, b, bias, alpha, c = (_with_rank(x, rank + 1) if flag else x for x, flag in zip(tensors, mapped, strict=True))

    whole = problem._replace(a=a, b=b, bias=bias, alpha=alpha, c=c)
    if mapped[2]:  # the kernels take one bias, but any c
        whole = whole._replace(bias=None, c=bias if c is None else widen(bias) + problem.beta * widen(c), beta=1.0)
    if mapped[3] or keeps_z:  # they take one set of slopes too
        wide = torch.promote_types(a.dtype, torch.float32)
        z = run(*whole._replace(alpha=None, activation="none", out_dtype=wide))
        results = [
            x.to(problem.out_dtype or a.dtype) for x in (activate(z, problem.activation, alpha, problem.slope), z)
        ]
    else:
        results = [run(*whole)]
    if adds_row:
        results = [x.squeeze(-2) for x in results]
    return (tuple(results), (0, 0)) if keeps_z else (results[0], 0)


def _with_rank(tensor: Tensor, rank: int) -> Tensor:
    """Inserts axes of one element after the mapped one."""
    return tensor[(slice(None), *[None] * (rank - tensor.dim()))]
