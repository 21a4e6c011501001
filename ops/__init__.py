"""fusedops: fused matrix products and activations for PyTorch."""

from . import nn
from ._elementwise import add, sigmoid, tanh
from ._fuse import fuse, fusion_report
from ._gated import matmul_gated_silu
from ._grouped.product import grouped_matmul
from ._lowering import lower
from ._matmul import matmul, matmul_prelu, matmul_sigmoid
from ._quantized.weight import QuantizedWeight, quantize

__version__ = "0.1.0"

__all__ = [
    "QuantizedWeight",
    "add",
    "fuse",
    "fusion_report",
    "grouped_matmul",
    "lower",
    "matmul",
    "matmul_gated_silu",
    "matmul_prelu",
    "matmul_sigmoid",
    "nn",
    "quantize",
    "sigmoid",
    "tanh",
]
