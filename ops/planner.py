"""The CUDA backend's planner, which chooses a kernel and its options for each product. It needs no GPU.

backends/cuda/planner_abi.h describes the text of signatures and plans.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from ._native.backends import BACKENDS, SERVING

H100 = (90, 132)  # compute capability and multiprocessor count

_forced = [""]


class Candidate(NamedTuple):
    plan: str
    microseconds: float  # modelled
    scratch_bytes: int


def _call(name: str, *arguments: str | int, returns: Any = ctypes.c_char_p) -> Any:
    backend = SERVING["cuda"] if name == "last_plan" else BACKENDS["cuda"]  # ROCm's library names its plans too
    function = backend.library[f"fusedops_{name}"]
    function.restype = returns
    result = function(*(value.encode() if isinstance(value, str) else value for value in arguments))
    return result if result is None else result.decode()


def card(device: torch.device | int | None = None) -> tuple[int, int]:
    """The compute capability and multiprocessor count of a CUDA device; an H100's where there is none."""
    if not torch.cuda.is_available():
        return H100
    properties = torch.cuda.get_device_properties(device)
    return properties.major * 10 + properties.minor, properties.multi_processor_count


def kernel_names() -> list[str]:
    return _call("kernel_names").splitlines()


def candidate_plans(signature: str, on: tuple[int, int] | None = None) -> list[Candidate]:
    """Every plan that can run the problem on a `card`, by default the current one, cheapest first."""
    text = _call("candidate_plans", signature, *(on or card()))
    if text is None:
        raise ValueError(
            f"expected a signature such as 'float16 float16 1 64 64 64 row col row plain', got {signature!r}"
        )
    rows = (line.split("\t") for line in text.splitlines())
    return [Candidate(plan, float(microseconds), int(scratch)) for plan, microseconds, scratch in rows]


def last_plan() -> tuple[str, str]:
    """The signature and plan of this thread's latest product; both empty before the first."""
    signature, _, plan = _call("last_plan").partition("\t")
    return signature, plan


@contextmanager
def force_plan(prefix: str) -> Iterator[None]:
    """Restricts the whole process to plans that start with `prefix`: "portable", "library", a kernel's name or a
    whole plan. "kernels" stands for every plan but the library's.
    """
    _call("force_plan", prefix, returns=None)
    _forced.append(prefix)
    try:
        yield
    finally:
        _forced.pop()
        _call("force_plan", _forced[-1], returns=None)


def pin_plan(device: int, signature: str, plan: str) -> None:
    """Makes `plan` the choice for the signature, and for those whose m rounds up to the same power of two."""
    if problem := _call("pin_plan", device, signature, plan):
        raise ValueError(problem)


def clear_pinned_plans() -> None:
    _call("clear_pinned_plans", returns=None)
