"""fusedops: fused matrix products and activations for PyTorch."""

from ._matmul import matmul, matmul_prelu, matmul_sigmoid

__version__ = "0.1.0"

__all__ = [
    "matmul",
    "matmul_prelu",
    "matmul_sigmoid",
]
