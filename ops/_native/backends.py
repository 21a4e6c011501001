"""Finds and loads the native libraries, and decides for each call between a kernel and the PyTorch definition."""

import ctypes
import json
import os
import sys
import threading
import warnings
from collections.abc import Callable, Collection
from functools import cache, cached_property
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

REBUILD = "reinstall with `FUSEDOPS_BACKENDS={name} pip install --force-reinstall --no-deps .` in the source folder"

# Dispatch keys under which a private op must not run, since their rules belong to the public op.
_REFUSED_KEYS = ("CompositeExplicitAutograd", "Python", "PreDispatch", "Tracer", "Functionalize", "Batched")
_REFUSED_KEYS += ("FuncTorchDynamicLayerFrontMode", "AutocastCUDA", "AutocastCPU")  # type: ignore[assignment]


class Unavailable(Exception):
    """A backend cannot be loaded, or cannot serve a call. The message names the cause and the cure."""


def find_installed(file_name: str) -> Path | None:
    """A built file of this package. In a checkout that shadows an installed copy, it is that copy's."""
    folders = [Path(__file__).parents[1], *(Path(entry) / "ops" for entry in sys.path)]
    return next((folder / file_name for folder in folders if (folder / file_name).exists()), None)


class Backend:
    """A native library, and the private ops that its binding registers."""

    namespace = "fusedops_native"

    def __init__(self, name: str, device_type: str, *, checks_itself: bool) -> None:
        self.name, self.device_type, self.checks_itself = name, device_type, checks_itself

    @cached_property
    def path(self) -> Path | None:
        return find_installed(f"libfusedops_{self.name}.so")

    @cached_property
    def build_record(self) -> dict[str, str]:
        path = find_installed("_build.json")
        return json.loads(path.read_text()).get(self.name, {}) if path else {}

    @cached_property
    def library(self) -> ctypes.CDLL:
        """The loaded library, which needs no device."""
        cure = REBUILD.format(name=self.name)
        if self.path is None:
            cause = self.build_record.get("problem", "its library is missing")
            raise Unavailable(f"the {self.name} backend was not built ({cause}); {cure}")
        try:
            return self.open(self.path)
        except (OSError, ImportError) as error:
            built_for = self.build_record.get("torch", "unknown")
            raise Unavailable(
                f"the {self.name} backend, built against torch {built_for}, does not load under torch "
                f"{torch.__version__} ({error}); {cure}"
            ) from error

    def open(self, path: Path) -> ctypes.CDLL:
        return ctypes.CDLL(str(path))

    def device_count(self) -> int:
        return self.library.fusedops_device_count()

    def require(self, device: torch.device) -> None:
        """Raises Unavailable unless the backend can run on the device."""
        if self.device_count() == 0:
            cure = "update the driver, or rebuild with a toolkit that it supports"
            raise Unavailable(f"the {self.name} backend finds no device that it can use; {cure}")

    def serves_every_device(self) -> bool:
        """Whether a call may go to the binding without a look at which device it is for."""
        return True

    def function(self, name: str, *, guarded: bool = False) -> Callable[..., Any]:
        """The private op of that name. A guarded one returns None wherever the public op has to run instead."""
        return _private_op(self.namespace, name, guarded)

    def is_capturing(self) -> bool:
        return self.device_type != "cpu" and torch.get_device_module(self.device_type).is_current_stream_capturing()


class GpuBackend(Backend):
    def serves_every_device(self) -> bool:
        """This also makes every card ready, since their calls will not come this way."""
        try:
            for index in range(torch.cuda.device_count()):
                self.require(torch.device("cuda", index))
        except (Unavailable, ValueError):
            return False
        return True


class CudaBackend(GpuBackend):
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
        load_tuning_file(device)


class RocmBackend(GpuBackend):
    def require(self, device: torch.device) -> None:
        super().require(device)
        self.library.fusedops_architectures.restype = ctypes.c_char_p
        built = self.library.fusedops_architectures().decode()
        card = torch.cuda.get_device_properties(device).gcnArchName.partition(":")[0]
        if card not in built.split():
            cure = REBUILD.format(name=self.name)
            raise Unavailable(f"the rocm backend was built for {built}; with PYTORCH_ROCM_ARCH={card}, {cure}")


class AscendBackend(Backend):
    """Ascend has its own binding. Its glue module has `load(path)`, `device_count()`, and a function for each Kernel
    that it serves, with the private op's name and signature, which raises Unavailable for a call that it cannot serve.
    """

    @cached_property
    def glue(self) -> Any:
        return import_module(".ascend", __package__)

    def open(self, path: Path) -> ctypes.CDLL:
        self.glue.load(path)
        return super().open(path)

    def device_count(self) -> int:
        return self.glue.device_count() if self.library else 0

    def function(self, name: str, *, guarded: bool = False) -> Callable[..., Any]:
        return getattr(self.glue, name)

    def serves_every_device(self) -> bool:
        return False  # its glue has to see each call


BACKENDS = {
    "cuda": CudaBackend("cuda", "cuda", checks_itself=False),
    "rocm": RocmBackend("rocm", "cuda", checks_itself=True),
    "ascend": AscendBackend("ascend", "npu", checks_itself=True),
}

# The backend for each type of device. CUDA and ROCm share one, so the user's torch decides.
SERVING = {"cuda": BACKENDS["rocm" if torch.version.hip else "cuda"], "npu": BACKENDS["ascend"]}

_registrations: list[torch.library.Library] = []
_first_use = threading.RLock()


@cache
def _private_op(namespace: str, name: str, guarded: bool) -> Callable[..., Any]:
    if not hasattr(getattr(torch.ops, namespace), name):
        raise Unavailable(f"the library has no {name} kernel; rebuild it from these sources, for this device")
    library = torch.library.Library(namespace, "IMPL")
    _registrations.append(library)
    for key in ("Autograd", "ADInplaceOrView"):
        library.impl(name, torch.library.fallthrough_kernel, key)
    for key in _REFUSED_KEYS if guarded else ():
        library.impl(name, lambda *_: None, key)
    return getattr(getattr(torch.ops, namespace), name).default._op


@cache
def load_tuning_file(device: torch.device) -> None:
    if path := os.environ.get("FUSEDOPS_TUNING_FILE"):
        import_module("..tuning", __package__).load(path, device)


class Kernel:
    """One private op, on whichever backend serves a tensor's device.

    `trial(device)` runs the public op on one small problem and raises AssertionError if the result is wrong. Backends
    that their authors could not try on hardware run it before first use.

    `shortcut` names a private op with one result that may be called with no check but `needs_autograd`, as
    `kernel.shortcut(...)`, whenever `tensor.is_cuda is kernel.shortcut_is_cuda`. If it returns None or raises, make
    the ordinary call. It must not be the op that `name` names.
    """

    instances: ClassVar[list["Kernel"]] = []

    def __init__(
        self,
        name: str,
        *,
        backends: Collection[str] = tuple(BACKENDS),
        trial: Callable[[torch.device], None] | None = None,
        shortcut: str | None = None,
    ) -> None:
        self.name, self.backends, self.trial, self._shortcut_name = name, backends, trial, shortcut
        self.reset()
        Kernel.instances.append(self)

    def reset(self) -> None:
        self._ready: dict[torch.device, Any] = {}
        self._on_trial = False
        self.shortcut: Any = None
        self.shortcut_is_cuda: bool | None = None

    def run(self, op: str, tensor: Tensor, *arguments: Any) -> Any:
        """The private op's result on the device of `tensor`, or None where the PyTorch definition has to run."""
        device = tensor.device
        if tensor.dtype is torch.float64:
            return None
        try:
            function = self._ready.get(device, False)
            if function is False:
                function = self._prepare(device)
            return function(*arguments) if function else None
        except Unavailable as cause:
            fall_back(op, str(cause))
            return None
        except RuntimeError as error:
            if str(error).startswith("out of memory"):
                raise torch.OutOfMemoryError(f"{op}: {device} is {error}") from None
            raise

    def _prepare(self, device: torch.device) -> Callable[..., Any] | None:
        backend = SERVING.get(device.type)
        if backend is None:
            self._ready[device] = None
            return None
        if backend.name not in self.backends:
            raise Unavailable(f"the {backend.name} backend has no kernel for it")
        with _first_use:
            backend.require(device)
            function = backend.function(self.name)
            if backend.checks_itself and self.trial:
                if self._on_trial or backend.is_capturing():
                    return function
                self._run_trial(self.trial, backend, device)
            self._ready[device] = function
            if self._shortcut_name and backend.serves_every_device():
                self.shortcut = backend.function(self._shortcut_name, guarded=True)
                self.shortcut_is_cuda = device.type == "cuda"
        return function

    def _run_trial(self, trial: Callable[[torch.device], None], backend: Backend, device: torch.device) -> None:
        self._on_trial = True
        try:
            with torch.no_grad(), torch._C._DisableAutocast():
                trial(device)
        except AssertionError as error:
            raise RuntimeError(
                f"fusedops: the {backend.name} backend's {self.name} kernel failed its first-use check on {device}: "
                f"{error}. Please report it with the output of `python -m ops info`; reinstalling with "
                "FUSEDOPS_BACKENDS=none runs PyTorch's own ops instead."
            ) from error
        finally:
            self._on_trial = False


_warned: set[str] = set()


def fall_back(op: str, cause: str) -> None:
    """Says, once for each cause, that the PyTorch definition runs where a kernel was expected."""
    if os.environ.get("FUSEDOPS_REQUIRE_NATIVE", "0") not in ("", "0"):
        raise RuntimeError(f"{op}: FUSEDOPS_REQUIRE_NATIVE is set, but {cause}") from None
    if cause not in _warned:
        _warned.add(cause)
        warnings.warn(f"fusedops runs {op} on PyTorch's own ops: {cause}", RuntimeWarning, stacklevel=2)
