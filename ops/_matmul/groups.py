"""Groups of rows in PyTorch's own ops. Only on the CPU are the offsets read by the host."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.compat import Function, is_plain_eager
from .._core.tensors import wide_dtype


def borders(offsets: Tensor, rows: int) -> Tensor:
    """0, then where each group ends: its offset, clamped between the one before it and the number of rows."""
    padded = F.pad(offsets.long().clamp(0, rows), (1, 0))
    # ONNX has neither a running maximum nor a binary search, so traced code makes do with quadratic forms.
    return padded.cummax(0).values if is_plain_eager(offsets) else padded.expand(len(padded), -1).tril().amax(1)


def group_of(positions: Tensor, ends: Tensor) -> Tensor:
    """How many of the ends are at or before each position."""
    return (
        torch.searchsorted(ends, positions, right=True) if is_plain_eager(ends) else (positions[:, None] >= ends).sum(1)
    )


def group_of_each_row(offsets: Tensor, rows: int) -> Tensor:
    """The number of groups stands for the rows after the last."""
    return group_of(torch.arange(rows, device=offsets.device), borders(offsets, rows)[1:])


def gather(a: Tensor, row_index: Tensor | None) -> Tensor:
    """a[row_index], with zeros where an index is out of range."""
    return a if row_index is None else F.pad(a, (0, 0, 0, 1)).index_select(0, _or_past_end(row_index, a.shape[0]))


def scatter_add(rows: Tensor, row_index: Tensor, count: int) -> Tensor:
    """The transpose of `gather`, summed in a fixed order."""
    sums, index = rows.new_zeros(count + 1, *rows.shape[1:]), _or_past_end(row_index, count)
    # Each of these uses atomic additions on the other's device.
    return (sums.index_add(0, index, rows) if rows.is_cpu else sums.index_put((index,), rows, accumulate=True))[:count]


def _or_past_end(row_index: Tensor, count: int) -> Tensor:
    return torch.where((row_index >= 0) & (row_index < count), row_index, count).long()


class Tiles:
    """The rows cut into 2 * G tiles of equal height, none of which straddles two groups, for one batched product."""

    def __init__(self, offsets: Tensor, rows: int) -> None:
        groups, edges = offsets.shape[0], borders(offsets, rows)
        height = rows // groups + 1
        tile_edges = F.pad(((edges.diff() + height - 1) // height).cumsum(0), (1, 0))
        tiles, positions = torch.arange(2 * groups, device=edges.device), torch.arange(rows, device=edges.device)
        self.group = group_of(tiles, tile_edges[1:]).clamp(max=groups - 1)
        first = edges[self.group] + (tiles - tile_edges[self.group]) * height
        index = first[:, None] + torch.arange(height, device=edges.device)
        self._row_in_slot = torch.where(index < edges[self.group + 1, None], index, -1)
        owner = group_of(positions, edges[1:])
        self._slot_of_row = torch.where(owner < groups, tile_edges[owner] * height + positions - edges[owner], -1)

    def cut(self, matrix: Tensor) -> Tensor:
        return gather(matrix, self._row_in_slot.flatten()).unflatten(0, self._row_in_slot.shape)

    def join(self, tiles: Tensor) -> Tensor:
        return gather(tiles.flatten(0, 1), self._slot_of_row)


def product_by_tiles(multiply: Function, a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    tiles = Tiles(offsets, a.shape[0])
    return tiles.join(multiply(tiles.cut(a), b[tiles.group]))


def outer_by_tiles(multiply: Function, left: Tensor, right: Tensor, offsets: Tensor) -> Tensor:
    tiles = Tiles(offsets, left.shape[0])
    return scatter_add(multiply(tiles.cut(left).mT, tiles.cut(right)), tiles.group, offsets.shape[0])


def product(multiply: Function, a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    """Each group's rows of a by its matrix of b; zeros after the last group."""
    if not a.is_cpu:
        return product_by_tiles(multiply, a, b, offsets)
    slices = _slices(offsets, len(a))
    parts = [multiply(a[rows], matrix) for matrix, rows in zip(b, slices, strict=True) if rows.start < rows.stop]
    return torch.cat([*parts, a.new_zeros(len(a) - slices[-1].stop, b.shape[-1], dtype=wide_dtype(a.dtype))])


def outer(multiply: Function, left: Tensor, right: Tensor, offsets: Tensor) -> Tensor:
    """left.t() @ right over each group's rows."""
    if not left.is_cpu:
        return outer_by_tiles(multiply, left, right, offsets)
    return torch.stack([multiply(left[rows].t(), right[rows]) for rows in _slices(offsets, len(left))])


def _slices(offsets: Tensor, rows: int) -> list[slice]:
    return [slice(*pair) for pair in pairwise(borders(offsets, rows).tolist())]
