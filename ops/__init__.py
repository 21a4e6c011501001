"""fusedops: fused matrix products and activations for PyTorch."""

from . import nn, planner, tuning
from ._elementwise.api import add, sigmoid, tanh
from ._elementwise.prelu import prelu
from ._matmul.api import matmul, matmul_prelu, matmul_sigmoid
from ._matmul.gated import matmul_gated_silu
from ._matmul.grouped.product import grouped_matmul
from ._matmul.lowering import lower
from ._model.fuse import fuse
from ._model.report import fusion_report
from ._quantized.weight import QuantizedWeight, quantize
from ._version import __version__

__all__ = [
    "QuantizedWeight",
    "__version__",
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
    "planner",
    "prelu",
    "quantize",
    "sigmoid",
    "tanh",
    "tuning",
]
