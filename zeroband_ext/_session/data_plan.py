"""How this island's data should differ from the others', and whether its part was ever taken."""

import weakref
from typing import TYPE_CHECKING, NamedTuple

from zeroband_ext._config.values import Part
from zeroband_ext._session import process_state

if TYPE_CHECKING:
    from zeroband_ext._session.session import Session

# 2**32 over the golden ratio. Its multiples spread evenly over the 32 bits that generators use of
# a seed, and lie further apart than the epochs that samplers add to it.
STRIDE = 0x9E3779B1

_sharded: "weakref.WeakSet[Session]" = weakref.WeakSet()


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
        if self.part and process_state.current is not None:
            _sharded.add(process_state.current.session)


def current() -> DataPlan:
    """Ask as late as possible: loading a checkpoint can change the island's index."""
    if process_state.current is None:
        return DataPlan()
    session = process_state.current.session
    settings = session.settings
    if not settings.vary_data:
        return DataPlan(part=settings.data_shard)
    if not session.closed:
        session.status()  # Brings the index up to date.
    islands = max(settings.min_islands or 2, session.index + 1)
    return DataPlan(session.index, islands, settings.data_shard)


def part_was_taken() -> bool:
    return process_state.current is not None and process_state.current.session in _sharded
