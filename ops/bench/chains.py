"""ops.mlp, on chains whose hidden layers share an activation and whose last layer has none."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from .._matmul.api import matmul, matmul_prelu
from .._mlp.api import mlp
from . import inputs
from .case import Case
from .operation import Inputs, Operation, Variant

ACTIVATIONS = ("prelu", "relu", "tanh", "sigmoid")


def _make_inputs(activation: str, case: Case) -> Inputs:
    """x, then each layer's weight, bias and slopes. Slopes that are not used are empty."""
    dtype, tensors = case.input_dtype, [inputs.first_operand(case, case.k)]
    for index, (k, n) in enumerate(pairwise(case.widths)):
        slopes = torch.empty(n if activation == "prelu" and index + 2 < len(case.widths) else 0, dtype=dtype)
        # On a kink deep in a chain, rounding may rightly pick either side. Slopes of 1 leave the gradients none.
        slopes = slopes.fill_(1) if case.way == "training" else slopes.uniform_(-1, 1)
        tensors += [torch.randn(n, k, dtype=dtype) * k**-0.5, torch.randn(n, dtype=dtype) / 2, slopes]
    return tuple(tensors)


def _as_lists(x: Tensor, *parameters: Tensor) -> tuple[Tensor, list[Tensor], list[Tensor], list[Tensor]]:
    return x, list(parameters[0::3]), list(parameters[1::3]), list(parameters[2:-1:3])


def _ours(activation: str, x: Tensor, weights: list[Tensor], biases: list[Tensor], slopes: list[Tensor]) -> Tensor:
    return mlp(x, weights, biases, [*(slopes if activation == "prelu" else [activation] * len(slopes)), None])


def _our_layers(
    activation: str, x: Tensor, weights: list[Tensor], biases: list[Tensor], slopes: list[Tensor]
) -> Tensor:
    for weight, bias, alpha in zip(weights, biases, slopes, strict=False):
        is_prelu = activation == "prelu"
        x = matmul_prelu(x, weight.t(), bias, alpha) if is_prelu else matmul(x, weight.t(), bias, activation=activation)
    return matmul(x, weights[-1].t(), biases[-1])


def _eager(activation: str, x: Tensor, weights: list[Tensor], biases: list[Tensor], slopes: list[Tensor]) -> Tensor:
    for weight, bias, alpha in zip(weights, biases, slopes, strict=False):
        z = F.linear(x, weight, bias)
        x = F.prelu(z.flatten(0, -2), alpha).view_as(z) if activation == "prelu" else getattr(torch, activation)(z)
    return F.linear(x, weights[-1], biases[-1])


def _triton(activation: str, case: Case) -> list[Variant]:
    has_triton = torch.get_default_device().type == "cuda" and torch.version.cuda and find_spec("triton")
    if not has_triton or (case.way, case.view, case.batch) != ("inference", "dense", 1):
        return []
    from . import triton_chain

    return [replace(variant, prepare=_as_lists) for variant in triton_chain.variants(activation)]


def _operation(activation: str) -> Operation:
    def variant(function: Callable[..., Tensor]) -> Variant:
        return Variant(partial(function, activation), _as_lists)

    return Operation(
        inputs=partial(_make_inputs, activation),
        ours=lambda case: variant(_ours),
        eager=lambda case: variant(_eager),
        others={"layers": lambda case: [variant(_our_layers)], "triton": partial(_triton, activation)},
        reference=lambda *tensors: _eager(activation, *_as_lists(*tensors)),
        flops=lambda case: 2.0 * case.batch * case.m * sum(k * n for k, n in pairwise(case.widths)),
        rows_are_independent=True,
    )


OPERATIONS = {f"mlp_{activation}": _operation(activation) for activation in ACTIVATIONS}
