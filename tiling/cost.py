"""The cost model: cycles spent by the busiest cube core and its vector cores.

    cycles = blocks on that cube * max(arithmetic, bytes moved / bandwidth) + the epilogue of one block

It ranks tilings and predicts no time. The arithmetic rates are the vendor's documented ones. The other three constants
are assumptions that no hardware has calibrated.
"""

from .chips import VECTOR_CORES_PER_CUBE
from .cube_tiling import CubeTiling
from .problem import ACCUMULATOR_BYTES, FRACTAL, Problem, ceil_div, round_up

DEPTH_PER_CYCLE = {2: 16, 4: 4}  # of a 16 x 16 output square, by the bytes of an input element
CYCLES_PER_INSTRUCTION = 32  # to start one base tile's product
BYTES_PER_CYCLE = 32  # one cube core's share of global memory
EPILOGUE_ELEMENTS_PER_CYCLE = 8


class BlockCost:
    """Costs for one core's block of the output, in cycles and bytes."""

    def __init__(self, problem: Problem, rows: int, columns: int, cores: int) -> None:
        self.rows, self.columns = round_up(min(rows, problem.m)), round_up(min(columns, problem.n))
        self.depth = round_up(problem.k)
        self._elements = self.rows * self.columns
        self._blocks_on_cube = min(cores, VECTOR_CORES_PER_CUBE)
        self._line_bytes = self.depth * problem.element_bytes
        self._arithmetic = self._elements // FRACTAL**2 * self.depth // DEPTH_PER_CYCLE[problem.element_bytes]

    def bytes_moved(self, a_reads: int, b_reads: int) -> int:
        return (self.rows * a_reads + self.columns * b_reads) * self._line_bytes + self._elements * ACCUMULATOR_BYTES

    def cycles(self, instructions: int, a_reads: int, b_reads: int) -> float:
        arithmetic = self._arithmetic + instructions * CYCLES_PER_INSTRUCTION
        cube = max(arithmetic, self.bytes_moved(a_reads, b_reads) / BYTES_PER_CYCLE)
        return self._blocks_on_cube * cube + self._elements / EPILOGUE_ELEMENTS_PER_CYCLE


def modelled_cycles(tiling: CubeTiling, problem: Problem) -> float:
    """The model's cost for any valid tiling, ours or not. Each is credited with the better order of its tiles."""
    block = BlockCost(problem, tiling.singleCoreM, tiling.singleCoreN, tiling.usedCoreNum)
    down, across = ceil_div(block.rows, tiling.baseM), ceil_div(block.columns, tiling.baseN)
    deep = ceil_div(problem.k, tiling.baseK)
    # One operand stays in L1, a strip of stepM or stepN tiles at a time, while the other passes by. Nothing is reused
    # unless L1 holds all of its K.
    holds_a, holds_b = tiling.stepKa >= deep, tiling.stepKb >= deep
    a_strips, b_strips = ceil_div(down, tiling.stepM), ceil_div(across, tiling.stepN)
    a_stays = (1 if holds_a else across), (down if not holds_b else 1 if b_strips == 1 else a_strips)
    b_stays = (across if not holds_a else 1 if a_strips == 1 else b_strips), (1 if holds_b else down)
    return min(block.cycles(down * across * deep, *reads) for reads in (a_stays, b_stays))
