"""Tuning files: plans that ``python -m ops tune`` measured to be the fastest on one kind of card."""

import os
from functools import cache
from pathlib import Path

import torch

from .. import planner
from .._core.compat import cuda_device_index
from .._native.cuda import CudaBackend
from .file import Identity, still_offered

__all__ = ["load", "unload"]


def load(path: str | os.PathLike[str], device: torch.device | int | None = None) -> int:
    """Makes the file's plans the choice on a CUDA device (by default the current one), and returns their number.

    Plans that this build lacks are left out, with a warning. A file that is damaged, or was made for another card,
    raises ValueError and changes nothing.
    """
    index = cuda_device_index(device, optional=True)
    entries = still_offered(Path(path), Identity.of(index))
    for entry in entries:
        planner.pin_plan(index, entry.signature, entry.plan)
    return len(entries)


def unload() -> None:
    """Returns every device to the planner's own choices."""
    planner.clear_pinned_plans()


@cache
def load_tuning_file(device: torch.device) -> None:
    if path := os.environ.get("FUSEDOPS_TUNING_FILE"):
        load(path, device)


CudaBackend.before_use.append(load_tuning_file)
