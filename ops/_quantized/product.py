"""fusedops::quantized_matmul, the op behind every product whose b is a packed weight."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core import compat
from .._core.autocast import autocast_dtype, cast_operand
from .._core.checks import ACTIVATIONS, FLOAT_DTYPES, HALF_DTYPES, check_operand, check_out_dtype
from .._core.registration import define
from .._core.tensors import empty_result, rounded_product, wide_dtype
from .._matmul import transforms
from .._matmul.accuracy import assert_within, error_bound, reference
from .._matmul.autograd import NO_GRADIENTS, Forward
from .._matmul.cases import Case
from .._matmul.native import index_tensors
from .._matmul.operator import cast_terms, derivatives, product
from .._matmul.spec import PackedWeight, Problem, check, check_same_shape, check_types, name_of_b
from .._native.backends import SERVING, Kernel, explained, fall_back
from .._native.library import Unavailable
from .codes import dequantize, encode, round_to_fp8
from .packing import GROUP_SIZES, KINDS, matrix_shape, pack, packed_shapes


class QuantizedProblem(NamedTuple):
    """The op's arguments: those of a Problem, with packed weights for b and b_up. Each matrix has `n` columns."""

    a: Tensor
    codes: Tensor
    scales: Tensor
    bias: Tensor | None
    alpha: Tensor | None
    c: Tensor | None
    kind: str
    group_size: int
    n: int
    wants_weight_gradient: bool = False
    activation: str = "none"
    slope: float = 0.0
    scale: float = 1.0
    beta: float = 1.0
    out_dtype: torch.dtype | None = None
    caller: str = "matmul"
    up_codes: Tensor | None = None
    up_scales: Tensor | None = None
    offsets: Tensor | None = None
    row_index: Tensor | None = None

    def weight_shape(self) -> tuple[int, ...]:
        k = self.a.shape[-1] if self.a.dim() else 0
        return (k, self.n) if self.offsets is None else (self.offsets.numel(), k, self.n)

    def with_weights(self, make: Callable[[Tensor, Any], Any]) -> Problem:
        """With make(codes, scales) for each packed weight."""
        shared = {name: getattr(self, name) for name in _SHARED_FIELDS}
        b_up = None if self.up_codes is None else make(self.up_codes, self.up_scales)
        return Problem(b=make(self.codes, self.scales), b_up=b_up, tf32_switch="off", **shared)

    def dequantized(self, dtype: torch.dtype) -> Problem:
        form = (self.kind, self.group_size, self.weight_shape())
        return self.with_weights(lambda codes, scales: dequantize(codes, scales, *form).to(dtype))

    def dense(self) -> Problem:
        """The same product on the values that the codes stand for."""
        if self.kind != "fp8":
            return self.dequantized(self.a.dtype)
        wide = wide_dtype(self.a.dtype)
        problem = self.dequantized(wide)._replace(a=round_to_fp8(self.a), out_dtype=None)
        return problem.map(lambda x: x.to(wide) if x.is_floating_point() else x)


_SHARED_FIELDS = tuple(name for name in QuantizedProblem._fields if name in Problem._fields)


def multiply(problem: Any) -> Tensor:
    """A Problem whose b or b_up is a QuantizedWeight."""
    b, b_up, offsets = problem.b, problem.b_up, problem.offsets
    check_types(problem)
    weight = {}
    if b_up is not None:
        if offsets is None and not (isinstance(b, PackedWeight) and isinstance(b_up, PackedWeight)):
            raise TypeError(f"{problem.caller}: b_gate and b_up must both be quantised or both be tensors")
        check_same_shape(problem)
        if _format_of(b) != _format_of(b_up):
            return _in_two_products(problem)
        weight["up_codes"], weight["up_scales"] = b_up.forward()
    _check_weight(problem)
    weight["codes"], weight["scales"] = b.forward()
    weight.update(kind=b.kind, group_size=b.group_size or 0, n=b.shape[-1])
    wants_gradient = b.requires_grad or (b_up is not None and b_up.requires_grad)
    shared = {name: getattr(problem, name) for name in _SHARED_FIELDS}
    return quantized_matmul(*QuantizedProblem(wants_weight_gradient=wants_gradient, **weight, **shared))


def bypass(
    b: Any, op: str, a: Any, bias: Any, alpha: Any, activation: str, out_dtype: Any, slope: float
) -> Tensor | None:
    """As for a dense b."""
    if not compat.needs_no_dispatch(KERNEL.shortcut_is_cuda, a, None, bias, alpha):
        return None
    (codes, scales), shape, dtype = b.forward(), b.shape, a.dtype
    if scales.requires_grad or a.shape[-1:] != shape[:-1] or out_dtype not in (None, dtype, torch.float32):
        return None
    if codes.is_meta or (dtype is not scales.dtype and dtype is not b.dtype):
        return None
    weight = (codes, scales, KINDS.index(b.kind), b.group_size or 0, shape[1])
    shortcut = KERNEL.shortcuts["quantized_matmul"]
    try:
        if bias is None and activation == "none" and out_dtype is None:
            return shortcut(a, *weight)
        return shortcut(a, *weight, bias, ACTIVATIONS[activation], out_dtype is torch.float32, alpha, slope)
    except RuntimeError as error:
        raise explained(error, op, a.device) from None


def _format_of(b: Any) -> tuple[Any, ...] | None:
    return (b.kind, b.group_size, b.dtype) if isinstance(b, PackedWeight) else None  # type: ignore[has-type]


def _in_two_products(problem: Problem) -> Tensor:
    dtype = autocast_dtype(problem.a) or problem.a.dtype
    check_out_dtype(problem.caller, dtype, problem.out_dtype)
    parts = problem.linear_part()._replace(activation=problem.activation), problem.up_part()
    gate, up = (multiply(part) if isinstance(part.b, PackedWeight) else product(part) for part in parts)
    return rounded_product(gate, up, problem.out_dtype or dtype)


def _check_weight(problem: Any) -> None:
    """What the op cannot tell from the codes."""
    op, a, b, offsets, name = problem.caller, problem.a, problem.b, problem.offsets, name_of_b(problem)
    if len(b.shape) != (2 if offsets is None else 3):
        expected = "[K, N]" if offsets is None else "[G, K, N]"
        raise ValueError(f"{op}: a quantised {name} must have shape {expected}, got {list(b.shape)}")
    if isinstance(a, torch.fx.Proxy):
        return
    if a.dim() > 0 and a.shape[-1] != b.shape[-2]:
        expected = f"{a.shape[-1]} rows to match a of shape {list(a.shape)}"
        raise ValueError(f"{op}: {name} must have {expected}, got {list(b.shape)}")
    if offsets is not None and offsets.shape != b.shape[:1]:
        expected = f"shape [{b.shape[0]}], one end for each matrix of b"
        raise ValueError(f"{op}: offsets must have {expected}, got {list(offsets.shape)}")
    if a.dtype != b.dtype and not autocast_dtype(a):
        raise TypeError(f"{op}: {name} must have dtype {a.dtype} like a, got {b.dtype}; use {name}.to({a.dtype})")


def _check(problem: QuantizedProblem) -> tuple[int, ...]:
    op, a, kind, group_size = problem.caller, problem.a, problem.kind, problem.group_size
    sizes = problem.weight_shape()
    stand_in = torch.empty_strided(sizes, (0,) * len(sizes), dtype=a.dtype, device=a.device)
    shape = check(problem.with_weights(lambda *_: stand_in))
    is_known = kind in KINDS and group_size in (0, *GROUP_SIZES)
    weights: list[Any] = [("b", problem.codes, problem.scales), ("b_up", problem.up_codes, problem.up_scales)]
    for name, codes, scales in weights[: 1 if problem.up_codes is None else 2]:
        check_operand(op, name, codes, (torch.uint8,), a.device)
        check_operand(op, name, scales, (torch.int32,) if kind == "fp8" else FLOAT_DTYPES, a.device)
        if not is_known or (codes.shape, scales.shape) != packed_shapes(kind, group_size, *matrix_shape(sizes)):
            raise ValueError(f"{op}: {name}'s codes and scales are not those of a packed {kind} weight {list(sizes)}")
    return shape


def _is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) == (9, 0)


def _trial(device: torch.device) -> None:
    a, b, bias, alpha = Case(20, 72, 200, torch.bfloat16).build(device)[:4]
    for kind in KINDS:
        codes, scales = pack(kind, 128, *encode(b, kind, 128))
        problem = QuantizedProblem(a, codes, scales, bias, alpha, None, kind, 128, 72, activation="prelu")
        expected = reference(dense := problem.dense())
        # The fp8 tensor cores keep only about 14 bits of a group's sum, and so get TF32's allowance of 2^-9.
        bound = error_bound(dense, expected, tf32=kind == "fp8")
        assert_within(_compute(problem) if _is_hopper(device) else product(dense), expected, bound)


class _HopperKernel(Kernel):
    def _prepare(self, device: torch.device) -> Callable[..., Any] | None:
        if SERVING.get(device.type) is SERVING["cuda"] and not torch.version.hip and not _is_hopper(device):
            raise Unavailable("the kernels for quantised weights need a Hopper card (compute capability 9.0)")
        return super()._prepare(device)


KERNEL = _HopperKernel("quantized_matmul", backends=("cuda",), trial=_trial, shortcuts=["quantized_matmul"])


def _compute(problem: QuantizedProblem) -> Tensor:
    op, a, c = problem.caller, problem.a, problem.c
    # The binding makes its own cheap checks of the tensors; whatever it refuses is checked here below.
    is_named_right = problem.kind in KINDS and problem.activation in ACTIVATIONS
    is_plain = c is None and problem.offsets is None and problem.row_index is None
    if not is_plain or problem.out_dtype not in (None, torch.float32) or not is_named_right:
        shape = _check(problem)
        c = None if c is None or problem.beta == 0 else c.expand(shape)
    has_kernel = a.dtype in HALF_DTYPES and problem.scales.dtype in (a.dtype, torch.int32)
    if has_kernel:
        tensors = (a, problem.codes, problem.scales, problem.bias, problem.alpha, c)
        weight = (KINDS.index(problem.kind), problem.group_size, problem.n)
        epilogue = (ACTIVATIONS[problem.activation], problem.slope, problem.scale, problem.beta)
        rest = (problem.out_dtype is torch.float32, problem.up_codes, problem.up_scales, *index_tensors(problem))
        # For sparse tensors and those on other devices the dispatcher has no kernel, and the check has the words.
        with suppress(NotImplementedError):
            if (out := KERNEL.run(op, a, *tensors, *weight, *epilogue, *rest)) is not None:
                return out
    _check(problem)
    if not has_kernel and a.dtype != torch.float64 and a.device.type in SERVING:
        fall_back(op, "the kernels for quantised weights take float16 and bfloat16; cast a and b to one of those")
    return product(problem.dense()).to(problem.out_dtype or a.dtype)


def _fake(problem: QuantizedProblem) -> Tensor:
    return empty_result(problem.a, _check(problem), problem.out_dtype, False)


def _autocast(problem: QuantizedProblem) -> QuantizedProblem:
    terms = cast_terms(problem)
    # Scales may be too small for float16. Left as they are, they have the weight dequantised first.
    if autocast_dtype(problem.scales) != torch.float16:
        terms.update(scales=cast_operand(problem.scales), up_scales=cast_operand(problem.up_scales))
    return problem._replace(a=cast_operand(problem.a), **terms)


def _setup_context(ctx: Any, arguments: tuple[Any, ...], out: Tensor) -> None:
    ctx.save_for_backward(*arguments[:6], *arguments[-4:])
    ctx.options = arguments[6:-4]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Gradients pass straight through fp8's rounding of a. Nothing large is kept, so z is computed again."""
    tensors = ctx.saved_tensors
    problem, needs = QuantizedProblem(*tensors[:6], *ctx.options, *tensors[6:]), QuantizedProblem(*ctx.needs_input_grad)
    if problem.wants_weight_gradient or needs.scales or needs.up_scales:
        raise RuntimeError(
            f"{problem.caller}: a quantised weight has no gradient, but b was made from a tensor that requires one. To "
            "train only the rest of the model, quantise b.detach() or call b.requires_grad_(False)"
        )
    wanted = NO_GRADIENTS._replace(a=needs.a, bias=needs.bias, alpha=needs.alpha, c=needs.c)
    with compat.autocast_off():
        dense = problem.dequantized(problem.a.dtype) if needs.a else problem.with_weights(lambda codes, _: codes)
        linear = problem._replace(alpha=None, activation="none", up_codes=None, up_scales=None)
        again = [linear] if dense.needs_preactivation() else [] if problem.activation == "none" else [problem]
        if problem.up_codes is not None:
            again.append(linear._replace(codes=problem.up_codes, scales=problem.up_scales, bias=None))  # type: ignore[arg-type]
        kept = [quantized_matmul(*part) for part in again]
    forward = Forward(dense, kept, *Forward.describe(problem.a, problem.codes, problem.bias, problem.c))
    found = derivatives.gradients(forward, wanted, grad)
    return tuple(getattr(found, name, None) for name in QuantizedProblem._fields[: len(ctx.needs_input_grad)])


def _in_standard_ops(problem: QuantizedProblem) -> Tensor:
    return transforms.in_standard_ops(problem.dense())[0].to(problem.out_dtype or problem.a.dtype)


quantized_matmul = define(
    "quantized_matmul(Tensor a, Tensor codes, Tensor scales, Tensor? bias, Tensor? alpha, Tensor? c, str kind, "
    "int group_size, int n, bool wants_weight_gradient, str activation, float slope, float scale, float beta, "
    "ScalarType? out_dtype, str caller, Tensor? up_codes=None, Tensor? up_scales=None, Tensor? offsets=None, "
    "Tensor? row_index=None) -> Tensor",
    _compute,
    _fake,
    spec=QuantizedProblem,
    setup_context=_setup_context,
    backward=_backward,
    autocast=_autocast,
    standard=_in_standard_ops,
    flops=lambda problem: 2 * math.prod(_check(problem)) * problem.a.shape[-1] * (1 + (problem.up_codes is not None)),
)
