"""The ways in which a block's operands can pass through L1, for each of Matmul's templates.

Norm copies one base tile at a time, so any buffer of two tiles overlaps copies with products. MDL copies a whole step
at once, so an operand that keeps changing needs room for two steps, and longer steps run faster.
"""

from collections.abc import Iterator
from typing import NamedTuple

from . import chips
from .cube_tiling import A_STAYS, B_STAYS
from .problem import Problem, ceil_div

LONGEST_NORM_STEP = 4  # base tiles of K in one half of an operand's double buffer


class Operand(NamedTuple):
    """A core's share of a or b. A line is a row of a, or a column of b, that is baseK long."""

    lines: int  # in a base tile
    tiles: int  # along M or N
    k_is_dense: bool


class Stage(NamedTuple):
    """An operand's buffer in L1, in base tiles."""

    step: int  # along M or N
    step_k: int
    buffers: int

    @property
    def depth(self) -> int:
        return self.step * self.step_k * self.buffers


Staging = tuple[int, Stage, Stage]  # iterateOrder, a's stage and b's


def stagings(problem: Problem, a: Operand, b: Operand, base_k: int, room: int) -> Iterator[Staging]:
    """`room` is L1's, in lines."""
    deep = ceil_div(problem.k, base_k)
    if problem.template == "mdl" or (a.lines + b.lines) * deep > room:
        streamed = _streamed(problem, base_k, room // (a.lines + b.lines))
        yield B_STAYS, streamed, streamed
    for a_stage, b_stage in _with_one_held(problem, a, b, base_k, room):
        yield A_STAYS, a_stage, b_stage
    for b_stage, a_stage in _with_one_held(problem, b, a, base_k, room):
        yield B_STAYS, a_stage, b_stage


def _with_one_held(
    problem: Problem, held: Operand, passing: Operand, base_k: int, room: int
) -> Iterator[tuple[Stage, Stage]]:
    """All of K stays in L1 for a strip of one operand's tiles, while the other's pass by."""
    deep, is_mdl = ceil_div(problem.k, base_k), problem.template == "mdl"

    def fits_one_copy(operand: Operand) -> bool:
        return not is_mdl or operand.k_is_dense or problem.k <= chips.TALLEST_COPY

    if not fits_one_copy(held):
        return
    whole = Stage(1, deep, 2 if is_mdl and passing.tiles > 1 else 1)
    strip = (room - passing.lines * whole.depth) // (held.lines * deep)
    if strip > 0 and fits_one_copy(passing):
        longest = max(chips.TALLEST_COPY // held.lines, 1) if is_mdl else strip
        yield Stage(min(strip, held.tiles, longest) if passing.tiles > 1 else 1, deep, 1), whole
    elif (tiles_left := (room - held.lines * deep) // passing.lines) >= 2:
        yield Stage(1, deep, 1), _streamed(problem, base_k, tiles_left)


def _streamed(problem: Problem, base_k: int, tiles: int) -> Stage:
    """A double buffer in the room of that many base tiles."""
    deep = ceil_div(problem.k, base_k)
    if problem.template == "norm":
        return Stage(1, min(tiles // 2, LONGEST_NORM_STEP, ceil_div(deep, 2)), 2)
    step = min(tiles // 2, chips.TALLEST_COPY // base_k, deep)
    aligned = max(chips.ALIGNMENT_BYTES // (base_k * problem.element_bytes), 1)
    return Stage(1, step // aligned * aligned if aligned < step < deep else step, 2)
