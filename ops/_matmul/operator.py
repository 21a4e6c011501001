"""The op behind every dense product: fusedops::fused_matmul, whose arguments are the fields of a Problem."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._core import tf32 as _tf32
from .._core.registration import autocast_dtype, define
from .._native.backends import Kernel
from . import autograd as _gradients
from . import reference as _definition
from .accuracy import assert_accurate
from .cases import Case
from .spec import ACTIVATIONS, SCHEMA, Problem, check, empty_result
from .vmap import mapped_call


def _trial(device: torch.device) -> None:
    for dtype in (torch.float16, torch.bfloat16, torch.float32):
        for case in (Case(70, 72, 136, dtype), Case(33, 19, 45, dtype, b_layout="row", activation="sigmoid")):
            problem = case.build(device)
            assert_accurate(_compute(*problem), Problem._make(x.cpu() if torch.is_tensor(x) else x for x in problem))


KERNEL = Kernel("matmul", trial=_trial, shortcut="matmul_shortcut")


def _run(arguments: tuple[Any, ...], keep_preactivation: bool) -> tuple[Tensor, Any]:
    a, b, bias, alpha, c, activation, slope, scale, beta, out_dtype, transposed_out, tf32_switch, caller = arguments
    dtype = a.dtype
    # The binding makes its own cheap checks of the tensors; whatever it refuses is checked here below.
    if a.is_cuda is not KERNEL.shortcut_is_cuda or out_dtype is not None or activation not in ACTIVATIONS:
        check(Problem._make(arguments))
    allow_tf32 = dtype is torch.float32 and _tf32.allowed(tf32_switch)
    options = (slope, scale, beta, out_dtype is torch.float32, transposed_out, allow_tf32, keep_preactivation)
    try:
        results = KERNEL.run(caller, a, a, b, bias, alpha, c, ACTIVATIONS[activation], *options)
    except RuntimeError:
        check(Problem._make(arguments))
        raise
    if results is not None and results[0] is not None:
        return results
    problem = Problem._make(arguments)
    if a.is_cuda is KERNEL.shortcut_is_cuda:
        check(problem)
    if results is not None:
        raise ValueError(f"{caller}: every operand must have its storage and fewer than 64 axes")
    return _definition.fused_matmul(problem, keep_preactivation)


def _compute(*arguments: Any) -> Tensor:
    return _run(arguments, False)[0]


def _fake(*arguments: Any) -> Tensor:
    problem = Problem._make(arguments)
    return empty_result(problem.a, check(problem), problem.out_dtype, problem.transposed_out)


def cast_for_autocast(*arguments: Any) -> tuple[Any, ...]:
    """a and b take autocast's dtype. The other terms may stay float32, which costs no cast and loses nothing."""

    def cast(tensor: Tensor) -> Tensor:
        return tensor.to(autocast_dtype(tensor) or tensor.dtype)

    terms = [x if x is None or x.dtype == torch.float32 else cast(x) for x in arguments[2:5]]
    return cast(arguments[0]), cast(arguments[1]), *terms, *arguments[5:]


def _keep_preactivation(*arguments: Any) -> Tensor | None:
    return with_preactivation(*arguments)[0] if arguments[5] in _definition.NEEDS_PREACTIVATION else None


def _vmap(keeps_z: bool) -> Callable[..., Any]:
    return lambda info, axes, *arguments: mapped_call(fused_matmul, keeps_z, info.batch_size, axes, Problem(*arguments))


_RULES: dict[str, Any] = {
    "setup_context": _gradients.setup_context,
    "backward": _gradients.backward,
    "jvp": _gradients.jvp,
    "autocast": cast_for_autocast,
}
fused_matmul = define(
    f"fused_matmul{SCHEMA} -> Tensor", _compute, _fake, vmap=_vmap(False), redirect=_keep_preactivation, **_RULES
)

# What training calls when the gradient needs z. It is an output so that second derivatives can flow through it.
with_preactivation = define(
    f"fused_matmul_with_preactivation{SCHEMA} -> (Tensor, Tensor)",
    lambda *arguments: _run(arguments, True),
    lambda *arguments: (_fake(*arguments), _fake(*arguments)),
    vmap=_vmap(True),
    **_RULES,
)
