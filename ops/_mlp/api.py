"""The public ops.mlp."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from .._core import compat
from .._core.checks import ACTIVATIONS, TENSOR_TYPES, as_number, check_tensor
from . import chain
from .operator import cast_for_autocast
from .spec import Layer, check

_NAMES = tuple(name for name in ACTIVATIONS if name not in ("none", "prelu"))


def mlp(
    x: Tensor,
    weights: Iterable[Tensor],
    biases: Iterable[Tensor | None] | None = None,
    activations: Iterable[str | float | Tensor | None] | None = None,
) -> Tensor:
    """x = activation(x @ weight.t() + bias) for each layer in turn. Runs of narrow layers take one kernel.

    x is [..., K], and each weight is [N, K], as nn.Linear holds it. Each bias is None or [N]. Each activation is None,
    a name that `matmul` takes, or PReLU's slopes: a number, or a tensor of 1 or N.
    """
    check_tensor("mlp", "x", x)
    weights = _listed("weights", weights, None)
    if not weights:
        raise ValueError("mlp: weights must have at least one entry, got none")
    columns = weights, _listed("biases", biases, len(weights)), _listed("activations", activations, len(weights))
    layers = [_layer(index, *fields) for index, fields in enumerate(zip(*columns, strict=True))]
    if compat.is_autocast_on():
        x, layers = cast_for_autocast(x, layers)
    if chain.run_length(x, layers) == len(layers):  # the op checks it, at less cost
        return chain.run_fused(x, layers, "mlp")
    if isinstance(x, Tensor):  # torch.fx's proxies have no shapes
        check("mlp", x, layers)
    return chain.run(x, layers, "mlp")


def _listed(name: str, values: Any, count: int | None) -> list[Any]:
    if values is None and count is not None:
        return [None] * count
    if isinstance(values, (str, Tensor)) or not hasattr(values, "__iter__"):
        raise TypeError(f"mlp: {name} must be a list with an entry for each layer, got {type(values).__name__}")
    values = list(values)
    if count is not None and len(values) != count:
        raise ValueError(f"mlp: {name} must have {count} entries, one for each of the weights, got {len(values)}")
    return values


def _layer(index: int, weight: Tensor, bias: Tensor | None, activation: Any) -> Layer:
    if not (isinstance(weight, Tensor) and (bias is None or isinstance(bias, Tensor))) or weight.is_nested:
        check_tensor("mlp", f"weights[{index}]", weight)
        check_tensor("mlp", f"biases[{index}]", bias, optional=True)
    if activation is None:
        return Layer(weight, bias)
    if isinstance(activation, str) and activation in _NAMES:
        return Layer(weight, bias, None, activation)
    if isinstance(activation, TENSOR_TYPES):
        return Layer(weight, bias, activation, "prelu")  # type: ignore[arg-type]
    name, expected = f"activations[{index}]", "None, PReLU's slopes or one of"
    if isinstance(activation, str):
        raise ValueError(f"mlp: {name} must be {expected} {_NAMES}, got {activation!r}")
    return Layer(weight, bias, None, "prelu", as_number("mlp", name, activation, f"{expected} {_NAMES}"))
