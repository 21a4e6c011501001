"""What the gated forms of the dense and the grouped product share: out = activation(z) * up."""

from typing import Any

import torch
from torch import Tensor

from .._core.registration import define, is_transformed, needs_autograd
from .._native.backends import Kernel
from . import reference as _definition
from .accuracy import assert_within
from .spec import ACTIVATIONS


def finish(z: Tensor, up: Tensor | None, activation: str, dtype: torch.dtype, keep: bool) -> tuple[Tensor, Any, Any]:
    """The result from wide products, rounded once; and z and up if they are to be kept."""
    out = _definition.activate(z, activation)
    out = (out if up is None else out * up).to(dtype).contiguous()
    if not keep:
        return out, None, None
    return out, z.to(dtype, copy=True).contiguous(), None if up is None else up.to(dtype).contiguous()


def gate_gradients(grads: tuple[Any, Any, Any], z: Tensor, up: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    """dz and dup from the gradients of out, z and up. The last two come only in second derivatives."""
    grad, grad_z, grad_up = grads
    if grad_z is None and grad_up is None and not (needs_autograd(grad, z, up) or is_transformed()):
        return _operator(grad, z, up, activation)
    dz, dup = _by_definition(torch.zeros_like(z) if grad is None else grad, z, up, activation)
    return dz if grad_z is None else dz + grad_z, dup if grad_up is None else dup + grad_up


def _by_definition(grad: Tensor, z: Tensor, up: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    grad, gate = _definition.widen(grad), _definition.activate(_definition.widen(z), activation)
    saved = None if activation == "none" else z if activation in _definition.NEEDS_PREACTIVATION else gate
    dz = _definition.through_activation(grad * up, saved, activation, 0.0)
    return dz.to(z.dtype).contiguous(), (grad * gate).to(z.dtype).contiguous()


def _trial(device: torch.device) -> None:
    grad, z, up = torch.linspace(-4, 4, 3 * 136).view(136, 3).t().bfloat16()
    found = _compute(grad.to(device), z.to(device), up.to(device), "silu")
    expected = _by_definition(grad.double(), z.double(), up.double(), "silu")
    for result, exact in zip(found, expected, strict=True):
        assert_within(result, exact, 1e-3)


_KERNEL = Kernel("gate_backward", backends=("cuda",), trial=_trial)


def _compute(*arguments: Any) -> tuple[Tensor, Tensor]:
    grad, z, up, activation = arguments
    found = None
    if grad.is_cuda and not torch.version.hip:  # elsewhere the forward pass has warned already
        found = _KERNEL.run(
            "the backward pass", grad, grad.contiguous(), z.contiguous(), up.contiguous(), ACTIVATIONS[activation]
        )
    return found if found and found[0] is not None else _by_definition(*arguments)


_operator = define(
    "gate_backward(Tensor grad, Tensor z, Tensor up, str activation) -> (Tensor, Tensor)",
    _compute,
    lambda grad, z, up, activation: (z.new_empty(z.shape), z.new_empty(z.shape)),
)
