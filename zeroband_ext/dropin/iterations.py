"""Tells when the optimizers of one training step have all had their turn.

A turn is one call of `step()`, on the tensors that the optimizer shows at that moment: DeepSpeed
shows one group at a time. Optimizers are given as keys, and tensors as ids.
"""

from collections.abc import Collection, Mapping, Set


class Iterations:
    """What has stepped in every iteration so far is awaited."""

    def __init__(self, awaited: Mapping[int, Set[int]]) -> None:
        self._awaited = {key: frozenset(own) for key, own in awaited.items() if own}
        self._stepped: dict[int, frozenset[int]] = {}
        self._complete = 0  # Awaited optimizers that have shown all their tensors.
        self._count = 0
        self._overdue = False  # An optimizer has been replaced within this iteration.
        self._closers: set[int] = set()  # Have been seen to step last, after others.
        self._trailed: dict[int, int] = {}  # The latest iteration that each came too late for.

    @property
    def open(self) -> bool:
        return not self._stepped.keys().isdisjoint(self._awaited)

    def meet(self, key: int, tensors: frozenset[int], live: Collection[int], is_new: bool) -> None:
        """At the first turn of its kind. A new optimizer replaces those that it covers."""
        self._overdue = is_new and any(
            (other not in live and other in self._awaited and not self._awaited[other] <= own)
            or not own.isdisjoint(tensors)
            for other, own in self._stepped.items()
        )
        replaced = [
            other
            for other, own in self._awaited.items()
            if other != key
            and other not in self._stepped
            and (other not in live or (own <= tensors and (is_new or self._count == 0)))
        ]
        for other in replaced:
            del self._awaited[other]
        if replaced or not self._awaited:
            self._awaited[key] = tensors.union(self._awaited.get(key, ()))
            self._recount()

    def drop(self, key: int) -> bool:
        """No longer awaits an optimizer. True if the iteration was waiting for it alone."""
        if self._awaited.pop(key, None) is None:
            return False
        self._recount()
        return self.open and self._complete == len(self._awaited)

    def _recount(self) -> None:
        stepped = self._stepped.items()
        self._complete = sum(
            key in self._awaited and self._awaited[key] <= own for key, own in stepped
        )

    def ends_before(self, key: int, tensors: frozenset[int]) -> bool:
        """True if a second turn for these tensors shows that the rest are not coming."""
        if self._overdue:
            self.close()
            self._awaited = {key: tensors}
            return True
        if key not in self._stepped or self._stepped[key].isdisjoint(tensors):
            return False
        self.close()
        return True

    def ends_after(self, key: int, tensors: frozenset[int], same_gradients: bool) -> bool:
        """`same_gradients`: no backward pass has run since the previous turn."""
        awaited = self._awaited.get(key)
        if awaited is None and not self._stepped and (same_gradients or key in self._closers):
            # It belongs to the iteration that has just ended. If it keeps coming, it is awaited.
            again, self._trailed[key] = self._trailed.get(key) == self._count - 1, self._count
            if again:
                self._awaited[key] = tensors
                return False
        earlier = self._stepped.get(key)
        stepped = self._stepped[key] = tensors if earlier is None else earlier | tensors
        if awaited is not None and (awaited is stepped or awaited <= stepped):
            self._complete += earlier is None or not awaited <= earlier
        if self._complete < len(self._awaited):
            return False
        if len(self._awaited) > 1:
            self._closers.add(key)
        self.close()
        return True

    def close(self) -> None:
        kept = {key: own for key, own in self._stepped.items() if key in self._awaited}
        self._awaited, self._stepped = kept or self._stepped, {}
        self._complete, self._overdue = 0, False
        self._count += 1
