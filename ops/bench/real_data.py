"""Operands with the spread of magnitudes that real float32 programs have, on which a product's speed may depend."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

# Maps a matrix of normal values to the one to use in its place.
Transform = Callable[[Tensor], Tensor]

SAMPLE = Path(__file__).with_name("exponents.npz")  # written by tools/capture_exponents.py


def _normal(x: Tensor) -> Tensor:
    return x


def _softmax(x: Tensor) -> Tensor:
    return (4 * x).softmax(-1)


def _one_hot(x: Tensor) -> Tensor:
    return torch.zeros_like(x).scatter_(-1, x.argmax(-1, keepdim=True), 1)


def _identity(x: Tensor) -> Tensor:
    return torch.eye(*x.shape[-2:])


def _gram(x: Tensor) -> Tensor:
    """An RBF kernel between points in 16 dimensions."""
    points = torch.randn(max(x.shape[-2:]), 16)
    return torch.cdist(points[: x.shape[-2]], points[: x.shape[-1]]).square_().div_(-2).exp_()


def _tiny_columns(x: Tensor) -> Tensor:
    return x * torch.where(torch.rand(x.shape[-1]) < 0.01, 1e-30, 1.0)


def _sampled(name: str, x: Tensor, transposed: bool = False) -> Tensor:
    """Random signs and mantissas under a tiling of a pretrained model's exponents."""
    with np.load(SAMPLE) as sample:
        powers = (torch.tensor(sample[name]).int() << 23).view(torch.float32)
    powers = powers.t() if transposed else powers
    rows, columns = (torch.arange(size) % length for size, length in zip(x.shape[-2:], powers.shape, strict=True))
    return torch.rand_like(x).add_(1).copysign_(x).mul_(powers[rows][:, columns])


# What becomes of a and of b.
KINDS: dict[str, tuple[Transform, Transform]] = {
    "relu": (torch.relu, _normal),
    "pruned": (lambda a: F.gelu(3 * a), lambda b: b * (torch.rand_like(b) < 0.5)),
    "softmax": (_softmax, _normal),
    "cross-entropy": (lambda a: _softmax(a) - _one_hot(torch.rand_like(a)), _normal),
    "log-normal": (lambda a: (5 * a).exp(), _normal),
    "gram": (_gram, _normal),
    "second-moments": (lambda a: (1e-4 * a * (2 * torch.randn_like(a)).exp()).square(), _normal),
    "tiny-columns": (_normal, _tiny_columns),
    "gpt2-head-dw": (partial(_sampled, "gpt2_gradient", transposed=True), partial(_sampled, "gpt2_input")),
    "gpt2-head-dx": (partial(_sampled, "gpt2_gradient"), partial(_sampled, "gpt2_weight")),
    "bert-dense-dw": (partial(_sampled, "bert_gradient", transposed=True), partial(_sampled, "bert_input")),
    "identity": (_normal, _identity),
    "permutation": (lambda a: _identity(a)[torch.randperm(a.shape[-2])], _normal),
    "one-hot": (_one_hot, lambda b: torch.randint_like(b, 2**24)),
}


def fill(kind: str, a: Tensor, b: Tensor) -> None:
    """Gives the operands values of that kind, and leaves their layouts."""
    for operand, transform in zip((a, b), KINDS[kind], strict=True):
        operand.copy_(transform(operand))
