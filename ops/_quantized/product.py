"""fusedops::quantized_matmul, the op behind every product whose b is a packed weight."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled
from torch.compiler import is_dynamo_compiling

from .._core.registration import autocast_dtype, define, needs_autograd
from .._matmul import reference as _definition
from .._matmul.accuracy import assert_within, error_bound, reference
from .._matmul.cases import Case
from .._matmul.epilogue_backward import epilogue_gradients
from .._matmul.operator import fused_matmul
from .._matmul.spec import ACTIVATIONS, HALF_DTYPES, Problem, check, check_operand, empty_result
from .._native.backends import SERVING, Kernel, Unavailable, fall_back
from .codes import round_to_fp8
from .packing import KINDS, packed_shapes
from .weight import GROUP_SIZES, QuantizedWeight, dequantize, quantize


class QuantizedProblem(NamedTuple):
    """The op's arguments: those of a Problem, with a packed weight of `n` columns for b."""

    a: Tensor
    codes: Tensor
    scales: Tensor
    bias: Tensor | None
    alpha: Tensor | None
    c: Tensor | None
    kind: str
    group_size: int
    n: int
    wants_weight_gradient: bool
    activation: str
    slope: float
    scale: float
    beta: float
    out_dtype: torch.dtype | None
    caller: str

    def dequantized(self) -> Tensor:
        return dequantize(self.codes, self.scales, self.kind, self.group_size, self.a.shape[-1], self.n)

    def with_operands(self, a: Tensor, b: Tensor) -> Problem:
        return Problem._make([a, b, *self[3:6], *self[10:15], False, "off", self.caller])

    def dense(self) -> Problem:
        """The same product on the values that the codes stand for."""
        a, b = self.a, self.dequantized()
        if self.kind != "fp8":
            return self.with_operands(a, b)
        wide = torch.promote_types(a.dtype, torch.float32)
        a, b = round_to_fp8(a).to(wide), b.to(wide)
        bias, alpha, c = (None if term is None else term.to(wide) for term in self[3:6])
        return self._replace(bias=bias, alpha=alpha, c=c, out_dtype=None).with_operands(a, b)


def product(op: str, a: Tensor, b: QuantizedWeight, terms: tuple[Any, Any, Any], *options: Any) -> Tensor:
    """`terms` are bias, alpha and c; `options` are activation, slope, scale, beta and out_dtype."""
    if (out := _shortcut(a, b, *terms, *options)) is not None:
        return out
    check_weight(op, "b", a, b)
    if len(b.shape) != 2:
        raise ValueError(f"{op}: a quantised b must have shape [K, N], got {list(b.shape)}")
    buffers: Any = b._buffers  # a module's attributes are slow to find
    weight = (b.kind, b.group_size or 0, b.shape[1], b.requires_grad)
    return quantized_matmul(a, buffers["codes"], buffers["scales"], *terms, *weight, *options, op)


def _shortcut(a: Any, b: Any, bias: Any, alpha: Any, c: Any, *options: Any) -> Tensor | None:
    """The usual eager call, straight to the binding; None for one that is unusual or wrong, as in ops/_shortcut.py."""
    if is_dynamo_compiling() or type(a) is not Tensor or a.is_cuda is not KERNEL.shortcut_is_cuda:
        return None
    activation, slope, scale, _, out_dtype = options
    codes, scales, shape = b._buffers["codes"], b._buffers["scales"], b.shape
    is_usual = c is None and scale == 1 and a.dtype is b.dtype and a.shape[-1:] == shape[:-1]
    if not is_usual or _is_any_autocast_enabled() or needs_autograd(a, scales, bias, alpha):
        return None
    weight = (codes, scales, KINDS.index(b.kind), b.group_size or 0, shape[1])
    try:
        if bias is None and activation == "none" and out_dtype is None:
            return KERNEL.shortcut(a, *weight)
        if out_dtype in (None, a.dtype, torch.float32):
            return KERNEL.shortcut(a, *weight, bias, ACTIVATIONS[activation], out_dtype is torch.float32, alpha, slope)
    except (RuntimeError, TypeError):
        pass
    return None


def _is_autocast(a: Tensor) -> bool:
    """As `autocast_dtype` decides it, in a way that every supported torch.compile can trace."""
    is_enabled = _is_any_autocast_enabled() and not a.is_meta and torch.is_autocast_enabled(a.device.type)
    return is_enabled and a.dtype in (*HALF_DTYPES, torch.float32)


def product_dtype(a: Tensor) -> torch.dtype:
    return torch.get_autocast_dtype(a.device.type) if _is_autocast(a) else a.dtype


def check_weight(op: str, name: str, a: Tensor, b: QuantizedWeight) -> None:
    if isinstance(a, torch.fx.Proxy):
        return
    if a.dim() > 0 and a.shape[-1] != b.shape[-2]:
        raise ValueError(
            f"{op}: {name} must have {a.shape[-1]} rows to match a of shape {list(a.shape)}, got {list(b.shape)}"
        )
    if a.dtype != b.dtype and not _is_autocast(a):
        raise TypeError(f"{op}: {name} must have dtype {a.dtype} like a, got {b.dtype}; use {name}.to({a.dtype})")


def _check(problem: QuantizedProblem) -> tuple[int, ...]:
    a, codes, scales = problem[:3]
    op, k = problem.caller, a.shape[-1] if a.dim() else 0
    shape = check(problem.with_operands(a, torch.empty_strided((k, problem.n), (0, 0), dtype=a.dtype, device=a.device)))
    check_operand(op, "b", codes, (torch.uint8,), a.device)
    check_operand(op, "b", scales, (torch.int32 if problem.kind == "fp8" else a.dtype,), a.device)
    is_known = problem.kind in KINDS and problem.group_size in (0, *GROUP_SIZES)
    if not is_known or (codes.shape, scales.shape) != packed_shapes(problem.kind, problem.group_size, k, problem.n):
        raise ValueError(
            f"{op}: b's codes and scales are not those of a packed {problem.kind} weight [{k}, {problem.n}]"
        )
    return shape


def _by_definition(problem: QuantizedProblem) -> Tensor:
    return fused_matmul(*problem.dense()).to(problem.out_dtype or problem.a.dtype)


def _is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) == (9, 0)


def _trial(device: torch.device) -> None:
    a, b, bias, alpha = Case(20, 72, 200, torch.bfloat16).build(device)[:4]
    for kind in KINDS:
        weight = quantize(b, kind)
        options = (kind, 128, 72, False, "prelu", 0.0, 1.0, 1.0, None, "matmul_prelu")
        problem = QuantizedProblem(a, weight.codes, weight.scales, bias, alpha, None, *options)
        expected = reference(dense := problem.dense())
        # The fp8 tensor cores keep only about 14 bits of a group's sum, and so get TF32's allowance of 2^-9.
        bound = error_bound(dense, expected, tf32=kind == "fp8")
        assert_within(_compute(*problem) if _is_hopper(device) else _by_definition(problem), expected, bound)


class _HopperKernel(Kernel):
    def _prepare(self, device: torch.device) -> Callable[..., Any] | None:
        if SERVING.get(device.type) is SERVING["cuda"] and not torch.version.hip and not _is_hopper(device):
            raise Unavailable("the kernels for quantised weights need a Hopper card (compute capability 9.0)")
        return super()._prepare(device)


KERNEL = _HopperKernel("quantized_matmul", backends=("cuda",), trial=_trial, shortcut="quantized_matmul_shortcut")


def _compute(*arguments: Any) -> Tensor:
    a, codes, scales, bias, alpha, c, kind, group_size, n, _, activation, slope, scale, beta, out_dtype, op = arguments
    # The binding makes its own cheap checks of the tensors; whatever it refuses is checked here below.
    if c is not None or out_dtype is not None or kind not in KINDS or activation not in ACTIVATIONS:
        shape = _check(QuantizedProblem._make(arguments))
        c = None if c is None else c.expand(shape)
    options = (
        KINDS.index(kind),
        group_size,
        n,
        ACTIVATIONS[activation],
        slope,
        scale,
        beta,
        out_dtype is torch.float32,
    )
    try:
        out = KERNEL.run(op, a, a, codes, scales, bias, alpha, c, *options) if a.dtype in HALF_DTYPES else None
    except RuntimeError:
        _check(QuantizedProblem._make(arguments))
        raise
    if out is not None:
        return out
    problem = QuantizedProblem._make(arguments)
    _check(problem)
    if a.dtype == torch.float32 and a.device.type in SERVING:
        fall_back(op, "the kernels for quantised weights take float16 and bfloat16; cast a and b to one of those")
    return _by_definition(problem)


def _fake(*arguments: Any) -> Tensor:
    problem = QuantizedProblem._make(arguments)
    return empty_result(problem.a, _check(problem), problem.out_dtype, False)


def _autocast(a: Tensor, codes: Tensor, scales: Tensor, *rest: Any) -> tuple[Any, ...]:
    def cast(tensor: Tensor) -> Tensor:
        return tensor.to(autocast_dtype(tensor) or tensor.dtype)

    terms = [x if x is None or x.dtype == torch.float32 else cast(x) for x in rest[:3]]
    return cast(a), codes, cast(scales), *terms, *rest[3:]


def _setup_context(ctx: Any, arguments: tuple[Any, ...], out: Tensor) -> None:
    ctx.save_for_backward(*arguments[:6])
    ctx.options = arguments[6:]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Gradients pass straight through fp8's rounding of a. Nothing large is kept, so z is computed again."""
    problem, wants = QuantizedProblem(*ctx.saved_tensors, *ctx.options), ctx.needs_input_grad
    if problem.wants_weight_gradient or wants[2]:
        refuse_weight_gradient(problem.caller)
    a, _, _, bias, alpha, c = problem[:6]
    activation, saved = problem.activation, None
    with torch._C._DisableAutocast():
        if activation in _definition.NEEDS_PREACTIVATION:
            saved = quantized_matmul(*problem._replace(alpha=None, activation="none"))
        elif activation != "none":
            saved = quantized_matmul(*problem)
        dz_dtype = a.dtype if c is None else torch.promote_types(a.dtype, c.dtype)
        bias_dtype = bias.dtype if bias is not None and wants[3] else None
        options = (activation, problem.slope, False, dz_dtype, bias_dtype, wants[4])
        dz, dbias, dalpha = epilogue_gradients(grad, None, saved, alpha, *options)
        da = None
        if wants[0]:
            da = fused_matmul(*Problem(dz.to(a.dtype), problem.dequantized().to(a.dtype).t(), scale=problem.scale))
    dc = (dz * problem.beta).sum_to_size(c.shape) if c is not None and wants[5] else None
    return da, None, None, dbias, dalpha, dc, *[None] * len(ctx.options)


def refuse_weight_gradient(op: str) -> None:
    raise RuntimeError(
        f"{op}: a quantised weight has no gradient, but b was made from a tensor that requires one. To train only the "
        "rest of the model, quantise b.detach() or call b.requires_grad_(False)"
    )


quantized_matmul = define(
    "quantized_matmul(Tensor a, Tensor codes, Tensor scales, Tensor? bias, Tensor? alpha, Tensor? c, str kind, "
    "int group_size, int n, bool wants_weight_gradient, str activation, float slope, float scale, float beta, "
    "ScalarType? out_dtype, str caller) -> Tensor",
    _compute,
    _fake,
    setup_context=_setup_context,
    backward=_backward,
    autocast=_autocast,
)
