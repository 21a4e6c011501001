"""Chains of layers for the tests of ops.mlp."""

from itertools import pairwise

import torch
import torch.nn.functional as F

import ops


def make_chain(widths, activations, dtype=torch.float32, device="cpu", rows=(37,), requires_grad=False):
    """The arguments of ops.mlp. "prelu" stands for a slope for each column, and "prelu1" for one in a tensor."""

    def random(*shape, scale=1.0):
        return (torch.randn(shape) * scale).to(device, dtype).requires_grad_(requires_grad)

    weights = [random(n, k, scale=1.3 * k**-0.5) for k, n in pairwise(widths)]
    biases = [random(n, scale=0.3) for n in widths[1:]]
    activations = [
        random(n if name == "prelu" else 1, scale=0.5) if name in ("prelu", "prelu1") else name
        for name, n in zip(activations, widths[1:], strict=True)
    ]
    return random(*rows, widths[0]), weights, biases, activations


def tensors_of(x, weights, biases, activations):
    return [tensor for tensor in (x, *weights, *biases, *activations) if torch.is_tensor(tensor)]


def in_float64(x, *lists):
    def convert(value):
        return value.detach().double().requires_grad_(value.requires_grad) if torch.is_tensor(value) else value

    return convert(x), *([convert(value) for value in values] for values in lists)


def in_torch(x, weights, biases, activations):
    for weight, bias, activation in zip(weights, biases, activations, strict=True):
        x = F.linear(x, weight, bias)
        if activation == "gelu_tanh":
            x = F.gelu(x, approximate="tanh")
        elif isinstance(activation, str):
            x = getattr(F, activation)(x)
        elif activation is not None:
            x = torch.where(x > 0, x, x * activation)
    return x


def layer_by_layer(x, *lists):
    for layer in zip(*lists, strict=True):
        x = ops.mlp(x, *([field] for field in layer))
    return x


def relative_error(found, expected):
    return float((found.detach().double() - expected.detach()).norm() / expected.detach().norm())
