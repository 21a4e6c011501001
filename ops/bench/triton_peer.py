"""A rival for matmul_prelu: a persistent fused Triton kernel with TMA loads and stores. Needs Hopper or newer."""

from functools import partial
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from .case import Case
from .operation import Variant


class Tile(NamedTuple):
    m: int
    n: int
    k: int
    warps: int
    stages: int


HALF_TILES = [
    Tile(128, 256, 64, 8, 3),
    Tile(128, 128, 64, 4, 5),
    Tile(128, 128, 64, 8, 4),
    Tile(64, 128, 128, 4, 4),
    Tile(64, 64, 128, 4, 6),
    Tile(64, 32, 256, 4, 4),
    Tile(16, 32, 512, 4, 4),
    Tile(16, 64, 256, 4, 5),
]
FLOAT32_TILES = [
    Tile(128, 128, 32, 8, 4),
    Tile(128, 128, 32, 4, 4),
    Tile(128, 64, 64, 8, 3),
    Tile(64, 128, 32, 4, 4),
    Tile(64, 64, 64, 4, 4),
    Tile(64, 32, 64, 4, 5),
    Tile(32, 32, 64, 4, 5),
    Tile(16, 32, 128, 4, 4),
]


# Sizes are not specialised on, so that one compilation serves every shape.
@triton.jit(do_not_specialize=["m", "n", "k"])
def _kernel(  # type: ignore[no-untyped-def]
    a, b, out, bias, alpha, m, n, k, B_IS_NK: tl.constexpr, PRECISION: tl.constexpr, PROGRAMS: tl.constexpr
):
    TILE_M: tl.constexpr = out.block_shape[0]
    TILE_N: tl.constexpr = out.block_shape[1]
    TILE_K: tl.constexpr = a.block_shape[1]
    tile_rows, tile_columns = tl.cdiv(m, TILE_M), tl.cdiv(n, TILE_N)
    for tile in tl.range(tl.program_id(0), tile_rows * tile_columns, PROGRAMS, flatten=True):
        tile_row, tile_column = tl.swizzle2d(tile // tile_columns, tile % tile_columns, tile_rows, tile_columns, 8)
        row, column = tile_row * TILE_M, tile_column * TILE_N
        z = tl.zeros((TILE_M, TILE_N), tl.float32)
        for step in range(tl.cdiv(k, TILE_K)):
            depth = step * TILE_K
            b_tile = b.load([column, depth]).T if B_IS_NK else b.load([depth, column])
            z = tl.dot(a.load([row, depth]), b_tile, z, input_precision=PRECISION)
        columns = column + tl.arange(0, TILE_N)
        z += tl.load(bias + columns, columns < n).to(tl.float32)[None, :]
        slope = tl.load(alpha + columns, columns < n).to(tl.float32)[None, :]
        out.store([row, column], tl.where(z > 0, z, slope * z).to(out.dtype))


def _launch(
    tile: Tile, precision: str, copy_to_nk: bool, programs: int, a: Tensor, b: Tensor, bias: Tensor, alpha: Tensor
) -> Tensor:
    (m, k), n = a.shape, b.shape[1]
    if copy_to_nk:
        b = b.t().contiguous().t()
    b_is_nk = b.stride(1) != 1
    out = bias.new_empty(m, n)
    describe = TensorDescriptor.from_tensor
    operands = (
        describe(a, [tile.m, tile.k]),
        describe(b.t(), [tile.n, tile.k]) if b_is_nk else describe(b, [tile.k, tile.n]),
        describe(out, [tile.m, tile.n]),
    )
    grid = (min(programs, triton.cdiv(m, tile.m) * triton.cdiv(n, tile.n)),)
    _kernel[grid](
        *operands, bias, alpha, m, n, k, b_is_nk, precision, programs, num_warps=tile.warps, num_stages=tile.stages
    )
    return out


def variants(case: Case) -> list[Variant]:
    size = case.input_dtype.itemsize
    row_bytes = [case.k * size, case.n * case.out_dtype.itemsize, (case.n if case.layout == "kn" else case.k) * size]
    if any(count % 16 for count in row_bytes) or (case.way, case.view, case.batch, case.bias) != (
        "inference",
        "dense",
        1,
        "true",
    ):
        return []
    programs = torch.cuda.get_device_properties().multi_processor_count
    precision = "tf32x3" if case.dtype == "float32" else "tf32"
    tiles = FLOAT32_TILES if size == 4 else HALF_TILES
    # Hopper's TF32 instruction wants b stored by columns, so a (timed) copy can pay for itself.
    copies = (False, True) if size == 4 and case.layout == "kn" else (False,)
    return [
        Variant(partial(_launch, tile, precision, copy, programs), name=f"{tile.m}x{tile.n}x{tile.k}" + " copy" * copy)
        for tile in tiles
        for copy in copies
    ]
