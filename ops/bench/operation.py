"""What the benchmark needs to know about an op."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from .case import Case

Inputs = tuple[Tensor, ...]


def _unchanged(*inputs: Tensor) -> Inputs:
    return inputs


@dataclass(frozen=True)
class Variant:
    """One way to compute a case: ``function(*prepare(*inputs))``, of which only ``function`` is timed."""

    function: Callable[..., Any]
    prepare: Callable[..., tuple[Any, ...]] = _unchanged
    name: str = ""


# A contender's variants for a case. The fastest stands for it; none means that it cannot take the case.
Contender = Callable[[Case], Sequence[Variant]]


def product_flops(case: Case) -> float:
    return 2.0 * case.batch * case.m * case.n * case.k


@dataclass(frozen=True)
class Operation:
    inputs: Callable[[Case], Inputs]
    ours: Callable[[Case], Variant]
    eager: Callable[[Case], Variant]
    others: Mapping[str, Contender] = field(default_factory=dict)
    reference: Callable[..., Tensor] | None = None  # where `eager` cannot run in float64
    flops: Callable[[Case], float] = product_flops
    weight_bits: int | None = None  # set when the second input is read in a quantised form
    tolerance: float = 0.0  # relative RMS error allowed on top of the dtype's
    rows_are_independent: bool = False  # each row of the result needs only that row of the first input
