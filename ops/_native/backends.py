"""Which backend serves each device, and for each call the choice between a kernel and the PyTorch definition."""

import os
import threading
import warnings
from collections.abc import Callable, Collection
from typing import Any, ClassVar

import torch
from torch import Tensor

from .._core.compat import autocast_off
from .ascend import AscendBackend
from .cuda import CudaBackend
from .library import Backend, Unavailable
from .rocm import RocmBackend

BACKENDS = {
    "cuda": CudaBackend("cuda", "cuda", checks_itself=False),
    "rocm": RocmBackend("rocm", "cuda", checks_itself=True),
    "ascend": AscendBackend("ascend", "npu", checks_itself=True),
}

# The backend for each type of device. CUDA and ROCm share one, so the user's torch decides.
SERVING = {"cuda": BACKENDS["rocm" if torch.version.hip else "cuda"], "npu": BACKENDS["ascend"]}

_first_use = threading.RLock()


class Kernel:
    """One private op, on whichever backend serves a tensor's device.

    `trial(device)` runs the public op on one small problem and raises AssertionError if the result is wrong. Backends
    that their authors could not try on hardware run it before first use.

    `shortcuts` name further private ops, each with one result, for the bypass: call `kernel.shortcuts[name](...)` if
    `needs_no_dispatch(kernel.shortcut_is_cuda, ...)`. They return None for what they refuse, and under modes,
    transforms and tracers. The registered op then serves the call, or says what is wrong with it.

    An `optional` kernel only saves time, so a backend that lacks it gets no warning.
    """

    instances: ClassVar[list["Kernel"]] = []

    def __init__(
        self,
        name: str,
        *,
        backends: Collection[str] = tuple(BACKENDS),
        trial: Callable[[torch.device], None] | None = None,
        shortcuts: Collection[str] = (),
        optional: bool = False,
    ) -> None:
        self.name, self.backends, self.trial = name, backends, trial
        self._shortcut_names, self._is_optional = shortcuts, optional
        self.reset()
        Kernel.instances.append(self)

    def reset(self) -> None:
        self._ready: dict[torch.device, Any] = {}
        self._on_trial = False
        self.shortcuts: dict[str, Any] = {}
        self.shortcut_is_cuda: bool | None = None  # `is_cuda` of the tensors that need no look at their device

    def run(self, op: str, tensor: Tensor, *arguments: Any) -> Any:
        """The private op's result on the device of `tensor`, or None where the PyTorch definition has to run."""
        if tensor.dtype is torch.float64:
            return None
        try:
            function = self._ready.get(tensor.device) or self.find(op, tensor.device)
            return function and function(*arguments)
        except Unavailable as cause:  # a backend that plans in Python may refuse one call
            return self._do_without(op, cause)
        except RuntimeError as error:
            raise explained(error, op, tensor.device) from None

    def find(self, op: str, device: torch.device) -> Any:
        """The private op for the device, or None."""
        try:
            return self._ready[device] if device in self._ready else self._prepare(device)
        except Unavailable as cause:
            return self._do_without(op, cause)

    def _do_without(self, op: str, cause: Unavailable) -> Any:
        if not self._is_optional:
            fall_back(op, str(cause))

    def _prepare(self, device: torch.device) -> Callable[..., Any] | None:
        backend = SERVING.get(device.type)
        if backend is None or (self._is_optional and backend.name not in self.backends):
            self._ready[device] = None
            return None
        if backend.name not in self.backends:
            raise Unavailable(f"the {backend.name} backend has no kernel for it")
        with _first_use:
            backend.require(device)
            function, self.namespace = backend.function(self.name), backend.namespace
            if backend.checks_itself and self.trial:
                if self._on_trial or backend.is_capturing():
                    return function
                self._run_trial(self.trial, backend, device)
            self._ready[device] = function
            if backend.serves_every_device():
                self.shortcuts = {name: backend.function(f"{name}_shortcut") for name in self._shortcut_names}
                self.shortcut_is_cuda = device.type == "cuda"
        return function

    def _run_trial(self, trial: Callable[[torch.device], None], backend: Backend, device: torch.device) -> None:
        self._on_trial = True
        try:
            with torch.no_grad(), autocast_off():
                trial(device)
        except AssertionError as error:
            raise RuntimeError(
                f"fusedops: the {backend.name} backend's {self.name} kernel failed its first-use check on {device}: "
                f"{error}. Please report it with the output of `python -m ops info`; reinstalling with "
                "FUSEDOPS_BACKENDS=none runs PyTorch's own ops instead."
            ) from error
        finally:
            self._on_trial = False


def explained(error: RuntimeError, op: str, device: torch.device) -> RuntimeError:
    """The binding can only raise RuntimeError, also where callers expect torch's own type."""
    return torch.OutOfMemoryError(f"{op}: {device} is {error}") if str(error).startswith("out of memory") else error


_warned: set[str] = set()


def fall_back(op: str, cause: str) -> None:
    """Says, once for each cause, that the PyTorch definition runs where a kernel was expected."""
    if os.environ.get("FUSEDOPS_REQUIRE_NATIVE", "0") not in ("", "0"):
        raise RuntimeError(f"{op}: FUSEDOPS_REQUIRE_NATIVE is set, but {cause}") from None
    if cause not in _warned:
        _warned.add(cause)
        warnings.warn(f"fusedops runs {op} on PyTorch's own ops: {cause}", RuntimeWarning, stacklevel=2)
