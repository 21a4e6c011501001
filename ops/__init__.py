"""fusedops: fused matrix products and activations for PyTorch."""

from . import nn, planner, tuning
from ._core.registration import lower
from ._elementwise.api import add, sigmoid, tanh
from ._elementwise.prelu import prelu
from ._matmul.api import grouped_matmul, matmul, matmul_gated_silu, matmul_prelu, matmul_sigmoid
from ._mlp.api import mlp
from ._model.enable import disable, enable
from ._model.fuse import fuse
from ._model.report import fusion_report
from ._quantized.weight import QuantizedWeight, quantize
from ._version import __version__

__all__ = [
    "QuantizedWeight",
    "__version__",
    "add",
    "disable",
    "enable",
    "fuse",
    "fusion_report",
    "grouped_matmul",
    "lower",
    "matmul",
    "matmul_gated_silu",
    "matmul_prelu",
    "matmul_sigmoid",
    "mlp",
    "nn",
    "planner",
    "prelu",
    "quantize",
    "sigmoid",
    "tanh",
    "tuning",
]
