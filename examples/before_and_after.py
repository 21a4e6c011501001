"""What the model examples share: the device, and timing."""

from collections.abc import Callable

import torch

from ops.bench.report import describe_machine
from ops.bench.timing import measure

DEVICE = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def print_times(what: str, before: Callable[[], object], after: Callable[[], object], seconds: float = 0.2) -> None:
    """Wall-clock time from Python: the median of turns that the two take."""
    original, fused = (time / 1000 for time in measure([[before], [after]], DEVICE, False, seconds))
    where = describe_machine(DEVICE)["device"]
    print(f"{what} on {where}: {original:.3f} ms before, {fused:.3f} ms after, {original / fused:.2f}x")


def relative_error(result: torch.Tensor, expected: torch.Tensor) -> float:
    return ((result - expected).norm() / expected.norm()).item()
