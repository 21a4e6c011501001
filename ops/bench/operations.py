"""The ops that can be timed. A further op is one entry in OPERATIONS."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import chains, grouped, inputs
from .case import Case
from .operation import Inputs, Operation, Variant, product_flops

api = import_module("...", __name__)


def _with_out_dtype(function: Callable[..., Tensor], case: Case) -> Variant:
    widens = case.out_dtype != case.compute_dtype
    return Variant(partial(function, out_dtype=case.out_dtype) if widens else function)


def _as_mm_or_bmm(multiply: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor) -> Tensor:
    """Broadcasts a batch's shared operand as torch.matmul does."""
    if a.ndim == b.ndim:
        return multiply(a, b)
    if b.ndim == 2 and a.is_contiguous():
        return multiply(a.flatten(0, 1), b).unflatten(0, a.shape[:2])
    batch = len(a if a.ndim == 3 else b)
    return multiply(a.expand(batch, -1, -1), b.expand(batch, -1, -1))


def _linear(a: Tensor, b: Tensor, bias: Tensor, out_dtype: torch.dtype | None) -> Tensor:
    if not bias.numel():
        return _product(a, b, out_dtype)
    if out_dtype is None:
        return _as_mm_or_bmm(lambda a, b: (torch.addmm if a.ndim == 2 else torch.baddbmm)(bias, a, b), a, b)
    if a.is_cuda and a.ndim == b.ndim == 2 and not torch.compiler.is_compiling():
        return torch.addmm(bias, a, b, out_dtype=out_dtype)
    return _product(a, b, out_dtype) + bias


def _product(a: Tensor, b: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
    if out_dtype is None:
        return a @ b
    if a.is_cuda:
        return _as_mm_or_bmm(lambda a, b: (torch.mm if a.ndim == 2 else torch.bmm)(a, b, out_dtype), a, b)
    return (a @ b).to(out_dtype)


def _eager_prelu(a: Tensor, b: Tensor, bias: Tensor, alpha: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
    z = _linear(a, b, bias, out_dtype)
    return F.prelu(z, alpha) if z.ndim == 2 else F.prelu(z.flatten(0, -2), alpha).view_as(z)


def _eager_sigmoid(a: Tensor, b: Tensor, bias: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
    return _linear(a, b, bias, out_dtype).sigmoid()


def _eager_gelu(a: Tensor, b: Tensor, bias: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
    return F.gelu(_linear(a, b, bias, out_dtype))


def _eager_gated(a: Tensor, gate: Tensor, up: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
    return F.silu(_product(a, gate, out_dtype)) * _product(a, up, out_dtype)


def _bare(case: Case, prepare: Callable[..., Inputs] = lambda a, b, *_: (a, b)) -> list[Variant]:
    return [Variant(_with_out_dtype(_product, case).function, prepare)] if case.way == "inference" else []


def _join_gate_and_up(a: Tensor, gate: Tensor, up: Tensor) -> Inputs:
    return a, torch.cat([gate, up], -1) if gate.is_contiguous() else torch.cat([gate.mT, up.mT], -2).mT


def _triton(case: Case) -> list[Variant]:
    if not (torch.get_default_device().type == "cuda" and torch.version.cuda and find_spec("triton")):
        return []
    from . import triton_peer

    return triton_peer.variants(case) if torch.cuda.get_device_capability() >= (9, 0) else []


def _none_if_empty(*tensors: Tensor) -> tuple[Tensor | None, ...]:
    return tuple(tensor if tensor.numel() else None for tensor in tensors)


def _fused_product(
    ours: Callable[[], Callable[..., Tensor]], eager: Callable[..., Tensor], *operands: Callable[[Case], Tensor]
) -> Operation:
    return Operation(
        inputs=lambda case: (inputs.first_operand(case, case.k), inputs.weight(case), *(f(case) for f in operands)),
        ours=lambda case: replace(_with_out_dtype(ours(), case), prepare=_none_if_empty),
        eager=partial(_with_out_dtype, eager),
        others={"bare": _bare},
        reference=eager,
        rows_are_independent=True,
    )


def _elementwise(name: str, operands: int) -> Operation:
    return Operation(
        inputs=lambda case: tuple(inputs.first_operand(case, case.n) for _ in range(operands)),
        ours=lambda case: Variant(getattr(api, name)),
        eager=lambda case: Variant(getattr(torch, name)),
        flops=lambda case: 0.0,
        rows_are_independent=operands == 1,
    )


def _quantized(kind: str, bits: int) -> Operation:
    def make_weight(case: Case) -> Tensor:
        return inputs.weight(case) if kind == "fp8" else inputs.weight_on_grid(case, bits)

    def quantize(a: Tensor, b: Tensor) -> tuple[Tensor, object]:
        return a, api.quantize(b, kind, group_size=inputs.QUANTIZATION_GROUP)

    return Operation(
        inputs=lambda case: (inputs.first_operand(case, case.k), make_weight(case)),
        ours=lambda case: Variant(_with_out_dtype(api.matmul, case).function, quantize),
        eager=partial(_with_out_dtype, _product),
        others={"torch-int4": _torch_int4} if kind == "int4" else {},
        reference=_product,
        weight_bits=bits,
        tolerance=0.05 if kind == "fp8" else 0.0,  # three mantissa bits in each operand
        rows_are_independent=True,
    )


def _torch_int4(case: Case) -> list[Variant]:
    group, step = inputs.QUANTIZATION_GROUP, inputs.grid_step(case, 4)
    if torch.get_default_device().type != "cuda" or case.dtype != "bfloat16" or case.k % group or case.n % 8:
        return []

    def pack(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, int, Tensor]:
        codes = (b.t() / step + 8).to(torch.uint8)
        scales_and_zeros = a.new_zeros(case.k // group, case.n, 2)
        scales_and_zeros[..., 0] = step
        return a, torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8), group, scales_and_zeros

    return [Variant(torch._weight_int4pack_mm, pack)]


def _fused_model(channels_first: bool) -> Operation:
    """A layer and its nn.PReLU before and after ops.fuse. For the convolution, m is the length of each signal."""

    def make_inputs(case: Case) -> Inputs:
        x = inputs.first_operand(case, case.k)
        weight = torch.empty(case.n, case.k, dtype=x.dtype).normal_(std=case.k**-0.5)
        if channels_first:
            x, weight = x.reshape(case.batch, case.k, case.m), weight.unsqueeze(-1)
        parameters = weight, inputs.bias(replace(case, bias="true")), inputs.slopes(case)
        return x if channels_first else x.flatten(0, -2), *(nn.Parameter(p, requires_grad=False) for p in parameters)

    def assemble(x: Tensor, weight: nn.Parameter, bias: nn.Parameter, alpha: nn.Parameter) -> tuple[nn.Module, Tensor]:
        n, k = weight.shape[:2]
        layer = nn.Conv1d(k, n, 1, device="meta") if channels_first else nn.Linear(k, n, device="meta")
        activation = nn.PReLU(n, device="meta")
        layer.weight, layer.bias, activation.weight = weight, bias, alpha
        return nn.Sequential(layer, activation), x

    def assemble_fused(x: Tensor, *parameters: nn.Parameter) -> tuple[nn.Module, Tensor]:
        return api.fuse(assemble(x, *parameters)[0]), x

    def reference(x: Tensor, weight: Tensor, bias: Tensor, alpha: Tensor) -> Tensor:
        return F.prelu(weight[..., 0] @ x + bias[:, None] if channels_first else F.linear(x, weight, bias), alpha)

    return Operation(
        inputs=make_inputs,
        ours=lambda case: Variant(lambda model, x: model(x), assemble_fused),
        eager=lambda case: Variant(lambda model, x: model(x), assemble),
        reference=reference,
    )


OPERATIONS = {
    "matmul_prelu": replace(
        _fused_product(lambda: api.matmul_prelu, _eager_prelu, inputs.bias, inputs.slopes),
        others={"triton": _triton, "bare": _bare},
    ),
    "matmul_sigmoid": _fused_product(lambda: api.matmul_sigmoid, _eager_sigmoid, inputs.bias),
    "matmul_gelu": _fused_product(lambda: partial(api.matmul, activation="gelu"), _eager_gelu, inputs.bias),
    "matmul": _fused_product(lambda: api.matmul, _product),
    "matmul_gated_silu": replace(
        _fused_product(lambda: api.matmul_gated_silu, _eager_gated, inputs.weight),
        others={"bare": partial(_bare, prepare=_join_gate_and_up)},
        flops=lambda case: 2 * product_flops(case),
    ),
    "grouped_matmul": Operation(
        inputs=lambda case: (
            inputs.first_operand(case, case.k),
            inputs.weight(case, case.groups),
            inputs.group_offsets(case),
        ),
        ours=lambda case: Variant(api.grouped_matmul),
        eager=lambda case: grouped.variants(case)[0],
        others={"eager": lambda case: grouped.variants(case)[1:]},
        reference=grouped.reference,
    ),
    "matmul_int4": _quantized("int4", 4),
    "matmul_int8": _quantized("int8", 8),
    "matmul_fp8": _quantized("fp8", 8),
    "tanh": _elementwise("tanh", 1),
    "sigmoid": _elementwise("sigmoid", 1),
    "add": _elementwise("add", 2),
    "fused_linear": _fused_model(channels_first=False),
    "fused_conv1d": _fused_model(channels_first=True),
    **chains.OPERATIONS,
}
