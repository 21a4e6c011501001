"""The generator: searches grids of cores, base tiles and uses of L1 for the least modelled cost."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from math import isqrt

from . import chips, rules
from .cost import BlockCost, Cost
from .cube_tiling import CubeTiling
from .problem import ACCUMULATOR_BYTES, FRACTAL, Problem, TilingError, ceil_div, round_up
from .staging import Operand, stagings

L0C_ELEMENTS = chips.L0C_BYTES // ACCUMULATOR_BYTES
WIDEST_TILE = chips.BIAS_TABLE_BYTES // ACCUMULATOR_BYTES  # kept without a bias too: wider ones leave baseK tiny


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
    tiling = _cheapest(problem, cores, base)
    _require_valid(tiling, problem, chip)
    used = {buffer.name: buffer.used for buffer in rules.buffers(tiling, problem)}
    return tiling._replace(shareL1Size=used["L1"], shareL0CSize=used["L0C"])


def _require_valid(tiling: CubeTiling, problem: Problem, chip: chips.Chip) -> None:
    if broken := rules.violations(tiling, problem, chip):
        raise TilingError(f"base tile {tiling.baseM} x {tiling.baseN}: {'; '.join(broken)}")


def _cheapest(problem: Problem, cores: int, base: tuple[int, int] | None) -> CubeTiling:
    def cheapest_for(block: BlockCost) -> tuple[Cost, CubeTiling]:
        tiles = [base] if base else _tiles(problem, block)
        return min((block.of(t, t.iterateOrder), t) for tile in tiles for t in _tilings(problem, block, *tile))

    first, *others = sorted(
        (BlockCost(problem, *sides) for sides in _blocks(problem, cores)), key=BlockCost.lower_bound
    )
    best = cheapest_for(first)
    for block in others:
        if block.lower_bound() > best[0].cycles:
            break
        best = min(best, cheapest_for(block))
    return best[1]


def _blocks(problem: Problem, cores: int) -> set[tuple[int, int]]:
    """Rows and columns of a core's block, for each grid that has no room for another row or column of cores."""
    sides = range(1, isqrt(cores) + 1)
    grids = {(1, 1), *((side, cores // side) for side in sides), *((cores // side, side) for side in sides)}
    row_units, column_units = {FRACTAL}, {FRACTAL}
    if problem.template == "mdl":
        aligned = chips.ALIGNMENT_BYTES // problem.element_bytes
        row_units.add(aligned if problem.transpose_a else FRACTAL)
        column_units.add(chips.ALIGNMENT_BYTES // ACCUMULATOR_BYTES if problem.transpose_b else aligned)
    return {
        (_even_part(problem.m, down, row_unit), _even_part(problem.n, across, column_unit))
        for (down, across), row_unit, column_unit in product(grids, row_units, column_units)
    }


def _even_part(size: int, parts: int, unit: int = FRACTAL) -> int:
    return min(round_up(ceil_div(size, parts), unit), round_up(size))


def _evened(size: int, limit: int) -> int:
    """The shortest tile side that covers `size` in as few tiles as the longest side within `limit` does."""
    return _even_part(size, ceil_div(size, max(limit // FRACTAL, 1) * FRACTAL))


def _aligned(size: int, limit: int) -> int:
    """All of `size` if that is within `limit`; else a power of two, of which some multiple is aligned."""
    return size if size <= limit else max(1 << limit.bit_length() - 1, FRACTAL)


def _tiles(problem: Problem, block: BlockCost) -> set[tuple[int, int]]:
    is_mdl = problem.template == "mdl"
    width_within = _aligned if is_mdl else _evened
    height_within = _aligned if is_mdl and problem.transpose_a else _evened
    widths = {width_within(block.columns, limit) for limit in range(WIDEST_TILE, 0, -4 * FRACTAL)}
    return {(height_within(block.rows, min(L0C_ELEMENTS // width, WIDEST_TILE)), width) for width in widths}


def _tilings(problem: Problem, block: BlockCost, base_m: int, base_n: int) -> Iterator[CubeTiling]:
    m, n, k = problem.m, problem.n, problem.k
    depth_within = _aligned if problem.template == "mdl" else _evened
    base_k = depth_within(block.depth, chips.L0_OPERAND_BYTES // (2 * max(base_m, base_n) * problem.element_bytes))
    line_bytes = base_k * problem.element_bytes
    l0_lines = chips.L0_OPERAND_BYTES // line_bytes
    l1_lines = (chips.L1_BYTES - base_n * ACCUMULATOR_BYTES * problem.bias) // line_bytes
    a = Operand(base_m, ceil_div(block.rows, base_m), not problem.transpose_a)
    b = Operand(base_n, ceil_div(block.columns, base_n), problem.transpose_b)
    for order, a_stage, b_stage in stagings(problem, a, b, base_k, l1_lines):
        yield CubeTiling(
            *(block.cores, m, n, k, k, min(block.rows, m), min(block.columns, n), k, base_m, base_n, base_k),
            depthA1=a_stage.depth,
            depthB1=b_stage.depth,
            stepM=a_stage.step,
            stepN=b_stage.step,
            stepKa=a_stage.step_k,
            stepKb=b_stage.step_k,
            isBias=int(problem.bias),
            iterateOrder=order,
            dbL0A=min(l0_lines // base_m, 2),
            dbL0B=min(l0_lines // base_n, 2),
        )
