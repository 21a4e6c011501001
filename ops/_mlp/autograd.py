"""A chain's backward pass: one call of the binding, or each layer's own pass where that has to be differentiated."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core import compat
from .._core.checks import ACTIVATIONS
from .._core.registration import define, needs_autograd, wanted_gradients
from .._matmul.autograd import NO_GRADIENTS, Forward
from .._matmul.epilogue_backward import DTYPE_CODES
from .._matmul.operator import derivatives
from .._native.backends import Kernel
from .spec import FIELDS, Layer, by_layer, layers_of

KERNEL = Kernel("mlp_backward", backends=("cuda",), optional=True)

_ACTIVATION_NAMES = list(ACTIVATIONS)
_DTYPES = {code: dtype for dtype, code in DTYPE_CODES.items()}
_KERNEL_TYPES = (Tensor, *compat.TRACING_TENSORS)


class Step(NamedTuple):
    """What the backward pass knows and wants of a layer. The binding takes a list of each field."""

    input: Tensor | None  # given if the weight's gradient is wanted
    saved: Tensor | None  # z, the output or nothing, by the activation
    weight: Tensor
    alpha: Tensor | None
    activation: int
    slope: float
    bias_dtype: int  # the code of None unless the bias's gradient is wanted
    wants_alpha: bool

    def wanted(self) -> tuple[bool, bool, bool]:
        """Whether the weight, the bias and alpha get a gradient."""
        return self.input is not None, self.bias_dtype != DTYPE_CODES[None], self.wants_alpha


def setup_context(ctx: Any, arguments: tuple[Any, ...], results: tuple[Tensor, ...]) -> None:
    x, layers, tensors = arguments[0], layers_of(arguments[2:]), []
    for layer, (out, z) in zip(layers, by_layer(layers, results), strict=True):
        saved = None if layer.activation == "none" else out if z is None else z
        tensors += [x if layer.weight.requires_grad else None, saved, layer.weight, layer.alpha]
        x = out
    ctx.save_for_backward(*tensors)
    ctx.set_materialize_grads(False)
    # The biases are of no use but for their dtypes.
    ctx.layers = [Layer(None, None if bias is None else bias.dtype, None, *rest) for _, bias, _, *rest in layers]  # type: ignore[arg-type]


def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
    wanted, tensors, steps = [*wanted_gradients(ctx, weight=2), False, False], ctx.saved_tensors, []
    for index, (_, bias_dtype, _, activation, slope) in enumerate(ctx.layers):
        x, saved, weight, alpha = tensors[4 * index : 4 * index + 4]
        wants_weight, wants_bias, wants_alpha = wanted[2 + FIELDS * index :][:3]
        sums = DTYPE_CODES[bias_dtype if wants_bias else None], wants_alpha
        steps.append(Step(x if wants_weight else None, saved, weight, alpha, ACTIVATIONS[activation], slope, *sums))

    is_plain = type(grads[0]) in _KERNEL_TYPES and not compat.is_transformed()
    if is_plain and all(grad is None for grad in grads[1:]) and not needs_autograd(grads[0], *tensors):
        run = _in_one_call if compat.is_plain_eager(grads[0], *tensors) else _operator
        found = iter(run(grads[0], *map(list, zip(*steps, strict=True)), wanted[0]))
        dx = next(found) if wanted[0] else None
        by_step = [[next(found) if is_wanted else None for is_wanted in step.wanted()] for step in steps]
    else:
        dx, by_step = _one_by_one(steps, by_layer(ctx.layers, grads), wanted[0])
    return dx, None, *(gradient for gradients in by_step for gradient in (*gradients, None, None))


def _one_by_one(steps: Sequence[Step], grads: Sequence[tuple[Any, Any]], wants_x: bool) -> tuple[Any, list[list[Any]]]:
    """The gradient of x, and of each layer's weight, bias and alpha. `grads` has those of each output and z."""
    carried, by_step = None, []
    for index, step in reversed(list(enumerate(steps))):
        grad, grad_z = grads[index]
        grad = grad if carried is None else carried if grad is None else grad + carried
        found = NO_GRADIENTS
        if grad is not None or grad_z is not None:
            layer = Layer(step.weight, None, step.alpha, _ACTIVATION_NAMES[step.activation], step.slope)
            problem, kept = layer.problem(step.input, "mlp"), [] if step.saved is None else [step.saved]  # type: ignore[arg-type]
            x_shape = torch.Size([(grad_z if grad is None else grad).shape[0], step.weight.shape[1]])
            layouts = (x_shape, False, problem.b.shape, True, _DTYPES[step.bias_dtype], None)
            wanted = NO_GRADIENTS._replace(
                a=wants_x or index > 0, **dict(zip(("b", "bias", "alpha"), step.wanted(), strict=True))
            )
            found = derivatives.gradients(Forward(problem, kept, step.weight.dtype, *layouts), wanted, grad, grad_z)
        carried, dweight, dbias, dalpha = found[:4]
        by_step.append([None if dweight is None else dweight.t(), dbias, dalpha])
    return carried, by_step[::-1]


def _in_one_call(grad: Tensor, *arguments: Any) -> list[Tensor]:
    """The wanted gradients, in the order of x and then each layer's weight, bias and alpha."""
    allow_tf32 = grad.dtype is torch.float32 and compat.allows_tf32("matmul")
    if found := KERNEL.run("mlp", grad, grad, *arguments, allow_tf32):
        return found
    steps = [Step(*fields) for fields in zip(*arguments[:-1], strict=True)]
    dx, by_step = _one_by_one(steps, [*[(None, None)] * (len(steps) - 1), (grad, None)], arguments[-1])
    return [gradient for gradients in ([dx], *by_step) for gradient in gradients if gradient is not None]


def _fake(grad: Tensor, *arguments: Any) -> list[Tensor]:
    steps = [Step(*fields) for fields in zip(*arguments[:-1], strict=True)]
    found = [grad.new_empty(grad.shape[0], steps[0].weight.shape[1])] if arguments[-1] else []
    for step in steps:
        dbias = grad.new_empty(step.weight.shape[0], dtype=_DTYPES[step.bias_dtype])
        dalpha = None if step.alpha is None else step.alpha.new_empty(step.alpha.shape)
        gradients = (grad.new_empty(step.weight.shape), dbias, dalpha)
        found += [gradient for gradient, is_wanted in zip(gradients, step.wanted(), strict=True) if is_wanted]  # type: ignore[misc]
    return found


def _flops(grad: Tensor, inputs: Any, _: Any, weights: Any, *arguments: Any) -> int:
    products = [(x is not None) + (index > 0 or arguments[-1]) for index, x in enumerate(inputs)]
    return sum(2 * count * grad.shape[0] * weight.numel() for count, weight in zip(products, weights, strict=True))


_operator = define(
    "fused_mlp_backward(Tensor grad, Tensor?[] inputs, Tensor?[] saved, Tensor[] weights, Tensor?[] alphas, "
    "int[] activations, float[] slopes, int[] bias_dtypes, bool[] wants_alphas, bool wants_x) -> Tensor[]",
    _in_one_call,
    _fake,
    flops=_flops,
)
