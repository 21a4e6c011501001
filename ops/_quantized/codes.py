"""Between values [K, N] and unpacked codes, with scales for groups along K."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.tensors import widen
from .packing import BITS, FP8, FP8_STRIP, group_count, matrix_shape, unpack_fp8, unpack_integers


def encode(values: Tensor, kind: str, group_size: int) -> tuple[Tensor, Tensor, Tensor]:
    return encode_fp8(values, group_size) if kind == "fp8" else encode_integers(values, kind, group_size)


def dequantize(codes: Tensor, scales: Tensor, kind: str, group_size: int, shape: tuple[int, ...]) -> Tensor:
    """The values of a packed weight of that shape, in float32 for fp8."""
    k, n = matrix_shape(shape)
    if kind == "fp8":
        values = decode_fp8(*unpack_fp8(k, n, codes, scales), 32)
    else:
        values = decode_integers(*unpack_integers(kind, group_size, k, n, codes, scales), group_size)
    return values if len(shape) == 2 else values.unflatten(1, shape[::2]).transpose(0, 1)


def _in_groups(values: Tensor, group_size: int) -> Tensor:
    """[groups, group_size, N], with zeros after the last row."""
    k, n = values.shape
    groups, size = group_count(k, group_size), group_size or max(k, 1)
    return F.pad(values, (0, 0, 0, groups * size - k)).reshape(groups, size, n)


def encode_integers(values: Tensor, kind: str, group_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Codes, scales and zero points for rounding to the nearest step of a grid that spans each group and 0."""
    groups, top = _in_groups(widen(values), group_size), 2 ** BITS[kind] - 1
    low, high = groups.amin(1, keepdim=True).clamp(max=0), groups.amax(1, keepdim=True).clamp(min=0)
    exact = (high - low) / groups.new_full((), top)  # by a number, a GPU would multiply by the reciprocal
    scales = exact.to(values.dtype)
    # Rounded up, or the grid would fall short of the group's ends.
    scales = torch.where(scales < exact, scales.nextafter(scales.new_full((), torch.inf)), scales)
    steps = torch.where(scales > 0, widen(scales), 1)
    zeros = (-low / steps).round().clamp(0, top)
    codes = (groups / steps).round_().add_(zeros).clamp_(0, top).to(torch.uint8)
    return codes.flatten(0, 1)[: len(values)], scales[:, 0], zeros[:, 0].abs().to(values.dtype)


def decode_integers(codes: Tensor, scales: Tensor, zeros: Tensor, group_size: int) -> Tensor:
    """(code - zero) * scale, rounded once to the scales' dtype."""
    groups = (_in_groups(codes.to(scales.dtype), group_size) - zeros[:, None]) * scales[:, None]
    return groups.flatten(0, 1)[: codes.shape[0]]


def integers_in_float16(kind: str, group_size: int, *unpacked: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The same weight with float16 scales. A group whose scale is too small for that is quantised again."""
    codes, scales, zeros = unpacked
    is_kept = (scales.half().to(scales.dtype) - scales).abs() <= scales.abs() * 2**-11
    values = decode_integers(codes, widen(scales), widen(zeros), group_size)
    new_codes, new_scales, new_zeros = encode_integers(values.half(), kind, group_size)
    keeps_code = is_kept.repeat_interleave(group_size or len(codes), 0)[: len(codes)]
    return (
        codes.where(keeps_code, new_codes),
        scales.half().where(is_kept, new_scales),
        zeros.half().where(is_kept, new_zeros),
    )


def _fp8_scales(largest: Tensor) -> Tensor:
    """The least powers of two that bring float32 magnitudes to 448, the largest e4m3 number, or less."""
    exponents = (largest.view(torch.int32) + 0x1FFFFF >> 23) - 8
    return (exponents.clamp(min=1) << 23).view(torch.float32)


def encode_fp8(values: Tensor, group_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Codes, the group scales of each strip of columns, and the columns' own scales. All scales are powers of two."""
    groups, n = _in_groups(values.float(), group_size), values.shape[1]
    largest = groups.abs().amax(1)
    column_scales = _fp8_scales(F.pad(largest, (0, 0, 0, 1)).amax(0))
    # The floor keeps the kernels' sums from underflowing before the columns' scales are applied.
    scales = _fp8_scales(_in_groups((largest / column_scales).t(), FP8_STRIP).amax(1).t()).clamp(min=2**-32)
    codes = groups / column_scales / scales.repeat_interleave(FP8_STRIP, 1)[:, None, :n]
    return codes.flatten(0, 1)[: len(values)].to(FP8), scales, column_scales


def decode_fp8(codes: Tensor, scales: Tensor, column_scales: Tensor, group_size: int) -> Tensor:
    k, n = codes.shape
    groups = _in_groups(codes.float(), group_size) * scales.repeat_interleave(FP8_STRIP, 1)[:, None, :n]
    return groups.flatten(0, 1)[:k] * column_scales


def round_to_fp8(a: Tensor) -> Tensor:
    """The float32 values that the fp8 product sees of a [..., K]: a scale for every 128. Non-finite values stay."""
    k = a.shape[-1]
    groups = F.pad(a.float(), (0, -k % 128)).unflatten(-1, (group_count(k, 128), 128))
    scales = _fp8_scales(groups.abs().nan_to_num(0, 0).amax(-1, keepdim=True))
    return torch.where(groups.isfinite(), (groups / scales).to(FP8).float() * scales, groups).flatten(-2)[..., :k]
