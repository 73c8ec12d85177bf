"""What this rank holds of each parameter, as boxes of named global tensors."""

import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

Extents = tuple[int, ...]


@dataclass(frozen=True)
class Piece:
    name: str
    shape: Extents
    offset: Extents
    size: Extents
    start: int  # Of its values in the flattened local tensor.

    @property
    def count(self) -> int:
        return math.prod(self.size)


def is_dtensor(tensor: Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local_of(tensor: Any) -> Tensor:
    local: Tensor = tensor._local_tensor if is_dtensor(tensor) else tensor
    return local.data  # Its own version counter: the script's shows only the script's writes.


@dataclass(eq=False)
class Holding:
    parameter: Tensor
    name: str
    pieces: list[Piece]
    # Ranks that are known to hold the same global tensor, as replicas or as its other shards.
    partners: list[int] = field(default_factory=list)
    # Ranks that tensor parallelism leaves with copies of it, unless their values say otherwise.
    likely_partners: list[int] = field(default_factory=list)

    def local(self) -> Tensor:
        return local_of(self.parameter)

    @property
    def whole(self) -> bool:
        return all(piece.size == piece.shape for piece in self.pieces)


@dataclass(eq=False)
class FlatHolding(Holding):
    """Under FSDP1 a parameter's data may be a gathered copy, so its shard is used instead."""

    flat: Any = None
    span: slice = field(default_factory=lambda: slice(None))

    def local(self) -> Tensor:
        shard: Tensor = getattr(self.flat, "_local_shard", self.flat)
        return shard.data[self.span]

    @property
    def whole(self) -> bool:
        return False


def checksum(local: Tensor) -> int:
    # In parts, because the sum takes a 64-bit copy.
    parts = local.reshape(-1).split(1 << 16 if local.is_cpu else 1 << 22)
    sums = (part.float().contiguous().view(torch.int32).sum(dtype=torch.int64) for part in parts)
    return int(sum(sums)) | 1


def boxes_of(shape: Sequence[int], begin: int, end: int) -> Iterator[tuple[Extents, Extents]]:
    """Cuts a range of a row-major tensor into boxes (offset, size), in order."""
    row = math.prod(shape[1:])
    while begin < end:
        index, within = divmod(begin, row)
        if within == 0 and end - begin >= row:
            rows = (end - begin) // row
            yield (index, *(0 for _ in shape[1:])), (rows, *shape[1:])
            begin += rows * row
        else:
            stop = min(end - index * row, row)
            for offset, size in boxes_of(shape[1:], within, stop):
                yield (index, *offset), (1, *size)
            begin = index * row + stop


def holding_of(parameter: Any, name: str) -> Holding:
    shape = tuple(parameter.shape) or (1,)
    offset, size, partners = (0,) * len(shape), shape, []
    if is_dtensor(parameter):
        mesh = parameter.device_mesh
        partners = [int(mesh.mesh.min())]
        if any(placement.is_partial() for placement in parameter.placements):
            raise ValueError(f"parameter {name} has a Partial placement, which holds no weights")
        if mesh.get_coordinate() is None:
            size = (0,)
        elif parameter.ndim > 0:
            chunk = parameter.__create_chunk_list__()[0]
            offset, size = tuple(chunk.offsets), tuple(chunk.sizes)
    piece = Piece(name, shape, offset, size, 0)
    return Holding(parameter, name, [piece] if piece.count else [], partners)


def flat_holdings(fsdp: Any, names: Sequence[str]) -> Iterator[Holding]:
    """For one FSDP1 unit, whose original parameters have these names."""
    flat = fsdp._handle.flat_param
    groups = filter(None, (fsdp.process_group, getattr(fsdp, "_inter_node_pg", None)))
    partners = [min(torch.distributed.get_process_group_ranks(group)) for group in groups]

    def pieces_of(index: int, start: int) -> Iterator[Piece]:
        info, shape = flat._shard_param_infos[index], tuple(flat._shapes[index]) or (1,)
        if info.in_shard:
            begin = info.intra_param_start_idx
            for offset, size in boxes_of(shape, begin, begin + info.numel_in_shard):
                yield Piece(names[index], shape, offset, size, start)
                start += math.prod(size)

    starts = [info.offset_in_shard or 0 for info in flat._shard_param_infos]
    if flat._params is None:
        pieces = [piece for index, start in enumerate(starts) for piece in pieces_of(index, start)]
        yield FlatHolding(flat, names[0], pieces, partners, flat=flat)
        return
    for index, start in enumerate(starts):
        span = slice(start, start + (flat._shard_param_infos[index].numel_in_shard or 0))
        pieces = list(pieces_of(index, 0))
        yield FlatHolding(flat._params[index], names[index], pieces, partners, flat=flat, span=span)
