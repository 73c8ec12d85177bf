"""How this island's data should differ from the others', and whether its part was ever taken."""

import weakref
from typing import TYPE_CHECKING, NamedTuple

from zeroband_ext import _process
from zeroband_ext._values import Part

if TYPE_CHECKING:
    from zeroband_ext._island import Island

# 2**32 over the golden ratio. Its multiples spread evenly over the 32 bits that generators use of
# a seed, and lie further apart than the epochs that samplers add to it.
STRIDE = 0x9E3779B1

_sharded: "weakref.WeakSet[Island]" = weakref.WeakSet()


class DataPlan(NamedTuple):
    number: int = 0  # The island's index, or 0 to keep the script's order.
    islands: int = 1  # How many there are at least. More than `number`.
    part: Part | None = None

    def seed(self, seed: int) -> int:
        return (seed + STRIDE * self.number) % 2**63

    def offset(self, size: int) -> int:
        """Where to start in `size` rows, far from the other islands however many there are."""
        return (STRIDE * self.number % 2**32) * size >> 32

    def rows(self, size: int) -> range:
        """The positions in this island's part."""
        if self.part is None:
            return range(size)
        if size < self.part.of:
            raise ValueError(f"ZEROBAND_DATA_SHARD is {self.part}, and the data has {size} rows")
        self.mark_taken()
        return range(self.part.number, size, self.part.of)

    def length(self, size: int) -> int:
        """Of an epoch. It is the same for all parts, so that islands take equally many steps."""
        return -(-size // self.part.of) if self.part else size

    def mark_taken(self) -> None:
        if self.part and _process.presence is not None:
            _sharded.add(_process.presence.island)


def current() -> DataPlan:
    """Ask as late as possible: loading a checkpoint can change the island's index."""
    if _process.presence is None:
        return DataPlan()
    island = _process.presence.island
    settings = island.settings
    if not settings.vary_data:
        return DataPlan(part=settings.data_shard)
    if not island.closed:
        island.bulletin()  # Brings the index up to date.
    islands = max(settings.min_islands or 2, island.index + 1)
    return DataPlan(island.index, islands, settings.data_shard)


def part_was_taken() -> bool:
    return _process.presence is not None and _process.presence.island in _sharded
