"""The library of backends/common/binding/versioned, which was compiled for one version of torch. It only saves time."""

import ctypes
from functools import cache
from typing import Any

import torch

from .._core.compat import native_function
from .library import find_installed


@cache
def library() -> ctypes.CDLL | None:
    path = find_installed(f"libfusedops_torch-{torch.__version__}.so")
    return ctypes.CDLL(str(path)) if path else None


@cache
def record() -> Any:
    """The op that runs a dense product and records its gradient, or None."""
    return library() and native_function(torch.ops.fusedops_versioned.record.default)
