"""The checksums of the anchor and momentum that a checkpoint gets.

The core keeps a seal for each shard, taken when the shard last rightly changed. Seals add up to the
same number under any sharding. A save cannot consult other ranks, so the island adds up its seals
in the background after each round.
"""

import functools
import math
import time
from collections.abc import Callable, Sequence

from zeroband_ext import _core
from zeroband_ext._model.local_parameters import LocalParameter
from zeroband_ext._session.session import Json, Session
from zeroband_ext._training import record
from zeroband_ext._training.fingerprints import identify
from zeroband_ext._training.layout import Slot
from zeroband_ext._training.record import Checksums

SECONDS_AFTER_SIGTERM = 1


def fingerprint_of(shapes: Sequence[Sequence[int]]) -> int:
    """Without names, which wrappers and paired ranks may change at a resume."""
    return identify(sorted(map(tuple, shapes)))


class StateChecksums:
    """For a mode without an outer state there are none."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._state = 0
        self._seals: Callable[[], list[int] | None] = list
        self._total: int | None = 0
        self._shapes = 0
        self._counted: list[bool] = []

    def lay_out(self, model: Json, slots: Sequence[Slot]) -> None:
        self._counted = [slot.replicas[0] == self._session.ranks.rank for slot in slots]
        self._shapes = fingerprint_of([each["shape"] for each in model["parameters"]])

    def note(self, mode: _core.Mode, state: int) -> None:
        """Every rank calls it when it has made a state, or has given it another id."""
        if isinstance(mode, _core.OuterOptimizer) and state != 0:
            seals = mode.seals()
            self.follow(mode, state, lambda: seals)
            own = zip(seals, self._counted, strict=True)
            self._session.core.add_to_checksum(
                state, sum(s for s, counted in own if counted) % 2**64
            )

    def follow(self, mode: _core.Mode, state: int, seals: Callable[[], list[int] | None]) -> None:
        """After an outer step has begun, whose part of the checksum the core adds by itself."""
        if isinstance(mode, _core.OuterOptimizer) and state != 0:
            self._state, self._seals, self._total = state, functools.cache(seals), None

    def total(self) -> int:
        """The other ranks take the same outer step at the same time, so the wait is short."""
        if self._total is None:
            seals = self._seals()
            if seals is None or self._session.ranks.size == 1:
                self._total = sum(seals or ()) % 2**64
        session, began = self._session, time.monotonic()
        while self._total is None:
            status = session.status()
            limit = SECONDS_AFTER_SIGTERM if session.terminating else math.inf
            late = time.monotonic() - began > min(limit, session.settings.heartbeat_timeout)
            if status["checksum"]["state"] == self._state:
                self._total = status["checksum"]["sum"]
            elif late or session.closed or status["failure"]["text"] or not session.in_this_process:
                self._total = 0
            else:
                time.sleep(0.001)
        return self._total

    def of(self, local_parameter: LocalParameter, slots: Sequence[int]) -> Checksums:
        """Without what is in flight."""
        if not self._state:
            return Checksums()
        seals = self._seals()
        own = seals[slots[0]] if seals and record.is_saved_whole(local_parameter) else 0
        return Checksums(self.total(), self._shapes, own)
