"""fusedops: fused matrix products and activations for PyTorch."""

from . import nn
from ._elementwise import add, sigmoid, tanh
from ._fuse import fuse, fusion_report
from ._lowering import lower
from ._matmul import matmul, matmul_prelu, matmul_sigmoid

__version__ = "0.1.0"

__all__ = [
    "add",
    "fuse",
    "fusion_report",
    "lower",
    "matmul",
    "matmul_prelu",
    "matmul_sigmoid",
    "nn",
    "sigmoid",
    "tanh",
]
