"""What this rank holds of each parameter, as boxes of named global tensors."""

import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zeroband_ext._model.grids import Cell, Extents, cell_of
from zeroband_ext._torch import fsdp, private

PLAIN = (Tensor, torch.nn.Parameter)


@dataclass(frozen=True)
class Shard:
    name: str
    shape: Extents
    offset: Extents
    size: Extents
    start: int  # Of its values in the flattened local tensor.
    cell: Cell | None = field(default=None, compare=False)  # What its box may be.

    @property
    def count(self) -> int:
        return math.prod(self.size)

    def alone(self) -> "Shard":
        """As it lies in a tensor of just its own values."""
        return replace(self, start=0)


def is_dtensor(tensor: Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def is_wrapper(tensor: Tensor) -> bool:
    """True for a subclass that has no memory of its own, so that its address means nothing."""
    kind = type(tensor)
    return kind not in PLAIN and kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def inner_tensors(tensor: Any) -> list[Tensor]:
    """Those that a wrapper subclass declares."""
    if not (is_wrapper(tensor) and hasattr(tensor, "__tensor_flatten__")):
        return []
    return [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]


def stored_tensors(local: Tensor) -> list[Tensor]:
    """The plain, non-empty tensors in which a wrapper subclass keeps its values."""
    if not is_wrapper(local):
        return [local.data] if local.numel() and has_memory(local) else []
    return [stored for inner in inner_tensors(local) for stored in stored_tensors(inner)]


def local_of(tensor: Any) -> Tensor:
    """This rank's values, without any wrapper that holds them as they are."""
    local: Tensor = tensor
    if type(tensor) not in PLAIN and is_dtensor(tensor):
        local = private.local_tensor(tensor)
    if type(local) in PLAIN:
        return local.data  # Its own version counter: the script's shows only the script's writes.
    if not is_wrapper(local):
        return local.as_subclass(Tensor).data
    alike = (t for t in inner_tensors(local) if (t.shape, t.dtype) == (local.shape, local.dtype))
    inner = next(alike, None)
    return local.detach() if inner is None else local_of(inner)


def is_encoded(local: Tensor) -> bool:
    """True for a wrapper whose values have to be computed, such as a quantised weight."""
    return is_wrapper(local) and (local.is_cpu or bool(inner_tensors(local)))


def has_memory(local: Tensor) -> bool:
    """False on the meta device, and once a library has freed the storage under the tensor."""
    if local.is_meta or local.layout != torch.strided:
        return False
    size = local.nbytes
    if size == 0 or is_wrapper(local):
        return True
    if not local.is_contiguous():
        steps = zip(local.shape, local.stride(), strict=True)
        size = (1 + sum((extent - 1) * step for extent, step in steps)) * local.itemsize
    return size + local.storage_offset() * local.itemsize <= local.untyped_storage().nbytes()


@dataclass(eq=False)
class LocalParameter:
    parameter: Tensor  # As an optimizer or a module holds it.
    name: str
    shards: list[Shard]
    # Ranks that are known to hold the same global tensor, as replicas or as its other shards.
    partners: list[int] = field(default_factory=list)
    # Ranks that tensor parallelism leaves with copies of it, unless their values say otherwise.
    likely_partners: list[int] = field(default_factory=list)
    # Copies that an optimizer keeps: a more exact one, and those that follow at a distance.
    master: Tensor | None = None
    slow: list[Tensor] = field(default_factory=list)
    lead_kept: float = 1  # The part of their distance from the weights that a round leaves them.

    def __post_init__(self) -> None:
        self._shape = self.parameter.shape

    @property
    def names(self) -> set[str]:
        return {self.name, *(shard.name for shard in self.shards)}

    def own(self) -> Tensor:
        """The values of `parameter` on this rank."""
        return local_of(self.parameter)

    def local(self) -> Tensor:
        """The most exact copy of them. Whoever writes to it then calls `publish`."""
        return self.own() if self.master is None else self.master

    def publish(self, local: Tensor) -> None:
        """Brings the less exact copies up to date."""
        if self.master is not None:
            self.own().copy_(local)

    @property
    def resized(self) -> bool:
        return self.parameter.shape != self._shape

    @property
    def whole(self) -> bool:
        return all(shard.size == shard.shape for shard in self.shards)

    @property
    def model_dtype(self) -> torch.dtype:
        """That in which the module keeps these values."""
        return self.parameter.dtype


@dataclass(eq=False)
class FlatLocalParameter(LocalParameter):
    """Under FSDP1 a parameter's data may be a gathered copy, so its shard is used instead."""

    flat: Any = None
    span: slice = field(default_factory=lambda: slice(None))

    def own(self) -> Tensor:
        return fsdp.local_shard(self.flat).data[self.span]

    @property
    def resized(self) -> bool:
        return False

    @property
    def whole(self) -> bool:
        return False


@dataclass(eq=False)
class EncodedLocalParameter(LocalParameter):
    """A wrapper subclass that is read and written only through its own operators."""

    def own(self) -> Tensor:
        encoded = local_of(self.parameter)
        decoded = encoded.dequantize()
        if is_wrapper(decoded):
            decoded = torch.empty(encoded.shape, dtype=encoded.dtype, device=encoded.device)
            decoded.copy_(encoded)
        return decoded

    def publish(self, local: Tensor) -> None:
        local_of(self.parameter).copy_(local)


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


def shards_of(name: str, shape: Extents, begin: int, count: int, start: int) -> Iterator[Shard]:
    """For `count` values of a flattened tensor from `begin`, which lie locally from `start`."""
    for offset, size in boxes_of(shape, begin, begin + count):
        yield Shard(name, shape, offset, size, start)
        start += math.prod(size)


class Place(NamedTuple):
    """Where this rank's values of a DTensor lie."""

    offset: Extents
    size: Extents
    cell: Cell | None
    first_rank: int  # Of its mesh.


def _place_of(dtensor: Any, name: str, shape: Extents) -> Place:
    mesh, placements = dtensor.device_mesh, dtensor.placements
    if any(placement.is_partial() for placement in placements):
        raise ValueError(f"parameter {name} has a Partial placement, which holds no weights")
    whole = Place((0,) * len(shape), shape, None, int(mesh.mesh.min()))
    if (coordinate := mesh.get_coordinate()) is None:
        return whole._replace(size=(0,))
    if dtensor.ndim == 0:
        return whole
    cell = cell_of(placements, mesh.shape, coordinate, len(shape))
    return Place(*private.local_box(dtensor), cell, whole.first_rank)


def local_parameter_of(
    parameter: Any, name: str, places: dict[Any, Place] | None = None
) -> LocalParameter:
    """Torch is slow to place a DTensor. Calls that share `places` ask it once for each kind."""
    shape, local = tuple(parameter.shape) or (1,), local_of(parameter)
    shard, partners = Shard(name, shape, (0,) * len(shape), shape, 0), []
    if is_dtensor(parameter):
        # A subclass may say for itself where it lies.
        if places is None or type(private.local_tensor(parameter)) not in PLAIN:
            places = {}
        key = id(parameter.device_mesh), parameter.placements, parameter.shape, local.shape
        place = places[key] = places.get(key) or _place_of(parameter, name, shape)
        shard = Shard(name, shape, place.offset, place.size, 0, place.cell)
        partners = [place.first_rank]
    kind = EncodedLocalParameter if is_encoded(local) else LocalParameter
    return kind(parameter, name, [shard] if shard.count else [], partners)


def flat_local_parameters(unit: Any, names: Sequence[str]) -> Iterator[LocalParameter]:
    """For one FSDP1 unit, whose original parameters have these names."""
    flat, originals = fsdp.flat_parameter(unit), fsdp.originals_of(unit)
    partners = [min(torch.distributed.get_process_group_ranks(g)) for g in fsdp.groups_of(unit)]

    def shards_in(name: str, original: fsdp.Original, start: int) -> list[Shard]:
        return list(shards_of(name, original.shape or (1,), original.begin, original.numel, start))

    named = list(zip(names, originals, strict=True))
    if originals[0].parameter is None:
        shards = [shard for name, each in named for shard in shards_in(name, each, each.start)]
        yield FlatLocalParameter(flat, names[0], shards, partners, flat=flat)
        return
    for name, each in named:
        assert each.parameter is not None
        shards, span = shards_in(name, each, 0), slice(each.start, each.start + each.numel)
        yield FlatLocalParameter(each.parameter, name, shards, partners, flat=flat, span=span)
