"""A rival for ops.mlp: a Triton kernel that takes tiles of rows through all the layers, compiled for their widths."""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from .operation import Variant

# Rows in a tile, warps, and programs for each multiprocessor. With 0 there is a program for each tile.
SCHEDULES = [(64, 4, 0), (128, 4, 0), (64, 4, 3), (128, 8, 1)]


@triton.jit
def _load_layer(  # type: ignore[no-untyped-def]
    weight, bias, K: tl.constexpr, N: tl.constexpr, FIRST: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_N: tl.constexpr
):
    k, n = FIRST + tl.arange(0, BLOCK_K), tl.arange(0, BLOCK_N)
    block = tl.load(weight + n[None, :] * K + k[:, None], (k[:, None] < K) & (n[None, :] < N), 0.0)
    return block, tl.load(bias + n, n < N, 0.0).to(tl.float32)[None, :]


@triton.jit
def _load_rows(x, rows, m, K: tl.constexpr, FIRST: tl.constexpr, BLOCK_K: tl.constexpr):  # type: ignore[no-untyped-def]
    k = FIRST + tl.arange(0, BLOCK_K)
    return tl.load(x + rows[:, None] * K + k[None, :], (rows[:, None] < m) & (k[None, :] < K), 0.0)


@triton.jit
def _activate(z, alpha, N: tl.constexpr, ACTIVATION: tl.constexpr):  # type: ignore[no-untyped-def]
    if ACTIVATION == "prelu":
        n = tl.arange(0, z.shape[1])
        z = tl.where(z > 0, z, z * tl.load(alpha + n, n < N, 0.0).to(tl.float32)[None, :])
    elif ACTIVATION == "relu":
        z = tl.maximum(z, 0.0)
    elif ACTIVATION == "tanh":
        z = libdevice.tanh(z)
    else:
        z = tl.sigmoid(z)
    return z


@triton.jit(do_not_specialize=["m"])
def _kernel(  # type: ignore[no-untyped-def]
    x,
    weights,
    biases,
    alphas,
    out,
    m,
    WIDTHS: tl.constexpr,
    BLOCKS: tl.constexpr,
    TAIL: tl.constexpr,
    DEPTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    IS_PERSISTENT: tl.constexpr,
):
    layers = ()
    if IS_PERSISTENT:
        for i in tl.static_range(DEPTH):
            layers += (_load_layer(weights[i], biases[i], WIDTHS[i], WIDTHS[i + 1], 0, BLOCKS[i], BLOCKS[i + 1]),)  # type: ignore
    first = tl.program_id(0)
    for step in tl.range(tl.cdiv(tl.cdiv(m, BLOCK_M) - first, tl.num_programs(0)) if IS_PERSISTENT else 1):
        rows = (first + step * tl.num_programs(0)) * BLOCK_M + tl.arange(0, BLOCK_M)
        h = _load_rows(x, rows, m, WIDTHS[0], 0, BLOCKS[0])
        for i in tl.static_range(DEPTH):
            if IS_PERSISTENT:
                weight, bias = layers[i]  # type: ignore[var-annotated]
            else:
                weight, bias = _load_layer(weights[i], biases[i], WIDTHS[i], WIDTHS[i + 1], 0, BLOCKS[i], BLOCKS[i + 1])
            z = tl.dot(h, weight, input_precision=PRECISION)
            if i == 0 and TAIL > 0:
                rest = _load_layer(weights[0], biases[0], WIDTHS[0], WIDTHS[1], BLOCKS[0], TAIL, BLOCKS[1])[0]
                z = tl.dot(_load_rows(x, rows, m, WIDTHS[0], BLOCKS[0], TAIL), rest, z, input_precision=PRECISION)
            z += bias
            if i + 1 < DEPTH:
                z = _activate(z, alphas[i], WIDTHS[i + 1], ACTIVATION)
            h = z.to(out.dtype.element_ty)
        n = tl.arange(0, BLOCKS[DEPTH])
        tl.store(
            out + rows[:, None] * WIDTHS[DEPTH] + n[None, :], h, (rows[:, None] < m) & (n[None, :] < WIDTHS[DEPTH])
        )


def _block(width: int) -> int:
    return max(16, triton.next_power_of_2(width))


def _launch(
    schedule: tuple[int, int, int],
    activation: str,
    x: Tensor,
    weights: list[Tensor],
    biases: list[Tensor],
    alphas: list[Tensor],
) -> Tensor:
    (rows, warps, programs), (m, k) = schedule, x.shape
    widths = (k, *(len(weight) for weight in weights))
    # An input of 144 is read as 128 + 16, not padded to 256.
    head = _block(k) // 2 if k > 16 and 4 * k <= 3 * _block(k) else _block(k)
    blocks, tail = (head, *map(_block, widths[1:])), _block(k - head) if k > head else 0
    out, tiles = x.new_empty(m, widths[-1]), triton.cdiv(m, rows)
    if programs:
        tiles = min(tiles, programs * torch.cuda.get_device_properties(x.device).multi_processor_count)
    precision = "tf32x3" if x.dtype == torch.float32 else "tf32"
    widths, blocks = (tuple(map(tl.constexpr, sizes)) for sizes in (widths, blocks))
    constants = (widths, blocks, tail, len(weights), activation, precision, rows, programs > 0)
    _kernel[(tiles,)](x, tuple(weights), tuple(biases), tuple(alphas or biases), out, m, *constants, num_warps=warps)
    return out


def variants(activation: str) -> list[Variant]:
    return [
        Variant(partial(_launch, schedule, activation), name=f"{schedule[0]} rows" + ", persistent" * bool(schedule[2]))
        for schedule in SCHEDULES
    ]
