"""Generates and checks TCubeTiling, the record that tells AscendC's Matmul how to divide a product.

Plain Python: neither CANN nor a compiler is needed.
"""

from .chips import Chip, chip_named
from .cost import modelled_cycles
from .cube_tiling import Block, CubeTiling
from .problem import Problem, TilingError
from .rules import violations
from .search import generate

__all__ = [
    "Block",
    "Chip",
    "CubeTiling",
    "Problem",
    "TilingError",
    "chip_named",
    "generate",
    "modelled_cycles",
    "violations",
]
