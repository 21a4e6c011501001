"""The op behind every product: fusedops::fused_matmul, whose arguments are the fields of a Problem."""

import math
from typing import Any

from torch import Tensor

from .._core.autocast import cast_operand, cast_term
from .._core.compat import is_plain_eager
from .._core.registration import define
from .._core.tensors import empty_result
from . import native, transforms
from .autograd import Derivatives, setup_context
from .spec import SCHEMA, Problem, check


def product(problem: Problem) -> Tensor:
    return fused_matmul.eager(problem) if is_plain_eager(*problem) else fused_matmul(*problem)


def cast_for_autocast(problem: Problem) -> Problem:
    operands = {name: cast_operand(getattr(problem, name)) for name in ("a", "b", "b_up")}
    return problem._replace(**operands, **cast_terms(problem))


def cast_terms(problem: Any) -> dict[str, Any]:
    return {name: cast_term(getattr(problem, name)) for name in ("bias", "alpha", "c")}


def _fake(problem: Problem) -> Tensor:
    return empty_result(problem.a, check(problem), problem.out_dtype, problem.transposed_out)


def _flops(problem: Problem) -> int:
    return 2 * math.prod(check(problem)) * problem.a.shape[-1] * (1 if problem.b_up is None else 2)


def _mapped(info: Any, axes: Any, arguments: Any, keep: bool) -> list[Tensor]:
    return transforms.mapped(product, info.batch_size, Problem(*axes), Problem(*arguments), keep)


def _compute_and_keep(problem: Problem) -> tuple[Tensor, ...]:
    results = native.compute(problem, True)
    return results[:2] if problem.b_up is None else results


derivatives = Derivatives(product, lambda *arguments: grouped_outer(*arguments))
_RULES: dict[str, Any] = {
    "spec": Problem,
    "setup_context": setup_context,
    "backward": derivatives.backward,
    "jvp": derivatives.jvp,
    "autocast": cast_for_autocast,
    "flops": _flops,
}

fused_matmul = define(
    f"fused_matmul{SCHEMA} -> Tensor",
    lambda problem: native.compute(problem)[0],
    _fake,
    redirect=lambda problem: with_preactivation if problem.needs_preactivation() else None,
    vmap=lambda info, axes, *arguments: (_mapped(info, axes, arguments, keep=False)[0], 0),
    sharding=lambda problem: transforms.sharding_rule(product, problem),
    standard=lambda problem: transforms.in_standard_ops(problem)[0],
    **_RULES,
)

# What training calls when the gradient needs z. That, and a @ b_up, are results so that second derivatives reach them.
with_preactivation: Any = define(
    f"fused_matmul_with_preactivation{SCHEMA} -> Tensor[]",
    _compute_and_keep,
    lambda problem: [_fake(problem) for _ in range(2 if problem.b_up is None else 3)],
    vmap=lambda info, axes, *arguments: (_mapped(info, axes, arguments, keep=True), 0),
    standard=transforms.in_standard_ops,
    **_RULES,
)

# The gradient of a grouped product's weights: left.t() @ right over each group's rows.
grouped_outer: Any = define(
    "grouped_outer(Tensor left, Tensor right, Tensor offsets, ScalarType? out_dtype) -> Tensor",
    native.compute_outer,
    lambda left, right, offsets, dtype: left.new_empty(offsets.shape[0], left.shape[1], right.shape[1], dtype=dtype),
    setup_context=derivatives.outer_setup_context,
    jvp=derivatives.outer_jvp,
    backward=derivatives.outer_backward,
    flops=lambda left, right, *_: 2 * left.numel() * right.shape[1],
)
