"""ops.enable: PyTorch's own float32 products on our kernels, by overriding aten's kernels for the device.

The overrides sit below autograd, autocast and every mode, so nothing above them can tell. What they decline, wrong
calls included, goes to the kernel that they replaced.
"""

import threading
import warnings
from collections import deque
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from .._core import compat
from .._core.activations import ACTIVATIONS
from .._native.backends import SERVING, Kernel
from .._native.library import Unavailable

_KERNEL = Kernel("aten_product", backends=("cuda",))
_FLOAT32 = torch.float32

Function = Callable[..., Any]


class Overload(NamedTuple):
    rank: int
    has_addend: bool = True
    activation: str = "none"


_PRODUCTS = {
    "mm": Overload(2, has_addend=False),
    "bmm": Overload(3, has_addend=False),
    "addmm": Overload(2),
    "baddbmm": Overload(3),
    "_addmm_activation": Overload(2, activation="relu"),
}
OVERLOADS = {name + suffix: form for name, form in _PRODUCTS.items() for suffix in ("", ".out")}
OVERLOADS |= {f"{name}_": _PRODUCTS[name] for name in ("addmm", "baddbmm")}


class Observer(Protocol):
    def __call__(self, name: str, a: Tensor, b: Tensor, was_taken: bool) -> None: ...


def _try_ours(rank: int, a: Tensor, b: Tensor, *others: Any) -> Tensor | None:
    """`others` are the private op's last arguments: c, alpha, beta, activation and out."""
    try:
        return _KERNEL.run("ops.enable()", a, a, b, rank, compat.allows_tf32("matmul"), *others)
    except torch.OutOfMemoryError:
        return None  # PyTorch needs no scratch memory


def _try_with_options(
    form: Overload, a: Tensor, b: Tensor, c: Any, alpha: Any = 1, beta: Any = 1, use_gelu: bool = False, out: Any = None
) -> Tensor | None:
    if type(alpha) not in (int, float) or type(beta) not in (int, float):
        return None
    activation = form.activation
    if use_gelu:
        activation = "gelu_tanh" if a.is_cuda else "gelu"  # as PyTorch's kernels have it
    return _try_ours(form.rank, a, b, c, alpha, beta, ACTIVATIONS[activation], out)


def _override(name: str, theirs: Function, keys: Any, observer: Observer | None) -> Function:
    """A declined call pays for each line here, so the two signatures are spelt out."""
    form = OVERLOADS[name]
    rank, is_in_place, has_activation = form.rank, name.endswith("_"), form.activation != "none"

    def product(a: Tensor, b: Tensor, **options: Any) -> Tensor:
        result = None
        if a.dtype is _FLOAT32:
            result = _try_with_options(form, a, b, None, **options) if options else _try_ours(rank, a, b)
        if observer:
            observer(name, a, b, result is not None)
        return theirs(keys, a, b, **options) if result is None else result

    def product_with_addend(c: Tensor, a: Tensor, b: Tensor, **options: Any) -> Tensor:
        result = None
        if a.dtype is _FLOAT32:
            if is_in_place:
                result = _try_with_options(form, a, b, c, out=c, **options)
            elif options or has_activation:
                result = _try_with_options(form, a, b, c, **options)
            else:
                result = _try_ours(rank, a, b, c)
        if observer:
            observer(name, a, b, result is not None)
        return theirs(keys, c, a, b, **options) if result is None else result

    return compat.hidden_from_dynamo(product_with_addend if form.has_addend else product)


@cache
def _say_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=7)


def _dispatch_keys() -> list[str]:
    """Those that the CUDA backend serves. This starts no driver, so a program may still choose its cards."""
    keys = []
    cause = "torch finds no NVIDIA GPU"
    for device_type, backend in SERVING.items():
        if backend.name == "cuda" and torch.get_device_module(device_type).device_count() > 0:
            try:
                keys += [device_type.upper()] if backend.library else []
            except Unavailable as unavailable:
                cause = str(unavailable)
    if not keys:
        _say_once(f"ops.enable() changes nothing: {cause}")
    return keys


class _Overrides:
    """The process's one set of overrides, which is in place while anything asks for it."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.requests: set[Enabled] = set()
        self.observer: Observer | None = None
        self._library: torch.library.Library | None = None
        # Another thread may be waiting for the interpreter inside a kernel that has just been removed.
        self._kept_alive: deque[Any] = deque(maxlen=64 * len(OVERLOADS))

    def update(self) -> None:
        if not self.requests:
            self._library = None  # a Library takes its kernels with it
        elif self._library is None:
            self._library = self._install()

    def _install(self) -> torch.library.Library:
        library = torch.library.Library("aten", "IMPL")
        for key in _dispatch_keys():
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Warning only once for all operators")
                for name in OVERLOADS:
                    theirs = torch.library.get_kernel(f"aten::{name}", key).call_boxed
                    kernel = _override(
                        name, theirs, torch.DispatchKeySet(getattr(torch.DispatchKey, key)), self.observer
                    )
                    library.impl(name, kernel, key, allow_override=True)
                    self._kept_alive.append(torch.library.get_kernel(f"aten::{name}", key))
        return library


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
