"""Tells when the optimizers of one training step have all had their turn."""

from collections.abc import Hashable, Set


class Iterations:
    """Optimizers are given as keys. Those that step at every iteration are awaited."""

    def __init__(self, awaited: Set[Hashable]) -> None:
        self._awaited = set(awaited)
        self._stepped: set[Hashable] = set()

    def ends_before(self, optimizer: Hashable) -> bool:
        """True if this optimizer's second turn shows that the rest are not coming."""
        return optimizer in self._stepped and self._close()

    def ends_after(self, optimizer: Hashable, covered: Set[Hashable]) -> bool:
        """`covered` are optimizers whose parameters are all among this one's."""
        self._stepped.add(optimizer)
        self._awaited -= covered - self._stepped
        return self._awaited <= self._stepped and self._close()

    def _close(self) -> bool:
        self._awaited = self._awaited & self._stepped or self._stepped
        self._stepped = set()
        return True
