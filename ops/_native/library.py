"""A backend's native library: finding it, loading it, and the private ops that its binding registers."""

import ctypes
import json
import sys
import warnings
from collections.abc import Callable
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import torch

from .._core import compat

REBUILD = "reinstall with `FUSEDOPS_BACKENDS={name} pip install --force-reinstall --no-deps .` in the source folder"

# Dispatch keys under which a shortcut must not run, since their rules belong to the public op.
_REFUSED_KEYS = (
    *("Python", "PreDispatch", "Tracer", "Functionalize", "Batched", "FuncTorchDynamicLayerFrontMode"),
    *("NestedTensorCUDA", "NestedTensorCPU"),
    "CompositeExplicitAutograd",  # other devices and layouts
)
_registrations: list[torch.library.Library] = []


class Unavailable(Exception):
    """A backend cannot be loaded, or cannot serve a call. The message names the cause and the cure."""


@cache
def warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=3)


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

    def function(self, name: str) -> Callable[..., Any]:
        """The private op of that name. A shortcut returns None wherever the public op has to run instead."""
        return _private_op(self.namespace, name)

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


@cache
def _private_op(namespace: str, name: str) -> Callable[..., Any]:
    if not hasattr(getattr(torch.ops, namespace), name):
        raise Unavailable(f"the library has no {name} kernel; rebuild it from these sources, for this device")
    library = torch.library.Library(namespace, "IMPL")
    _registrations.append(library)
    for key in ("Autograd", "ADInplaceOrView"):
        library.impl(name, torch.library.fallthrough_kernel, key)
    for key in _REFUSED_KEYS if name.endswith("_shortcut") else ():
        library.impl(name, lambda *_: None, key)
    return compat.native_function(getattr(getattr(torch.ops, namespace), name).default)
