"""Checksums of the anchor and momentum: those that a checkpoint gets, and their test at a load.

The core keeps a seal for each shard, taken when the shard last rightly changed. Seals add up to the
same number under any sharding. A save cannot consult other ranks, so the island adds up its seals
in the background after each round.
"""

import math
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from zeroband_ext import _core
from zeroband_ext._config.log import log
from zeroband_ext._model.local_parameters import LocalParameter
from zeroband_ext._session.session import Json, Session
from zeroband_ext._training import record
from zeroband_ext._training.fingerprints import identify
from zeroband_ext._training.layout import Slot
from zeroband_ext._training.record import Checksums, Entry
from zeroband_ext._training.selection import MOMENT

SECONDS_AFTER_SIGTERM = 1


def _fingerprint(shapes: Sequence[Sequence[int]]) -> int:
    """Without names, which wrappers and paired ranks may change at a resume."""
    return identify(sorted(map(tuple, shapes)))


class StateChecksums:
    """For a mode without an outer state there are none."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._state = 0
        self._seals: list[int] = []
        self._total: int | None = 0
        self._shapes = 0
        self._counted: list[bool] = []

    def lay_out(self, merged: Json) -> None:
        layout, rank = merged["layout"], self._session.ranks.rank
        groups = (layout["groups"][shard["group"]] for shard in layout["shards"])
        self._counted = [group[0] == rank for group in groups if rank in group]
        self._shapes = _fingerprint([each["shape"] for each in merged["model"]["parameters"]])

    def note(self, mode: _core.Mode, state: int) -> None:
        """Every rank calls it whenever the state, or its id, has changed."""
        if not isinstance(mode, _core.OuterOptimizer) or state == 0:
            return
        self._state, self._seals = state, mode.seals()
        own = zip(self._seals, self._counted, strict=True)
        part = sum(seal for seal, counted in own if counted) % 2**64
        self._total = part if self._session.ranks.size == 1 else None
        if self._total is None:
            self._session.core.add_to_checksum(state, part)

    def total(self) -> int:
        """The other ranks take the same outer step at the same time, so the wait is short."""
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
        own = self._seals[slots[0]] if record.is_saved_whole(local_parameter) else 0
        return Checksums(self.total(), self._shapes, own)


def _describe(slot: Slot, seal: int, entry: Entry, arrays: Mapping[str, Tensor]) -> list[Any]:
    header = entry[record.HEADER]
    saved, decoded = record.checksums_in(header), record.decode(header)
    own = saved.own
    if own and decoded and decoded.flying:
        # Without OVERLAP, a Distributed Checkpoint's load leaves out what was in flight.
        whole = slot.shard.count == math.prod(slot.shard.shape) and record.SENT in entry
        own = (own - record.checksum_of_sent(entry)) % 2**64 if whole else 0
    # Earlier formats have no checksums, but no sound state has such values.
    finite = bool(saved.total or own) or all(each.isfinite().all() for each in arrays.values())
    return [slot.label, slot.shard.shape, slot.shard.offset, seal, finite, *saved[:2], own]


def _judge(described: Sequence[Sequence[list[Any]]]) -> tuple[str, bool]:
    """Returns the damage, and whether checksums were there that could not be used."""
    seals: dict[str, dict[tuple[int, ...], int]] = {}
    own_sums: dict[str, int] = {}
    shapes, totals = {}, set()
    for label, shape, offset, seal, finite, total, covered, own in (
        s for r in described for s in r
    ):
        if not finite:
            return f"the anchor or momentum of {label} is not finite", False
        if seals.setdefault(label, {}).setdefault(tuple(offset), seal) != seal:
            return (
                f"the ranks have loaded different copies of the anchor or momentum of {label}",
                False,
            )
        shapes[label] = shape
        own_sums |= {label: own} if own else {}
        totals |= {(total, covered)} if total else set()
    sums = {label: sum(parts.values()) % 2**64 for label, parts in seals.items()}
    for label, own in own_sums.items():
        if sums[label] != own:
            return f"the outer state of {label} does not match its checksum", False
    fingerprint = _fingerprint(list(shapes.values()))
    usable = {total for total, covered in totals if covered == fingerprint}
    if usable - {sum(sums.values()) % 2**64}:
        return "the anchor and momentum do not match their checksum", False
    return "", bool(totals) and not usable and own_sums.keys() != sums.keys()


def find_damage(
    session: Session,
    mode: _core.OuterOptimizer,
    slots: Sequence[tuple[Slot, Mapping[str, Tensor]]],
    saved: Mapping[Tensor, Entry],
) -> str:
    """In words, the same on every rank. Each slot comes with its loaded arrays."""

    def describe() -> list[Any]:
        return [
            _describe(slot, seal, entry, arrays)
            for (slot, arrays), seal in zip(slots, mode.seals(), strict=True)
            if (entry := saved.get(slot.local_parameter.parameter))
        ]

    damage, unchecked = session.ranks.agree(MOMENT, describe, _judge)
    if unchecked:
        log.info("only a part of the outer state was loaded, which its checksum cannot vouch for")
    return str(damage)


def find_damaged_gradient(
    session: Session, local_parameters: Iterable[LocalParameter], saved: Mapping[Tensor, Entry]
) -> str:
    """As `find_damage`, for dpu mode, whose checkpoint has only a gradient in flight."""

    def describe() -> str:
        for each in filter(record.is_saved_whole, local_parameters):
            if record.SENT in (entry := saved.get(each.parameter, {})):
                own = record.checksums_in(entry[record.HEADER]).own
                if own not in (0, record.checksum_of_sent(entry) % 2**64):
                    return f"the gradient in flight for {each.name} fails its checksum"
        return ""

    return str(session.ranks.agree(MOMENT, describe, max))
