"""The CUDA backend."""

from collections.abc import Callable
from typing import ClassVar

import torch

from .library import REBUILD, GpuBackend, Unavailable, warn_once


class CudaBackend(GpuBackend):
    before_use: ClassVar[list[Callable[[torch.device], None]]] = []  # ops.tuning loads its file here

    def require(self, device: torch.device) -> None:
        super().require(device)
        major, minor = torch.cuda.get_device_capability(device)
        if major < 8:
            raise Unavailable(f"{torch.cuda.get_device_name(device)} is older than compute capability 8.0")
        if major * 10 + minor < (oldest := self.library.fusedops_oldest_capability()):
            raise Unavailable(
                f"the cuda backend was built for compute capability {oldest / 10} and newer; with "
                f"TORCH_CUDA_ARCH_LIST={major}.{minor}, {REBUILD.format(name=self.name)}"
            )
        if self.library.fusedops_lacks_kernels_for(major * 10 + minor):
            warn_once(
                f"fusedops was built without its fastest kernels for the {torch.cuda.get_device_name(device)}; with "
                f"TORCH_CUDA_ARCH_LIST={major}.{minor}, {REBUILD.format(name=self.name)}"
            )
        for prepare in self.before_use:
            prepare(device)
