"""What describes a chain of layers. Each of them is a product's Problem."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.checks import FLOAT_DTYPES, check_operand
from .._matmul.spec import NEEDS_PREACTIVATION, Problem

MAX_DEPTH, MAX_WIDTH, MAX_INPUTS = 8, 128, 512  # as in backends/common/mlp_abi.h


class Layer(NamedTuple):
    """activation(x @ weight.t() + bias), with the meanings that Problem gives these names."""

    weight: Tensor
    bias: Tensor | None = None
    alpha: Tensor | None = None
    activation: str = "none"
    slope: float = 0.0

    def problem(self, x: Tensor, caller: str) -> Problem:
        return Problem(x, self.weight.t(), self.bias, self.alpha, None, self.activation, self.slope, caller=caller)


FIELDS = len(Layer._fields)

# The layers' fields follow one another, since autograd does not look into lists.
_LAYER = (
    'Tensor? weight{0}=None, Tensor? bias{0}=None, Tensor? alpha{0}=None, str activation{0}="none", float slope{0}=0.0'
)
SCHEMA = f"(Tensor x, str caller, {', '.join(map(_LAYER.format, range(MAX_DEPTH)))})"


def flatten(layers: Sequence[Layer]) -> list[Any]:
    return [field for layer in layers for field in layer]


def layers_of(fields: Sequence[Any]) -> list[Layer]:
    return [Layer(*fields[i : i + FIELDS]) for i in range(0, len(fields), FIELDS) if fields[i] is not None]


def by_layer(layers: Sequence[Layer], results: Sequence[Any]) -> list[tuple[Any, Any]]:
    """Each layer's output and z, or their gradients, from the results of the op that keeps them.

    Those run from the last layer to the first: an output, then z if the activation's gradient needs it.
    """
    rest = iter(results)
    return [(next(rest), next(rest) if x.activation in NEEDS_PREACTIVATION else None) for x in layers[::-1]][::-1]


def check(op: str, x: Tensor, layers: Sequence[Layer]) -> None:
    """Raises an error that names the bad argument."""
    check_operand(op, "x", x, FLOAT_DTYPES, x.device)
    if x.dim() < 1:
        raise ValueError(f"{op}: x must have shape [..., K], got []")
    k = x.shape[-1]
    for index, (weight, bias, alpha, _, _) in enumerate(layers):
        check_operand(op, f"weights[{index}]", weight, (x.dtype,), x.device)
        if weight.dim() != 2 or weight.shape[1] != k:
            source = f"weights[{index - 1}]" if index else "x"
            raise ValueError(
                f"{op}: weights[{index}] must have shape [N, {k}] to match {source}, got {list(weight.shape)}"
            )
        k = weight.shape[0]
        for name, term in ((f"biases[{index}]", bias), (f"activations[{index}]", alpha)):
            if term is not None:
                check_operand(op, name, term, (x.dtype, torch.float32), x.device)
        if bias is not None and bias.shape != (k,):
            raise ValueError(f"{op}: biases[{index}] must have shape [{k}], got {list(bias.shape)}")
        if alpha is not None and (alpha.dim() > 1 or alpha.numel() not in (1, k)):
            raise ValueError(f"{op}: activations[{index}] must have shape [], [1] or [{k}], got {list(alpha.shape)}")
