"""Which ranks of an island hold which box of which tensor, without a list of ranks times tensors.

A rank describes its shards in two parts. One names the tensors, each with the number of a kind, and
is the same on most ranks. The other is short: it says which cell of which grid each kind is on this
rank. Only a shard that is no cell of a grid is listed as a box.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from zeroband_ext._model import grids
from zeroband_ext._model.grids import Cell, Cuts, Extents
from zeroband_ext._model.local_parameters import Shard

Box = tuple[Extents, Extents]  # An offset and a size.


class Held(NamedTuple):
    """A shard, with the partners of its LocalParameter."""

    shard: Shard
    partners: Sequence[int] = ()
    likely_partners: Sequence[int] = ()


def cell_of(shard: Shard) -> Cell | None:
    if shard.cell and grids.box_of(shard.cell, shard.shape) == (shard.offset, shard.size):
        return shard.cell
    return grids.WHOLE if shard.size == shard.shape else None


def describe(held: Iterable[Held]) -> list[Any]:
    """This rank's parts for a `Census`."""
    kinds: dict[tuple[Any, ...], int] = {}
    names, boxes = [], []
    for shard, partners, likely in held:
        if (cell := cell_of(shard)) is None:
            boxes.append([shard.name, shard.shape, shard.offset, shard.size, partners, likely])
        else:
            kind = kinds.setdefault((*cell, tuple(partners), tuple(likely)), len(kinds))
            names.append([shard.name, shard.shape, kind])
    return [names, [list(kinds), boxes]]


class Holder(NamedTuple):
    rank: int
    place: Cell | Box
    partners: Sequence[int]
    likely_partners: Sequence[int]


def _first_ranks(holders: Sequence[Holder], guess: bool) -> dict[int, int]:
    """For each rank, the first of all the ranks that it is tied to, directly or not."""
    parent: dict[int, int] = {}

    def first_of(rank: int) -> int:
        while parent.setdefault(rank, rank) != rank:
            parent[rank] = parent[parent[rank]]
            rank = parent[rank]
        return rank

    for rank, _, partners, likely in holders:
        for partner in (*partners, *likely) if guess else partners:
            lower, higher = sorted((first_of(rank), first_of(partner)))
            parent[higher] = lower
    return {each.rank: first_of(each.rank) for each in holders}


class Spread:
    """The holders of a tensor. Tensors that are spread alike share one, whatever their shapes."""

    def __init__(self, holders: Iterable[Holder]) -> None:
        self.holders = sorted(holders, key=lambda each: each.rank)
        self._families: dict[bool, dict[int, Spread]] = {}

    @functools.cached_property
    def cells(self) -> tuple[Cuts, dict[int, list[int]]] | None:
        """If all hold cells of one grid: its cuts, and the ranks of each cell."""
        first = self.holders[0].place
        if not isinstance(first, Cell):
            return None
        ranks = defaultdict(list)
        for rank, place, *_ in self.holders:
            if not isinstance(place, Cell) or place.cuts != first.cuts:
                return None
            ranks[place.number].append(rank)
        return first.cuts, dict(sorted(ranks.items()))

    def boxes(self, shape: Extents) -> dict[Box, list[int]]:
        """The ranks of each, sorted by offset."""
        ranks = defaultdict(list)
        for rank, place, *_ in self.holders:
            ranks[grids.box_of(place, shape) if isinstance(place, Cell) else place].append(rank)
        return dict(sorted(ranks.items()))

    def split(self, first_ranks: Mapping[int, int]) -> dict[int, "Spread"]:
        families = defaultdict(list)
        for holder in self.holders:
            families[first_ranks[holder.rank]].append(holder)
        return {first: Spread(holders) for first, holders in families.items()}

    def families(self, guess: bool) -> dict[int, "Spread"]:
        """The sets of ranks that hold one tensor, by their first. `guess`: likely partners do."""
        if guess not in self._families:
            self._families[guess] = self.split(_first_ranks(self.holders, guess))
        return self._families[guess]


def families_of(
    spreads: Mapping[Extents, Spread], guess: bool
) -> list[tuple[int, Extents, Spread]]:
    """As `Spread.families`, for all the tensors of one name."""
    if len(spreads) == 1:
        [(shape, spread)] = spreads.items()
        return [(first, shape, each) for first, each in spread.families(guess).items()]
    # Tensors of different shapes are no copies of each other.
    firsts = _first_ranks([each for spread in spreads.values() for each in spread.holders], False)
    return [
        (first, shape, each)
        for shape, spread in spreads.items()
        for first, each in spread.split(firsts).items()
    ]


class Census:
    def __init__(self, described: Sequence[Sequence[Any]]) -> None:
        """From each rank's `describe`. Equal parts are read once if they are one object."""
        self.ranks = len(described)
        self.tensors: dict[str, dict[Extents, Spread]] = defaultdict(dict)
        self._holders: list[list[Holder]] = []  # Of each kind, in each distinct list of names.
        self._kinds: dict[tuple[str, Extents], list[int]] = defaultdict(list)
        self._boxes: dict[tuple[str, Extents], list[Holder]] = defaultdict(list)
        self._first_kinds: dict[int, int] = {}
        for rank, (names, (kinds, boxes)) in enumerate(described):
            self._add_cells(rank, names, kinds)
            for name, shape, offset, size, *ties in boxes:
                box = tuple(offset), tuple(size)
                self._boxes[name, tuple(shape)].append(Holder(rank, box, *ties))
        self.has_likely_partners = any(
            each.likely_partners
            for holders in (*self._holders, *self._boxes.values())
            for each in holders
        )
        self._find_spreads()

    def _add_cells(self, rank: int, names: list[Any], kinds: list[Any]) -> None:
        if id(names) not in self._first_kinds:
            self._first_kinds[id(names)] = first = len(self._holders)
            self._holders += [[] for _ in kinds]
            for name, shape, kind in names:
                self._kinds[name, tuple(shape)].append(first + kind)
        for kind, (cuts, number, *ties) in enumerate(kinds, self._first_kinds[id(names)]):
            cell = Cell(tuple(map(tuple, cuts)), number)
            self._holders[kind].append(Holder(rank, cell, *ties))

    def _find_spreads(self) -> None:
        alike: dict[tuple[int, ...], Spread] = {}
        for name, shape in {**self._kinds, **self._boxes}:
            kinds = tuple(self._kinds.get((name, shape), ()))
            holders = (each for kind in kinds for each in self._holders[kind])
            if boxes := self._boxes.get((name, shape)):
                spread = Spread([*holders, *boxes])
            else:
                spread = alike[kinds] = alike.get(kinds) or Spread(holders)
            self.tensors[name][shape] = spread
