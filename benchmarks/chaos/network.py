"""The emulated internet, with faults that may overlap."""

from collections import Counter
from collections.abc import Sequence

from benchmarks import wan

Path = tuple[int, int]  # From one host to another.


class Network(wan.Wan):
    def __init__(self) -> None:
        super().__init__()
        self._cuts: Counter[Path] = Counter()

    def cut(self, paths: Sequence[Path]) -> None:
        self._cuts.update(paths)
        self._apply(paths)

    def mend(self, paths: Sequence[Path]) -> None:
        self._cuts.subtract(paths)
        self._apply(paths)

    def _apply(self, paths: Sequence[Path]) -> None:
        for path in paths:
            self._configure("narrow", *path, 0 if self._cuts[path] else wan.ANY_SIZE)
