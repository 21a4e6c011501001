"""The cost model: cycles spent by the busiest cube core and its vector cores.

    cycles = blocks on that cube * max(arithmetic, bytes moved / bandwidth) + the epilogue of one block

It ranks tilings and predicts no time. The arithmetic rates, the bandwidths and the cost of misalignment come from the
vendor's documents. The other two constants are assumptions that no hardware has calibrated.
"""

from typing import NamedTuple

from .chips import ALIGNMENT_BYTES, VECTOR_CORES_PER_CUBE
from .cube_tiling import A_STAYS, B_STAYS, CubeTiling
from .problem import ACCUMULATOR_BYTES, FRACTAL, Problem, ceil_div, round_up

DEPTH_PER_CYCLE = {2: 16, 4: 4}  # of a 16 x 16 output square, by the bytes of an input element
CYCLES_PER_INSTRUCTION = 32  # to start one base tile's product
BYTES_PER_CYCLE = {"norm": 32, "mdl": 76}  # of a cube core's copies, in the vendor's profile of 8192^3 float16
MISALIGNED_RATE = 0.7  # of that, for a copy that starts off ALIGNMENT_BYTES
EPILOGUE_ELEMENTS_PER_CYCLE = 8


class Cost(NamedTuple):
    cycles: float
    bytes_moved: float  # by all cores; this and the next break ties
    instructions: int


class BlockCost:
    """Costs for one core's block of the output, in cycles and bytes."""

    def __init__(self, problem: Problem, rows: int, columns: int) -> None:
        self.rows, self.columns = round_up(min(rows, problem.m)), round_up(min(columns, problem.n))
        self.depth = round_up(problem.k)
        self.cores = ceil_div(problem.m, rows) * ceil_div(problem.n, columns)
        self._problem, self._elements = problem, self.rows * self.columns
        self._arithmetic = self._elements // FRACTAL**2 * self.depth // DEPTH_PER_CYCLE[problem.element_bytes]

    def cost(self, instructions: int, a_reads: float, b_reads: float, writes: float) -> Cost:
        lines = self.rows * a_reads + self.columns * b_reads
        moved = lines * self.depth * self._problem.element_bytes + self._elements * writes * ACCUMULATOR_BYTES
        arithmetic = self._arithmetic + instructions * CYCLES_PER_INSTRUCTION
        cube = max(arithmetic, moved / BYTES_PER_CYCLE[self._problem.template])
        cycles = min(self.cores, VECTOR_CORES_PER_CUBE) * cube + self._elements / EPILOGUE_ELEMENTS_PER_CYCLE
        return Cost(cycles, self.cores * moved, instructions)

    def lower_bound(self) -> float:
        return self.cost(1, 1, 1, 1).cycles

    def of(self, tiling: CubeTiling, order: int) -> Cost:
        down, across = ceil_div(self.rows, tiling.baseM), ceil_div(self.columns, tiling.baseN)
        deep = ceil_div(self._problem.k, tiling.baseK)
        # One operand stays in L1, a strip of stepM or stepN tiles at a time, while the other passes by. Nothing is
        # reused unless L1 holds all of its K.
        holds_a, holds_b = tiling.stepKa >= deep, tiling.stepKb >= deep
        a_strips, b_strips = ceil_div(down, tiling.stepM), ceil_div(across, tiling.stepN)
        if order == A_STAYS:
            a_reads, b_reads = 1 if holds_a else across, down if not holds_b else 1 if b_strips == 1 else a_strips
        else:
            a_reads, b_reads = across if not holds_a else 1 if a_strips == 1 else b_strips, 1 if holds_b else down
        a_rate, b_rate, sums_rate = (1 if aligned else MISALIGNED_RATE for aligned in alignment(tiling, self._problem))
        return self.cost(down * across * deep, a_reads / a_rate, b_reads / b_rate, 1 / sums_rate)


def alignment(tiling: CubeTiling, problem: Problem) -> tuple[bool, bool, bool]:
    """For a, b and the sums: whether cores and copies split the stored rows only at multiples of ALIGNMENT_BYTES.

    The Norm template is not charged: in the vendor's measurement, alignment gains it 2%.
    """

    def splits_well(element_bytes: int, whole: int, block: int, copy: int) -> bool:
        splits = (whole, block), (block, copy)
        return all(part >= size or part * element_bytes % ALIGNMENT_BYTES == 0 for size, part in splits)

    if problem.template == "norm":
        return True, True, True
    t, size = tiling, problem.element_bytes
    a = (t.M, t.singleCoreM, t.stepM * t.baseM) if problem.transpose_a else (t.Ka, t.Ka, t.stepKa * t.baseK)
    b = (t.Kb, t.Kb, t.stepKb * t.baseK) if problem.transpose_b else (t.N, t.singleCoreN, t.stepN * t.baseN)
    return splits_well(size, *a), splits_well(size, *b), splits_well(ACCUMULATOR_BYTES, t.N, t.singleCoreN, t.baseN)


def modelled_cycles(tiling: CubeTiling, problem: Problem) -> float:
    """The model's cost for any valid tiling, ours or not. Each is credited with the better order of its tiles."""
    block = BlockCost(problem, tiling.singleCoreM, tiling.singleCoreN)
    return min(block.of(tiling, order).cycles for order in (A_STAYS, B_STAYS))
