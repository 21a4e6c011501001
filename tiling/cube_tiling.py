"""TCubeTiling itself."""

import struct
from typing import NamedTuple

from .problem import ceil_div

B_STAYS, A_STAYS = 0, 1  # iterateOrder: tiles advance along M first, or along N first


class Block(NamedTuple):
    """The part of the output that one vector core owns."""

    rows: range
    columns: range


class CubeTiling(NamedTuple):
    """The vendor's 50 int32 fields, under their names and in their order. Cores are counted in vector cores."""

    usedCoreNum: int
    M: int
    N: int
    Ka: int
    Kb: int
    singleCoreM: int
    singleCoreN: int
    singleCoreK: int
    baseM: int
    baseN: int
    baseK: int
    depthA1: int = 1
    depthB1: int = 1
    stepM: int = 1
    stepN: int = 1
    isBias: int = 0
    transLength: int = 0
    iterateOrder: int = 0
    shareMode: int = 0
    shareL1Size: int = 0
    shareL0CSize: int = 0
    shareUbSize: int = 0
    batchM: int = 1
    batchN: int = 1
    singleBatchM: int = 1
    singleBatchN: int = 1
    stepKa: int = 1
    stepKb: int = 1
    depthAL1CacheUB: int = 0
    depthBL1CacheUB: int = 0
    dbL0A: int = 1
    dbL0B: int = 1
    dbL0C: int = 1
    ALayoutInfoB: int = 0
    ALayoutInfoS: int = 0
    ALayoutInfoN: int = 0
    ALayoutInfoG: int = 0
    ALayoutInfoD: int = 0
    BLayoutInfoB: int = 0
    BLayoutInfoS: int = 0
    BLayoutInfoN: int = 0
    BLayoutInfoG: int = 0
    BLayoutInfoD: int = 0
    CLayoutInfoB: int = 0
    CLayoutInfoS1: int = 0
    CLayoutInfoN: int = 0
    CLayoutInfoG: int = 0
    CLayoutInfoS2: int = 0
    BatchNum: int = 0
    mxTypePara: int = 0

    def to_bytes(self) -> bytes:
        """The 200 bytes that a kernel reads."""
        return struct.pack(f"<{len(self)}i", *self)

    @property
    def grid(self) -> tuple[int, int]:
        """Cores along M and along N."""
        return ceil_div(self.M, self.singleCoreM), ceil_div(self.N, self.singleCoreN)

    def block_of(self, core: int) -> Block:
        """Cores are numbered row by row of the grid, here as in the kernel."""
        down, across = divmod(core, self.grid[1])
        row, column = down * self.singleCoreM, across * self.singleCoreN
        return Block(
            range(row, min(row + self.singleCoreM, self.M)), range(column, min(column + self.singleCoreN, self.N))
        )
