"""The validator: the vendor's documented rules for a tiling, checked apart from the search.

CANN's Matmul accepts breaches of several of them without complaint.
"""

from collections.abc import Iterator
from typing import NamedTuple

from . import chips
from .chips import Chip
from .cube_tiling import CubeTiling
from .problem import ACCUMULATOR_BYTES, FRACTAL, Problem, ceil_div

_POSITIVE_FIELDS = (*CubeTiling._fields[: CubeTiling._fields.index("isBias")], "stepKa", "stepKb")
_CHOICES = {"isBias": (0, 1), "iterateOrder": (0, 1), "dbL0A": (1, 2), "dbL0B": (1, 2), "dbL0C": (1, 2)}


class Buffer(NamedTuple):
    name: str
    used: int
    capacity: int


def buffers(tiling: CubeTiling, problem: Problem) -> list[Buffer]:
    """Bytes of each on-chip buffer that the tiling takes."""
    a_tile = tiling.baseM * tiling.baseK * problem.element_bytes
    b_tile = tiling.baseN * tiling.baseK * problem.element_bytes
    bias = tiling.baseN * ACCUMULATOR_BYTES * tiling.isBias
    return [
        Buffer("L0A", a_tile * tiling.dbL0A, chips.L0_OPERAND_BYTES),
        Buffer("L0B", b_tile * tiling.dbL0B, chips.L0_OPERAND_BYTES),
        Buffer("L0C", tiling.baseM * tiling.baseN * ACCUMULATOR_BYTES * tiling.dbL0C, chips.L0C_BYTES),
        Buffer("bias table", bias, chips.BIAS_TABLE_BYTES),
        Buffer("L1", a_tile * tiling.depthA1 + b_tile * tiling.depthB1 + bias, chips.L1_BYTES),
        Buffer("UB", chips.KERNEL_UB_BYTES, chips.UB_BYTES),
    ]


def violations(tiling: CubeTiling, problem: Problem, chip: Chip) -> list[str]:
    """One sentence for each broken rule. The MDL template has those of Norm and two more."""
    if out_of_range := list(_range_violations(tiling)):
        return out_of_range  # the other rules divide by these fields
    return [
        *_shape_violations(tiling, problem, chip),
        *_tile_violations(tiling, problem),
        *(_mdl_violations(tiling) if problem.template == "mdl" else ()),
    ]


def _range_violations(tiling: CubeTiling) -> Iterator[str]:
    for name, value in tiling._asdict().items():
        if name in _POSITIVE_FIELDS and value < 1:
            yield f"{name} must be positive, got {value}"
        if name in _CHOICES and value not in _CHOICES[name]:
            yield f"{name} must be {' or '.join(map(str, _CHOICES[name]))}, got {value}"


def _shape_violations(tiling: CubeTiling, problem: Problem, chip: Chip) -> Iterator[str]:
    down, across = tiling.grid
    expected = {
        "M": problem.m,
        "N": problem.n,
        "Ka": problem.k,
        "Kb": problem.k,
        "singleCoreK": problem.k,
        "isBias": int(problem.bias),
        "usedCoreNum": down * across,
    }
    for name, value in expected.items():
        if getattr(tiling, name) != value:
            yield f"{name} must be {value}, got {getattr(tiling, name)}"
    if tiling.usedCoreNum > chip.vector_cores:
        yield f"usedCoreNum is {tiling.usedCoreNum}, and {chip.name} has {chip.vector_cores} vector cores"


def _tile_violations(tiling: CubeTiling, problem: Problem) -> Iterator[str]:
    # Where K is the stored row of both operands, baseK need only fill 32-byte blocks.
    k_multiple = 32 // problem.element_bytes if problem.transpose_b and not problem.transpose_a else FRACTAL
    for name, multiple in (("baseM", FRACTAL), ("baseN", FRACTAL), ("baseK", k_multiple)):
        if getattr(tiling, name) % multiple:
            yield f"{name} must be a multiple of {multiple}, got {getattr(tiling, name)}"
    for name, step in (("depthA1", tiling.stepM * tiling.stepKa), ("depthB1", tiling.stepN * tiling.stepKb)):
        if getattr(tiling, name) not in (step, 2 * step):
            yield f"{name} must be once or twice its steps' product, {step}, got {getattr(tiling, name)}"
    for buffer in buffers(tiling, problem):
        if buffer.used > buffer.capacity:
            yield f"the tile needs {buffer.used:,} bytes of {buffer.name}, which holds {buffer.capacity:,}"


def _mdl_violations(tiling: CubeTiling) -> Iterator[str]:
    a_loops, b_loops = (ceil_div(tiling.singleCoreK, tiling.baseK * step) for step in (tiling.stepKa, tiling.stepKb))
    for name, loops in (("stepM", a_loops), ("stepN", b_loops)):
        if loops > 1 and getattr(tiling, name) > 1:
            yield f"{name} must be 1 unless L1 holds all of its operand's K"
    if max(a_loops, b_loops) % min(a_loops, b_loops):
        yield f"one operand's count of loops over K must divide the other's, got {a_loops} and {b_loops}"
