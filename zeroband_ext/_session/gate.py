"""Lets an export copy one state of the shared model, on every rank, while the script trains on.

All of an island's ranks change that state at the same steps, and count their changes here. An
export first pins each rank at its count, and then lets all go as far as the furthest. The training
thread waits only if it comes to another change before the copy is made.
"""

import contextlib
import threading
from collections.abc import Iterator


class Gate:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._begun = 0
        self._depth = 0
        self._limit: int | None = None

    @property
    def pinned(self) -> bool:
        return self._limit is not None

    def begin_change(self) -> None:
        with self._changed:
            if self._depth == 0:
                self._changed.wait_for(lambda: self._limit is None or self._begun < self._limit)
                self._begun += 1
            self._depth += 1

    def end_change(self) -> None:
        with self._changed:
            self._depth -= 1
            self._changed.notify_all()

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        self.begin_change()
        try:
            yield
        finally:
            self.end_change()

    @contextlib.contextmanager
    def pin(self) -> Iterator[int]:
        """Gives the count. It includes a change under way, which may be waiting for other ranks."""
        with self._changed:
            self._limit = count = self._begun
        try:
            yield count
        finally:
            with self._changed:
                self._limit = None
                self._changed.notify_all()

    def reach(self, count: int, seconds: float) -> bool:
        """While pinned. True once that change is over."""
        with self._changed:
            self._limit = count
            self._changed.notify_all()
            return self._changed.wait_for(lambda: (self._begun, self._depth) == (count, 0), seconds)
