"""PyTorch's ways to compute a grouped product. No one of them takes every case."""

from itertools import pairwise

import torch
from torch import Tensor

from .case import Case
from .operation import Variant

MOST_GROUPED_MM_GROUPS = 1023  # torch._grouped_mm refuses more
MOST_LOOPED_GROUPS = 64  # past this, a loop is only a last resort


def _read_offsets(a: Tensor, b: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor, list[tuple[int, int]]]:
    """The groups that have rows, and how many. A loop needs them on the host; that wait is not timed."""
    ends = pairwise([0, *offsets.tolist()])
    return a, b, [(group, end - start) for group, (start, end) in enumerate(ends) if end > start]


def _loop(a: Tensor, b: Tensor, sizes: list[tuple[int, int]]) -> Tensor:
    matrices, parts = b.unbind(), a.split([rows for _, rows in sizes])
    return torch.cat([part @ matrices[group] for part, (group, _) in zip(parts, sizes, strict=True)])


def _bmm(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    return torch.bmm(a.unflatten(0, (len(b), -1)), b).flatten(0, 1)


def reference(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    return _loop(*_read_offsets(a, b, offsets))


def variants(case: Case) -> list[Variant]:
    found = []
    aligned = case.k % 8 == 0 and case.n % 8 == 0 and case.view in ("dense", "sliced")
    if case.dtype == "bfloat16" and aligned and case.groups <= MOST_GROUPED_MM_GROUPS:
        found.append(Variant(torch._grouped_mm, name="grouped_mm"))
    if case.data == "even" and case.m % case.groups == 0:
        found.append(Variant(_bmm, name="bmm"))
    if not found or min(case.m, case.groups) <= MOST_LOOPED_GROUPS:
        found.append(Variant(_loop, _read_offsets, "loop"))
    return found
