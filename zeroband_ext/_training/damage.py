"""Tests a loaded checkpoint against its checksums, over all of an island's ranks."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from zeroband_ext import _core
from zeroband_ext._config.log import log
from zeroband_ext._model.local_parameters import LocalParameter
from zeroband_ext._session.session import Session
from zeroband_ext._training import record
from zeroband_ext._training.checksums import fingerprint_of
from zeroband_ext._training.layout import Slot
from zeroband_ext._training.record import Entry
from zeroband_ext._training.selection import MOMENT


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
    fingerprint = fingerprint_of(list(shapes.values()))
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
