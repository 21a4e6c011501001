"""The ROCm backend."""

import ctypes

import torch

from .library import REBUILD, GpuBackend, Unavailable


class RocmBackend(GpuBackend):
    def require(self, device: torch.device) -> None:
        super().require(device)
        self.library.fusedops_architectures.restype = ctypes.c_char_p
        built = self.library.fusedops_architectures().decode()
        card = torch.cuda.get_device_properties(device).gcnArchName.partition(":")[0]
        if card not in built.split():
            cure = REBUILD.format(name=self.name)
            raise Unavailable(f"the rocm backend was built for {built}; with PYTORCH_ROCM_ARCH={card}, {cure}")
