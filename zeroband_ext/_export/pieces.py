"""The boxes of the model's state dict that one rank holds, with the values that islands share.

All of this runs on the export's thread, beside the script. It calls no collective.
"""

import dataclasses
import functools
import math
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from zeroband_ext._config.log import first_of
from zeroband_ext._export.tensors import name_of
from zeroband_ext._export.wire import ExportError, Json
from zeroband_ext._model import models, state_names
from zeroband_ext._model.local_parameters import (
    EncodedLocalParameter,
    FlatLocalParameter,
    LocalParameter,
    Shard,
    local_of,
    local_parameter_of,
    shards_of,
)
from zeroband_ext._stacks import deepspeed
from zeroband_ext._torch import private
from zeroband_ext._training import layout, staging
from zeroband_ext._training.layout import PAIRED_SUFFIX
from zeroband_ext._training.structure import BARE_MARK, Root
from zeroband_ext._training.trainer import Trainer


class Piece(NamedTuple):
    names: Sequence[str]
    dtype: torch.dtype
    shard: Shard
    is_scalar: bool
    read: Callable[[], Tensor]
    # If it is set, the values stay as they are for as long as it gives True, and need no copy.
    is_steady: Callable[[], bool] | None = None

    @property
    def nbytes(self) -> int:
        return self.shard.count * self.dtype.itemsize

    def describe(self) -> Json:
        shard = self.shard
        box = {"shape": shard.shape, "offset": shard.offset, "size": shard.size}
        box = dict.fromkeys(box, ()) if self.is_scalar else box
        kind = {"dtype": name_of(self.dtype), "itemsize": self.dtype.itemsize}
        return {"names": self.names, **kind, **box}


def _dtype_of(local_parameter: LocalParameter) -> torch.dtype:
    if isinstance(local_parameter, FlatLocalParameter):  # It may be showing a gathered copy.
        return local_parameter.own().dtype
    return local_parameter.model_dtype


def _values(read: Callable[[], Tensor], shard: Shard) -> Callable[[], Tensor]:
    return lambda: staging.values_of(read(), shard)


def _is_scalar(tensor: Any) -> bool:
    return not getattr(tensor, "ds_shape", tensor.shape)


class Inventory:
    """`is_still`: the script stands still just after a round, and goes on doing so."""

    def __init__(self, trainer: Trainer, is_still: Callable[[], bool] | None) -> None:
        self._trainer, self._is_still = trainer, is_still
        self._slots, self._structure = trainer.slots, trainer.structure
        self.notes: list[str] = []
        self._places = {n: p for r in self._structure.roots for n, p in r.names.places.items()}
        self._names: dict[str, list[str]] = defaultdict(list)
        self._others: dict[str, Tensor] = {}  # Buffers, and whatever else a state dict has.
        roots = [root for root in self._structure.roots if not root.suspected]
        for root in roots:
            self._read_names(root)
        if self._is_rank_by_rank():
            self._name_by_rank()
        if trainer.inspection.hidden:
            self._cannot_be_whole(
                "the run shares tensors outside the model, which only the script copies into it",
                f"as {BARE_MARK}0, {BARE_MARK}1 and so on",
            )
        self._scalars = {h.name for p, h in self._structure.parameters.items() if _is_scalar(p)}
        self._scalars |= {h.name for r in roots for p, h in _bare(r).items() if _is_scalar(p)}
        self.pieces = [*self._trained(), *self._frozen(roots), *self._rest()]
        self.names = [*(name for names in self._names.values() for name in names), *self._others]

    @property
    def is_current(self) -> bool:
        trainer = self._trainer
        return trainer.slots is self._slots and trainer.structure is self._structure

    def _is_rank_by_rank(self) -> bool:
        """The ranks have tensors of one name that may be replicas, shards or different stages."""
        paired = any(each["paired"] for each in self._trainer.model["parameters"])
        return paired and not self._places

    def _cannot_be_whole(self, problem: str, instead: str) -> None:
        """A stop takes what there is, or such a run could never be stopped."""
        if self._is_still is None:
            raise ExportError(f"{problem}. `zeroband stop` writes them, {instead}", lasting=True)
        self.notes.append(f"{problem}. The file has them {instead}")

    def _name_by_rank(self) -> None:
        self._cannot_be_whole(
            "the island's ranks have tensors of one name outside DDP, FSDP and TP, so only the "
            "script knows how they make up a model",
            f"as NAME{PAIRED_SUFFIX}N",
        )
        own = f"{PAIRED_SUFFIX}{self._trainer.session.ranks.rank}"
        # A tensor that is sharded within a group of ranks has the name of that group.
        suffixes = {s.shard.name: s.label.removeprefix(s.shard.name) for s in self._slots}
        for tensor, frozen in self._structure.local_parameters.items():
            if frozen.name not in suffixes and tensor not in self._trainer.local_parameters:
                suffixes[frozen.name] = (
                    f"{PAIRED_SUFFIX}{frozen.partners[0]}" if frozen.partners else own
                )
        self._names = {
            name: [each + suffixes[name] for each in names]
            for name, names in self._names.items()
            if name in suffixes
        }
        self._others = {name + own: tensor for name, tensor in self._others.items()}

    def _read_names(self, root: Root) -> None:
        module = root.module() if root.module else None
        if module is not None and self._asks_state_dict(
            model := state_names.unwrapped(module), root
        ):
            self._read_state_dict(model, root)
            return
        for bare in _bare(root).values():
            self._names[bare.name].append(bare.name)
        for name, names in root.names.parameters.items():
            self._names[name] += names
        for name, (reference, key) in root.names.buffers.items():
            owner = reference()
            if owner is None:
                raise ExportError("the script has let go of the model")
            if (buffer := private.own_buffers(owner).get(key)) is not None:
                self._others[name] = buffer

    def _asks_state_dict(self, model: nn.Module, root: Root) -> bool:
        custom = next(filter(private.customises_state_dict, model.modules()), None)
        sharded = root.sharded or any(deepspeed.shard_of(p) is not None for p in root.parameters)
        if custom is not None and sharded:
            self.notes.append(
                f"{type(custom).__name__} has its own state_dict(), which cannot be called in a "
                "sharded model; the file has the names of its parameters and buffers"
            )
        return custom is not None and not sharded

    def _read_state_dict(self, model: nn.Module, root: Root) -> None:
        known = self._structure.parameters
        by_memory = {_memory_of(parameter): each for parameter, each in known.items()}
        buffers = set(map(_memory_of, model.buffers()))
        # With a destination, the call is not taken for one of the script's saves.
        state: dict[str, Any] = model.state_dict(destination=OrderedDict(), keep_vars=True)
        for key, value in state.items():
            name = models.join(root.prefix, key)
            if not isinstance(value, Tensor):
                self.notes.append(f"{name} is no tensor, so the file lacks it")
            elif parameter := known.get(value) or by_memory.get(_memory_of(value)):
                self._names[parameter.name].append(name)
            else:
                self._others[name] = value
                if _memory_of(value) not in buffers and self._is_still is None:
                    self.notes.append(f"{name} is as state_dict() makes it on this island alone")

    def _piece(
        self,
        shard: Shard,
        dtype: torch.dtype,
        read: Callable[[], Tensor],
        is_steady: Callable[[], bool] | None = None,
    ) -> Iterator[Piece]:
        if names := self._names.get(shard.name):
            is_scalar = shard.name in self._scalars
            if place := self._places.get(shard.name):
                offset = tuple(a + b for a, b in zip(shard.offset, place[1], strict=True))
                shard = dataclasses.replace(shard, shape=place[0], offset=offset)
            yield Piece(names, dtype, shard, is_scalar, read, self._is_still or is_steady)

    def _trained(self) -> Iterator[Piece]:
        for slot in self._slots:
            own = _values(slot.local_parameter.local, slot.shard)
            shared = functools.partial(self._trainer.shared_values, slot)
            dtype = _dtype_of(slot.local_parameter)
            yield from self._piece(slot.shard, dtype, own if self._is_still else shared)

    def _is_frozen(self, own: LocalParameter) -> bool:
        trainer, parameter = self._trainer, own.parameter
        if parameter in trainer.changes.bases or parameter in trainer.local_parameters:
            return False
        coverage = trainer.coverage
        moves = coverage.follows(parameter) or coverage.has_been_rewritten(parameter)
        return not (moves or coverage.has_moved(own))

    def _unshared(self, roots: Sequence[Root]) -> list[LocalParameter]:
        """Another rank may share a parameter that this one also holds, and only receives."""
        shared = layout.shapes_in(self._trainer.model).keys()
        held = (each for root in roots for each in root.local_parameters.values())
        return [each for each in held if shared.isdisjoint(each.names)]

    def _warn_of_rewrites(self, unshared: Sequence[LocalParameter]) -> None:
        trainer = self._trainer
        known = (each for each in unshared if each.parameter not in trainer.changes.bases)
        others = (each for each in known if not trainer.coverage.follows(each.parameter))
        if moved := [each.name for each in others if trainer.coverage.has_moved(each)]:
            self.notes.append(
                f"the script has rewritten {first_of(moved)} since the last round, as when it "
                "merges an adapter. The file has that change, but the trained weights from before "
                "it; export again after the next round"
            )

    def _frozen(self, roots: Sequence[Root]) -> Iterator[Piece]:
        trainer, unshared = self._trainer, self._unshared(roots)
        if self._is_still is None:
            self._warn_of_rewrites(unshared)
        for own in unshared:
            parameter, (shards, read) = own.parameter, _shards_of(own)
            is_frozen = functools.partial(self._is_frozen, own)
            # One that has just begun to train is not in the rounds yet, but its start is kept.
            if (base := trainer.changes.bases.get(parameter)) is not None and not self._is_still:
                read = base.detach if base.shape == read().shape else read
            if not shards and type(own) is LocalParameter and math.prod(_shape_of(parameter)) == 0:
                shape = _shape_of(parameter)
                shards = [Shard(own.name, shape, (0,) * len(shape), shape, 0)]
            for shard in shards:
                values = _values(read, shard)
                yield from self._piece(
                    shard, _dtype_of(own), values, is_frozen if is_frozen() else None
                )

    def _rest(self) -> Iterator[Piece]:
        for name, tensor in self._others.items():
            if nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided:
                raise ExportError(f"{name} is sparse, or has no values yet", lasting=True)
            own, shape = local_parameter_of(tensor, name), tuple(tensor.shape)
            empty = [] if tensor.numel() else [Shard(name, shape, (0,) * len(shape), shape, 0)]
            for shard in own.shards or empty:
                yield Piece([name], tensor.dtype, shard, not shape, _values(own.own, shard))


def _bare(root: Root) -> dict[Tensor, LocalParameter]:
    return {} if root.module else root.local_parameters


def _memory_of(tensor: Tensor) -> tuple[Any, ...]:
    """Equal for a tensor and what `detach()` or `.data` makes of it."""
    if isinstance(local_parameter_of(tensor, ""), EncodedLocalParameter):
        return (id(tensor),)
    local = local_of(tensor)
    return local.data_ptr(), local.dtype, local.shape, local.stride()


def _shape_of(parameter: Any) -> tuple[int, ...]:
    return tuple(getattr(parameter, "ds_shape", parameter.shape))


def _shards_of(own: LocalParameter) -> tuple[Sequence[Shard], Callable[[], Tensor]]:
    """With how to read the local tensor in which they lie."""
    if (partition := deepspeed.shard_of(own.parameter)) is None:
        return own.shards, own.local
    begin, count = deepspeed.span_of(own.parameter)
    shape = _shape_of(own.parameter) or (1,)
    return list(shards_of(own.name, shape, begin, count, 0)), partition.detach
