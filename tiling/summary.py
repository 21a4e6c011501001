"""A tiling in words."""

from . import chips, rules
from .cost import modelled_cycles
from .cube_tiling import A_STAYS, CubeTiling
from .problem import Problem, ceil_div


def summary(tiling: CubeTiling, problem: Problem, chip: chips.Chip) -> str:
    options = {"a transposed": problem.transpose_a, "b transposed": problem.transpose_b, "float32 bias": problem.bias}
    traits = ", ".join([problem.dtype, *(option for option, chosen in options.items() if chosen)])
    down, across = tiling.grid
    last = tiling.block_of(tiling.usedCoreNum - 1)
    cubes = ceil_div(tiling.usedCoreNum, chips.VECTOR_CORES_PER_CUBE)
    facts = {
        "problem": f"M={problem.m} N={problem.n} K={problem.k}, {traits}",
        "cores": f"{tiling.usedCoreNum} of {chip.vector_cores} vector cores on {chip.name}; blockDim {cubes}",
        "grid": f"{down} along M x {across} along N",
        "core block": f"{tiling.singleCoreM} x {tiling.singleCoreN} (the last: {len(last.rows)} x {len(last.columns)})",
        "base tile": f"{tiling.baseM} x {tiling.baseN} x {tiling.baseK}, "
        f"advancing along {'N' if tiling.iterateOrder == A_STAYS else 'M'} first",
        "in L1": f"{tiling.depthA1} tiles of a, {tiling.depthB1} of b",
        "cost": f"{modelled_cycles(tiling, problem):,.0f} cycles (modelled, not measured)",
    }
    if problem.longest_row > chips.LONGEST_PLAIN_ROW:
        facts["needs"] = f"Matmul's intrinsicsCheck option, for rows over {chips.LONGEST_PLAIN_ROW:,} elements"
    lines = [f"{name:<12}{text}" for name, text in facts.items()]
    lines += ["", f"{'buffer':<12}{'bytes':>8}{'of':>10}{'use':>6}"]
    lines += [
        f"{name:<12}{used:>8,}{size:>10,}{used / size:>6.0%}" for name, used, size in rules.buffers(tiling, problem)
    ]
    return "\n".join(lines)
