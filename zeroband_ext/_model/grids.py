"""Shards as cells of a grid, which csrc/layout/layout.h defines."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

Extents = tuple[int, ...]
# Each is a dimension and a number of parts. It cuts every part so far, as torch.chunk would.
Cuts = tuple[tuple[int, int], ...]


class Cell(NamedTuple):
    cuts: Cuts  # Sorted by dimension.
    number: int  # The last cut's part varies fastest.


WHOLE = Cell((), 0)


def cell_of(
    placements: Sequence[Any], mesh_shape: Extents, coordinate: Sequence[int], ndim: int
) -> Cell:
    """A guess from a DTensor's placements. Whoever uses it compares its box with the real one."""
    found = []
    for axis, placement in enumerate(placements):
        if (dimension := getattr(placement, "dim", None)) is not None and mesh_shape[axis] > 1:
            # FSDP's strided placement cuts what the later axes have left.
            strided = hasattr(placement, "split_factor")
            found.append((dimension % ndim, strided, -axis if strided else axis, axis))
    cuts, number = [], 0
    for dimension, *_, axis in sorted(found):
        cuts.append((dimension, mesh_shape[axis]))
        number = number * mesh_shape[axis] + coordinate[axis]
    return Cell(tuple(cuts), number)


@functools.lru_cache(1024)
def box_of(cell: Cell, shape: Extents) -> tuple[Extents, Extents]:
    """Its offset and size."""
    indices, rest = [], cell.number
    for _, parts in reversed(cell.cuts):
        rest, index = divmod(rest, parts)
        indices.append(index)
    offset, size = [0] * len(shape), list(shape)
    for (dimension, parts), index in zip(cell.cuts, reversed(indices), strict=True):
        step = -(-size[dimension] // parts)
        offset[dimension] += index * step
        size[dimension] = max(0, min(step, size[dimension] - index * step))
    return tuple(offset), tuple(size)


def _count_parts(extent: int, cuts: Sequence[int]) -> int:
    if not (extent and cuts):
        return min(extent, 1)
    step = -(-extent // cuts[0])
    full, rest = divmod(extent, step)
    return full * _count_parts(step, cuts[1:]) + _count_parts(rest, cuts[1:])


def count_shards(cuts: Cuts, shape: Extents) -> int:
    """The cells that are not empty."""
    count = 1
    for dimension, extent in enumerate(shape):
        count *= _count_parts(extent, [parts for along, parts in cuts if along == dimension])
    return count
