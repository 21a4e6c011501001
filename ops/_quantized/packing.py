"""Version 1 of the packed weight format, which docs/llm.md describes and backends/common/quantized_abi.h mirrors.

Unpacked, an integer weight is codes [K, N] with scales and zero points [groups, N]. An fp8 weight is codes with
scales [groups, strips] and column scales [N]. A group size of 0 means a whole column.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

KINDS = ("int4", "int8", "fp8")  # in the order of Encoding in abi.h
GROUP_SIZES = (32, 64, 128)
BITS = {"int4": 4, "int8": 8}
FP8 = torch.float8_e4m3fn
FP8_STRIP = 128  # columns that share their group scales

# Integer codes lie as the threads of a tensor-core instruction hold them. The column and the depth are cut into
# digits, listed from the most significant on, and the digits are stored in another order.
_COLUMN_DIGITS = {"strip": -1, "warp": 4, "column": 2, "quad": 8}
_DEPTH_DIGITS = {kind: {"unit": -1, "step": 16 // BITS[kind], "half": 2, "lane": 4, "pair": 2} for kind in BITS}
_STORED_ORDER = {
    "int4": ("strip", "unit", "warp", "quad", "lane", "step", "pair", "half", "column"),
    "int8": ("strip", "unit", "warp", "quad", "lane", "step", "half", "pair", "column"),
}


def _round_up(size: int, unit: int) -> int:
    return (size + unit - 1) // unit * unit


def group_count(k: int, group_size: int) -> int:
    return _round_up(k, group_size) // group_size if group_size else 1


def matrix_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    """Columns are quantised on their own, so a stack [G, K, N] is packed as one matrix [K, G * N]."""
    return shape[-2], shape[-1] * (shape[0] if len(shape) == 3 else 1)


def packed_shapes(kind: str, group_size: int, k: int, n: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shapes of the packed codes and scales."""
    if kind == "fp8":
        return (n, _round_up(k, 128)), (group_count(n, FP8_STRIP), _round_up(k, 128) // 32 + FP8_STRIP)
    strips = _round_up(n, 64) // 64
    return (strips, _round_up(k, 64) * 8 * BITS[kind]), (strips, group_count(_round_up(k, 256), group_size), 128)


def pack(kind: str, group_size: int, *unpacked: Any) -> tuple[Tensor, Tensor]:
    return pack_fp8(group_size, *unpacked) if kind == "fp8" else pack_integers(kind, group_size, *unpacked)


def _padded(matrix: Tensor, rows: int, columns: int) -> Tensor:
    return F.pad(matrix, (0, columns - matrix.shape[1], 0, rows - matrix.shape[0]))


def _digit_sizes(kind: str, packed_shape: tuple[int, ...]) -> dict[str, int]:
    return _DEPTH_DIGITS[kind] | _COLUMN_DIGITS | {"strip": packed_shape[0], "unit": packed_shape[1] // 2048}


def pack_integers(kind: str, group_size: int, codes: Tensor, scales: Tensor, zeros: Tensor) -> tuple[Tensor, Tensor]:
    code_shape, scale_shape = packed_shapes(kind, group_size, *codes.shape)
    digits, (strips, groups, _) = _digit_sizes(kind, code_shape), scale_shape
    codes = _padded(codes, _round_up(len(codes), 64), strips * 64).reshape(*digits.values())
    codes = codes.permute([list(digits).index(name) for name in _STORED_ORDER[kind]])
    if kind == "int4":
        codes = codes[..., 0] | codes[..., 1] << 4
    both = torch.stack([_padded(values, groups, strips * 64) for values in (scales, zeros)])
    both = both.view(2, groups, strips, 4, 2, 8).permute(2, 1, 3, 5, 0, 4)
    return codes.reshape(code_shape).contiguous(), both.reshape(scale_shape).contiguous()


def unpack_integers(
    kind: str, group_size: int, k: int, n: int, codes: Tensor, scales: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    digits, order = _digit_sizes(kind, codes.shape), _STORED_ORDER[kind]
    strips, groups = codes.shape[0], group_count(k, group_size)
    if kind == "int4":
        codes = torch.stack([codes % 16, codes // 16], -1)
    codes = codes.reshape([digits[name] for name in order]).permute([order.index(name) for name in digits])
    both = scales[:, :groups].reshape(strips, groups, 4, 8, 2, 2).permute(4, 1, 0, 2, 5, 3).flatten(2)[..., :n]
    return codes.reshape(_round_up(k, 64), strips * 64)[:k, :n], both[0], both[1]


def pack_fp8(group_size: int, codes: Tensor, scales: Tensor, column_scales: Tensor) -> tuple[Tensor, Tensor]:
    """A strip's row of scales has one for every 32 of K, then one for each of its columns."""
    (n, depth), (strips, _) = packed_shapes("fp8", group_size, *codes.shape)
    of_steps = _padded(scales.repeat_interleave((group_size or depth) // 32, 0), depth // 32, strips).t()
    both = torch.cat([of_steps, _padded(column_scales[None], 1, strips * FP8_STRIP).view(strips, FP8_STRIP)], 1)
    # Held as integers, float32 scales are safe from a module's `.half()`.
    return _padded(codes.view(torch.uint8).t(), n, depth).contiguous(), both.contiguous().view(torch.int32)


def unpack_fp8(k: int, n: int, codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """As a weight whose groups are 32 long."""
    both = scales.view(torch.float32)
    return codes.view(FP8)[:, :k].t(), both[:, : group_count(k, 32)].t(), both[:, -FP8_STRIP:].flatten()[:n]
