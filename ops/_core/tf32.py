"""PyTorch's TF32 switches."""

import torch


def allowed(switch: str) -> bool:
    """Whether "matmul" or "conv" may use TF32 now. The old spellings of each switch set what is read here too."""
    return switch != "off" and torch._C._get_fp32_precision_getter("cuda", switch) == "tf32"
