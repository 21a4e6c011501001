"""The ROCm backend."""

import ctypes
from typing import Any

import torch
from torch import Tensor

from .._core.compat import allows_tf32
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


def _product(a: Tensor, b: Tensor, out: Tensor, scale: float, allow_tf32: bool) -> None:
    """The library plan's out = scale * (a @ b), for batches. backends/common/binding/aten_product.cpp calls it."""
    if a.dtype is torch.float32 and not allow_tf32 and allows_tf32("matmul"):
        # This product follows another switch, such as a convolution's, and aten has no way to say so.
        out.copy_(torch.bmm(a.double(), b.double()).mul_(scale))
        return
    widened: dict[str, Any] = {} if out.dtype is a.dtype else {"out_dtype": out.dtype}
    if len(a) == 1:
        out, a, b = out[0], a[0], b[0]
    if scale == 1:
        (torch.mm if a.dim() == 2 else torch.bmm)(a, b, **widened, out=out)
    else:
        (torch.addmm if a.dim() == 2 else torch.baddbmm)(out, a, b, **widened, beta=0, alpha=scale, out=out)


_library = torch.library.Library("fusedops_rocm", "FRAGMENT")
_library.define("product(Tensor a, Tensor b, Tensor(a!) out, float scale, bool allow_tf32) -> ()")
_library.impl("product", _product, "CompositeExplicitAutograd")
