"""ops.enable: PyTorch's own float32 products on our kernels, by overriding aten's kernels for the device.

The overrides sit below autograd, autocast and every mode, so nothing above them can tell. What they decline, wrong
calls included, goes to the kernel that they replaced. They are C++, in the versioned library, or Python functions
under a torch for which that was not built.
"""

import threading
import warnings
from collections import deque
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.compat import Function, allows_tf32, hidden_from_dynamo
from .._core.registration import LIBRARY
from .._native import versioned
from .._native.backends import SERVING, Kernel
from .._native.library import REBUILD, Backend, Unavailable, warn_once

_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm", "_addmm_activation")
OVERLOADS = [f"aten::{name}" for name in (*_PRODUCTS, *(f"{name}.out" for name in _PRODUCTS), "addmm_", "baddbmm_")]

_KERNEL = Kernel("aten_product", backends=("cuda",))


@hidden_from_dynamo
def _prepare_device(device: torch.device) -> bool:
    return _KERNEL.find("ops.enable()", device) is not None


LIBRARY.define("prepare_device(Device device) -> bool")  # for the compiled overrides
LIBRARY.impl("prepare_device", _prepare_device, "CompositeExplicitAutograd")

# Another thread may be waiting for the interpreter inside a kernel that has just been removed.
_kept_alive: deque[Any] = deque(maxlen=64 * len(OVERLOADS))


def _python_override(name: str, key: str, offers_every_dtype: bool) -> Function:
    theirs, keys = torch.library.get_kernel(name, key), torch.DispatchKeySet(getattr(torch.DispatchKey, key))
    rank, activates, is_in_place = 3 if "bmm" in name else 2, "activation" in name, name.endswith("_")

    def override(*tensors: Any, **options: Any) -> Tensor:
        c, (a, b) = tensors[0] if len(tensors) == 3 else None, tensors[-2:]
        is_offered = a.dtype is torch.float32 or offers_every_dtype
        if is_offered and {type(options.get("alpha", 1)), type(options.get("beta", 1))} <= {int, float}:
            ours, out = _KERNEL.find("ops.enable()", a.device), {"out": c} if is_in_place else {}
            if ours and (result := ours(a, b, c, rank, activates, allows_tf32("matmul"), **options, **out)) is not None:
                return result
        return theirs.call_boxed(keys, *tensors, **options)

    return hidden_from_dynamo(override)


def _install_in_python(key: str, offers_every_dtype: bool) -> Function:
    """Returns what removes them again."""
    libraries = [torch.library.Library("aten", "IMPL")]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Warning only once for all operators")
        for name in OVERLOADS:
            libraries[0].impl(name, _python_override(name, key, offers_every_dtype), key, allow_override=True)
            _kept_alive.append(torch.library.get_kernel(name, key))
    return libraries.clear  # a Library takes its kernels with it


def served_device() -> tuple[str, Backend]:
    """Its type and backend. This starts no driver, so a program may still choose its cards."""
    for device_type, backend in SERVING.items():
        if backend.name == "cuda" and torch.get_device_module(device_type).device_count() > 0 and backend.library:
            return device_type, backend
    raise Unavailable("torch finds no NVIDIA GPU")


class _Overrides:
    """The process's one set of overrides, which is in place while anything asks for it."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.requests: set[Enabled] = set()
        self.offers_every_dtype = False  # to the backend, which is to count the products
        self._remove: Function | None = None

    def update(self) -> None:
        if self.requests and not self._remove:
            try:
                self._remove = self._install(*served_device())
            except Unavailable as cause:
                warn_once(f"ops.enable() changes nothing: {cause}")
        elif self._remove and not self.requests:
            self._remove()
            self._remove = None

    def _install(self, device_type: str, backend: Backend) -> Function:
        backend.function(_KERNEL.name)  # says so if the library lacks it
        if not (compiled := versioned.library()):
            cure = REBUILD.format(name=backend.name)
            warn_once(f"ops.enable() was not built for torch {torch.__version__}, so small products are slower; {cure}")
            return _install_in_python(device_type.upper(), self.offers_every_dtype)
        names = (" ".join(OVERLOADS), device_type.upper(), f"{backend.namespace}::{_KERNEL.name}")
        compiled.fusedops_install_overrides(*map(str.encode, names), self.offers_every_dtype)
        return compiled.fusedops_remove_overrides


OVERRIDES = _Overrides()


class Enabled:
    """One request for the overrides. A `with` block withdraws it at its end."""

    has_ended = False

    def __enter__(self) -> None:
        with OVERRIDES.lock:
            self.has_ended = False
            OVERRIDES.requests.add(self)
            OVERRIDES.update()

    def __exit__(self, *_: object) -> None:
        with OVERRIDES.lock:
            self.has_ended = True
            OVERRIDES.requests.discard(self)
            OVERRIDES.update()


class Disabled(NamedTuple):
    """The requests that `disable` withdrew. A `with` block renews them at its end."""

    requests: set[Enabled]

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        with OVERRIDES.lock:
            OVERRIDES.requests |= {request for request in self.requests if not request.has_ended}
            OVERRIDES.update()


def enable() -> Enabled:
    """Runs PyTorch's float32 matrix products on our kernels wherever they are expected to win, in every thread.

    It lasts until `disable()`, or as a context manager until the end of the block.
    """
    request = Enabled()
    request.__enter__()
    return request


def disable() -> Disabled:
    """Gives PyTorch its own kernels back. As a context manager, it does so until the end of the block."""
    with OVERRIDES.lock:
        withdrawn, OVERRIDES.requests = OVERRIDES.requests, set()
        OVERRIDES.update()
    return Disabled(withdrawn)
