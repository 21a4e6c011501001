"""A product under torch.vmap, on DTensors, and in standard ops."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.activations import activate
from .._core.compat import Function
from .._core.sharding import SUMMED, Axes, Rule
from .._core.tensors import widen, with_rank
from . import groups, reference
from .spec import Problem, check


def mapped(product: Function, size: int, axes: Any, problem: Problem, keep: bool) -> list[Tensor]:
    """The results that `reference.evaluate` lists, with a mapped axis first. `axes` has each tensor's."""
    pairs = [
        (x, None) if not isinstance(x, Tensor) or axis is None else (x.movedim(axis, 0), 0)
        for x, axis in zip(problem, axes, strict=True)
    ]
    problem, axes = (Problem(*column) for column in zip(*pairs, strict=True))
    check(_sample(problem, axes))
    # The kernels take one set of slopes, and a gated product is mapped as its two parts.
    if not keep and axes.alpha is None and problem.b_up is None:
        return [_mapped_product(product, size, axes, problem)]
    products = [_mapped_product(product, size, axes._replace(alpha=None, b_up=None), problem.linear_part())]
    if problem.b_up is not None:
        up_axes = axes._replace(b=axes.b_up, bias=None, b_up=None)
        products.append(_mapped_product(product, size, up_axes, problem.up_part()))
    alpha: Any = problem.alpha
    alpha = alpha if axes.alpha is None else with_rank(alpha, products[0].dim())
    out = activate(products[0], problem.activation, alpha, problem.slope)
    out = out if problem.b_up is None else out * products[1]  # rows without a group need no mask: they are 0 here too
    return [x.to(problem.out_dtype or problem.a.dtype) for x in ([out, *products] if keep else [out])]


def _sample(problem: Problem, axes: Problem) -> Problem:
    """A problem with the shapes of one sample."""
    pairs: Any = zip(problem, axes, strict=True)
    return Problem(*(x if axis is None else x.new_empty(()).expand(x.shape[1:]) for x, axis in pairs))


def _mapped_product(product: Function, size: int, axes: Problem, problem: Any) -> Tensor:
    """The mapped axis becomes one more batch axis of a single call; a grouped product has none, and so loops."""
    if problem.offsets is not None:
        pairs = list(zip(problem, axes, strict=True))
        return torch.stack([product(Problem(*(x if axis is None else x[i] for x, axis in pairs))) for i in range(size)])
    sample = _sample(problem, axes)
    a, b, bias, c = problem.a, problem.b, problem.bias, problem.c
    # A vector a meets a batched b as a matrix of one row.
    adds_row = sample.a.dim() == 1 and (axes.b is not None or b.dim() > 2)
    if adds_row:
        a, c = a.unsqueeze(-2), c.unsqueeze(-2) if sample.c is not None and sample.c.dim() > 0 else c
    rank = len(check(sample)) + adds_row + 1
    if axes.a is not None or axes.b is None:
        a = with_rank(a.expand(size, *a.shape) if axes.a is None else a, rank)
    b, c = b if axes.b is None else with_rank(b, rank), c if axes.c is None else with_rank(c, rank)
    whole = problem._replace(a=a, b=b, c=c)
    if axes.bias is not None:  # the kernels take one bias, but any c
        terms = with_rank(bias, rank)
        terms = terms if c is None or problem.beta == 0 else widen(terms) + problem.beta * widen(c)
        whole = whole._replace(bias=None, c=terms, beta=1.0)
    return product(whole).squeeze(-2) if adds_row else product(whole)


def sharding_rule(product: Function, problem: Problem) -> Rule:
    def with_split_sum(sum_over_ranks: Function, *shards: Any) -> Tensor:
        """The ranks' partial sums stay in float32, so that the result is still rounded once."""
        local = Problem(*shards)
        bare = local.linear_part()._replace(bias=None, c=None, scale=1.0)
        z = reference.add_terms(local, sum_over_ranks(product(bare)))
        return activate(z, local.activation, local.alpha, local.slope)

    a, b = problem.a, problem.b
    if problem.offsets is None:
        rows = ("m",) if a.dim() > 1 else ()
        out: Axes = (*range(2 - max(a.dim(), b.dim()), 0), *rows, "n")
        weight = (*range(2 - b.dim(), 0), SUMMED, "n")
        names = {"b": weight, "b_up": weight, "a": (*range(2 - a.dim(), 0), *rows, SUMMED)}
        names |= dict.fromkeys(("bias", "alpha", "c"), out)
    else:  # only columns can be split: the offsets speak of all rows and all groups
        out, names = ("m", "n"), {"b": ("g", SUMMED, "n"), "b_up": ("g", SUMMED, "n"), "bias": ("g", "n")}
    operands = {
        Problem._fields.index(name): axes[len(axes) - tensor.dim() :]
        for name, axes in names.items()
        if (tensor := getattr(problem, name)) is not None
    }
    return Rule(operands, out, with_split_sum if problem.offsets is None and problem.b_up is None else None)


def in_standard_ops(problem: Problem) -> list[Tensor]:
    """The results that `reference.evaluate` keeps, in ops that other runtimes know, each of which rounds."""
    dtype = problem.out_dtype or problem.a.dtype
    problem = problem.map(lambda x: x.to(dtype) if x.is_floating_point() else x)

    def preactivation(part: Problem) -> Tensor:
        if part.offsets is None:
            z = reference.add_terms(part, part.a @ part.b)
            return z.mT.contiguous().mT if part.transposed_out else z  # later views rely on the strides
        rows = groups.gather(part.a, part.row_index)
        return reference.add_terms(part, groups.product_by_tiles(torch.matmul, rows, part.b, part.offsets))

    z, ups = preactivation(problem), [] if problem.b_up is None else [preactivation(problem.up_part())]
    if problem.activation == "prelu" and problem.alpha is not None:
        activated = torch.where(z > 0, z, z * problem.alpha)
    elif problem.activation == "gelu":
        activated = F.gelu(z)
    else:
        activated = activate(z, problem.activation, None, problem.slope)
    return [reference.finish(problem, activated, *ups), z, *ups]
