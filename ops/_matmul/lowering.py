"""Replaces our ops in an exported program by standard ones, for ONNX and other runtimes that lack our kernels."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.export import ExportedProgram

from .._quantized.product import QuantizedProblem
from .grouped.definition import product_by_tiles
from .grouped.product import GroupedProblem, by_definition
from .spec import Problem


def lower(program: ExportedProgram) -> ExportedProgram:
    """The same program in PyTorch's standard ops, which round as PyTorch does: after each op."""
    if not isinstance(program, ExportedProgram):
        raise TypeError(f"lower: program must come from torch.export.export, got {type(program).__name__}")
    # PyTorch's own table has the named ops that only call other ops.
    table = {op: form for op, form in torch.export.default_decompositions().items() if op.namespace == "fusedops"}
    for name, form in _STANDARD_FORMS.items():
        packet, _, overload = name.partition(".")
        table[getattr(getattr(torch.ops.fusedops, packet), overload or "default")] = form
    return program.run_decompositions(table)


def _activate(z: Tensor, activation: str, alpha: Tensor | None = None, slope: float = 0.0) -> Tensor:
    if activation == "prelu":
        return F.leaky_relu(z, slope) if alpha is None else torch.where(z > 0, z, z * alpha.to(z.dtype))
    return z if activation == "none" else getattr(F, activation)(z)


def _product_and_preactivation(*arguments: Any) -> tuple[Tensor, Tensor]:
    problem = Problem._make(arguments)
    dtype = problem.out_dtype or problem.a.dtype
    a, b = problem.a.to(dtype), problem.b.to(dtype)
    z = a @ b if problem.scale == 1 else a @ b * problem.scale
    z = z if problem.bias is None else z + problem.bias.to(dtype)
    z = z if problem.c is None else z.add(problem.c.to(dtype), alpha=problem.beta)
    if problem.transposed_out:  # later views rely on the strides
        z = z.mT.contiguous().mT
    return _activate(z, problem.activation, problem.alpha, problem.slope), z


def _gated(a: Tensor, b_gate: Tensor, b_up: Tensor, out_dtype: torch.dtype | None) -> tuple[Tensor, Tensor, Tensor]:
    gate, z = _product_and_preactivation(*Problem(a, b_gate, activation="silu", out_dtype=out_dtype))
    up, _ = _product_and_preactivation(*Problem(a, b_up, out_dtype=out_dtype))
    return gate * up, z, up


def _grouped(*arguments: Any) -> tuple[Tensor, Tensor, Tensor | None]:
    def product(a: Tensor, b: Tensor, offsets: Tensor, dtype: torch.dtype) -> Tensor:
        return product_by_tiles(a.to(dtype), b.to(dtype), offsets)

    return by_definition(GroupedProblem._make(arguments), True, product)


def _quantized(*arguments: Any) -> Tensor:
    problem = QuantizedProblem._make(arguments)
    return _product_and_preactivation(*problem.dense())[0].to(problem.out_dtype or problem.a.dtype)


_STANDARD_FORMS: dict[str, Callable[..., Any]] = {
    "fused_matmul": lambda *arguments: _product_and_preactivation(*arguments)[0],
    "fused_matmul_with_preactivation": _product_and_preactivation,
    "matmul_gated_silu": lambda *arguments: _gated(*arguments)[0],
    "matmul_gated_silu_with_products": _gated,
    "grouped_matmul": lambda *arguments: _grouped(*arguments)[0],
    "grouped_matmul_with_products": _grouped,
    "quantized_matmul": _quantized,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "add": torch.add,
    "add.number": torch.add,
}
