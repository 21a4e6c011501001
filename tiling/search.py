"""The generator: searches grids of cores, base tiles and uses of L1 for the least modelled cost."""

from collections.abc import Iterator
from functools import lru_cache
from math import isqrt
from typing import NamedTuple

from . import chips, rules
from .cost import BlockCost
from .cube_tiling import A_STAYS, B_STAYS, CubeTiling
from .problem import ACCUMULATOR_BYTES, FRACTAL, Problem, TilingError, ceil_div, round_up

L0C_ELEMENTS = chips.L0C_BYTES // ACCUMULATOR_BYTES
WIDEST_TILE = chips.BIAS_TABLE_BYTES // ACCUMULATOR_BYTES  # kept without a bias too: wider ones leave baseK tiny
LONGEST_STEP = 4  # base tiles of K in one half of an operand's double buffer


class _UseOfL1(NamedTuple):
    a_reads: int
    b_reads: int
    order: int
    a_held: int  # base tiles along M whose whole K stays in L1; 0 streams the operand
    b_held: int


class _Choice(NamedTuple):
    cycles: float
    bytes_moved: int  # by all cores; this and the next break ties
    instructions: int
    block: tuple[int, int]
    tile: tuple[int, int, int]
    l1: _UseOfL1


@lru_cache(maxsize=4096)
def generate(
    problem: Problem, soc: str = "Ascend910B1", *, cores: int | None = None, base: tuple[int, int] | None = None
) -> CubeTiling:
    """The cheapest tiling found that uses at most `cores` vector cores and, if given, the base tile (baseM, baseN).

    Raises TilingError, naming the limit, where there is none.
    """
    chip = chips.chip_named(soc)
    cores = chip.vector_cores if cores is None else cores
    if not 1 <= cores <= chip.vector_cores:
        raise TilingError(f"cores must be from 1 to {chip.vector_cores}, the vector cores of {chip.name}, got {cores}")
    if base:
        m, n, k = problem.m, problem.n, problem.k
        leanest = CubeTiling(1, m, n, k, k, m, n, k, *base, FRACTAL, isBias=int(problem.bias))
        _require_valid(leanest, problem, chip)
    tiling = _to_tiling(problem, _cheapest(problem, cores, base))
    _require_valid(tiling, problem, chip)
    return tiling


def _require_valid(tiling: CubeTiling, problem: Problem, chip: chips.Chip) -> None:
    if broken := rules.violations(tiling, problem, chip):
        raise TilingError(f"base tile {tiling.baseM} x {tiling.baseN}: {'; '.join(broken)}")


def _cheapest(problem: Problem, cores: int, base: tuple[int, int] | None) -> _Choice:
    grids = []
    for rows, columns in _blocks(problem, cores):
        used = ceil_div(problem.m, rows) * ceil_div(problem.n, columns)
        grids.append((BlockCost(problem, rows, columns, used), used))
    grids.sort(key=lambda grid: grid[0].cycles(1, 1, 1))  # a lower bound for the grid
    best = _cheapest_on_grid(problem, *grids[0], base)
    for block, used in grids[1:]:
        if block.cycles(1, 1, 1) > best.cycles:
            break
        best = min(best, _cheapest_on_grid(problem, block, used, base))
    return best


def _blocks(problem: Problem, cores: int) -> set[tuple[int, int]]:
    """Rows and columns of a core's block, for each grid that has no room for another row or column of cores."""
    sides = range(1, isqrt(cores) + 1)
    grids = {(1, 1), *((side, cores // side) for side in sides), *((cores // side, side) for side in sides)}
    return {(_even_part(problem.m, down), _even_part(problem.n, across)) for down, across in grids}


def _even_part(size: int, parts: int) -> int:
    return round_up(ceil_div(size, parts))


def _evened(size: int, limit: int) -> int:
    """The shortest tile side that covers `size` in as few tiles as the longest side within `limit` does."""
    return _even_part(size, ceil_div(size, max(limit // FRACTAL, 1) * FRACTAL))


def _tiles(block: BlockCost) -> set[tuple[int, int]]:
    widths = {_evened(block.columns, limit) for limit in range(WIDEST_TILE, 0, -4 * FRACTAL)}
    return {(_evened(block.rows, min(L0C_ELEMENTS // width, WIDEST_TILE)), width) for width in widths}


def _cheapest_on_grid(problem: Problem, block: BlockCost, used: int, base: tuple[int, int] | None) -> _Choice:
    options = []
    for base_m, base_n in [base] if base else _tiles(block):
        base_k = _evened(block.depth, chips.L0_OPERAND_BYTES // (2 * max(base_m, base_n) * problem.element_bytes))
        tile = base_m, base_n, base_k
        down, across = ceil_div(block.rows, base_m), ceil_div(block.columns, base_n)
        deep = ceil_div(block.depth, base_k)
        uses = _uses_of_l1(_l1_lines(problem, tile), base_m, base_n, down, across, deep)
        moved, l1 = min((block.bytes_moved(use.a_reads, use.b_reads), use) for use in uses)
        instructions = down * across * deep
        cycles = block.cycles(instructions, l1.a_reads, l1.b_reads)
        options.append(_Choice(cycles, used * moved, instructions, (block.rows, block.columns), tile, l1))
    return min(options)


def _l1_lines(problem: Problem, tile: tuple[int, int, int]) -> int:
    """L1's room, counted in rows of A or columns of B that are baseK long."""
    _, base_n, base_k = tile
    return (chips.L1_BYTES - base_n * ACCUMULATOR_BYTES * problem.bias) // (base_k * problem.element_bytes)


def _uses_of_l1(lines: int, base_m: int, base_n: int, down: int, across: int, deep: int) -> Iterator[_UseOfL1]:
    a_strip, b_strip = base_m * deep, base_n * deep
    if a_strip + b_strip <= lines:
        a_held, b_held = min((lines - b_strip) // a_strip, down), min((lines - a_strip) // b_strip, across)
        yield _UseOfL1(1, ceil_div(down, a_held) if across > 1 else 1, A_STAYS, a_held if across > 1 else 1, 1)
        yield _UseOfL1(ceil_div(across, b_held) if down > 1 else 1, 1, B_STAYS, 1, b_held if down > 1 else 1)
        return
    yield _UseOfL1(across, down, B_STAYS, 0, 0)
    if a_strip + 2 * base_n <= lines:
        yield _UseOfL1(1, down, A_STAYS if down > 1 else B_STAYS, 1, 0)
    if b_strip + 2 * base_m <= lines:
        yield _UseOfL1(across, 1, B_STAYS, 0, 1)


def _to_tiling(problem: Problem, choice: _Choice) -> CubeTiling:
    m, n, k = problem.m, problem.n, problem.k
    rows, columns = min(choice.block[0], m), min(choice.block[1], n)
    base_m, base_n, base_k = choice.tile
    deep = ceil_div(k, base_k)
    # Operands that L1 does not hold stream through double buffers in the room that is left.
    _, _, order, a_held, b_held = choice.l1
    room = _l1_lines(problem, choice.tile) - (base_m * a_held + base_n * b_held) * deep
    streamed_lines = base_m * (not a_held) + base_n * (not b_held)
    step = min(room // max(2 * streamed_lines, 1), LONGEST_STEP, ceil_div(deep, 2))
    (step_a, depth_a), (step_b, depth_b) = (
        (deep, held * deep) if held else (step, 2 * step) for held in (a_held, b_held)
    )
    l0_lines = chips.L0_OPERAND_BYTES // (base_k * problem.element_bytes)
    tiling = CubeTiling(
        *(ceil_div(m, rows) * ceil_div(n, columns), m, n, k, k, rows, columns, k, *choice.tile),
        depthA1=depth_a,
        depthB1=depth_b,
        stepM=max(a_held, 1),
        stepN=max(b_held, 1),
        stepKa=step_a,
        stepKb=step_b,
        isBias=int(problem.bias),
        iterateOrder=order,
        dbL0A=min(l0_lines // base_m, 2),
        dbL0B=min(l0_lines // base_n, 2),
    )
    used = {buffer.name: buffer.used for buffer in rules.buffers(tiling, problem)}
    return tiling._replace(shareL1Size=used["L1"], shareL0CSize=used["L0C"])
