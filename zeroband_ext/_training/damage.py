"""Tests a loaded checkpoint against its checksums, over all of an island's ranks."""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from zeroband_ext import _core
from zeroband_ext._config.log import log
from zeroband_ext._model.local_parameters import LocalParameter
from zeroband_ext._session.ranks import Ranks, distinct
from zeroband_ext._session.session import Session
from zeroband_ext._training import record
from zeroband_ext._training.checksums import fingerprint_of
from zeroband_ext._training.fingerprints import identify
from zeroband_ext._training.layout import Slot
from zeroband_ext._training.record import Entry
from zeroband_ext._training.replicas import MODULUS, weight_of
from zeroband_ext._training.selection import MOMENT


class Loaded(NamedTuple):
    """What a rank knows of the state that it has loaded for one shard."""

    label: str
    shape: Sequence[int]
    replicas: Sequence[int]
    seal: int
    finite: bool
    checksums: record.Checksums


def _describe(slot: Slot, seal: int, entry: Entry, arrays: Mapping[str, Tensor]) -> Loaded:
    header = entry[record.HEADER]
    saved, decoded = record.checksums_in(header), record.decode(header)
    own = saved.own
    if own and decoded and (unsealed := record.unsealed_arrays(decoded)):
        # A Distributed Checkpoint's load leaves out the arrays that its settings have no use for.
        whole = slot.shard.count == math.prod(slot.shard.shape) and entry.keys() >= {*unsealed}
        own = (own - record.checksum_of(entry, unsealed)) % 2**64 if whole else 0
    # Earlier formats have no checksums, but no sound state has such values.
    # Nor has the residual of a shard any.
    unchecked = arrays.keys() & {record.RESIDUAL} if saved.total or own else arrays.keys()
    finite = all(arrays[key].isfinite().all() for key in unchecked)
    return Loaded(
        slot.label, slot.shard.shape, slot.replicas, seal, finite, saved._replace(own=own)
    )


def _by_group(shards: Sequence[Loaded]) -> dict[tuple[int, ...], Counter[str]]:
    """For each group of replicas, the sum of each parameter's seals."""
    groups = {id(each.replicas): each.replicas for each in shards}  # Slots share these lists.
    seals: dict[tuple[int, ...], Counter[str]] = defaultdict(Counter)
    counters = {key: seals[tuple(replicas)] for key, replicas in groups.items()}
    for each in shards:
        counters[id(each.replicas)][each.label] += each.seal
    return seals


def _summarise(shards: Sequence[Loaded]) -> list[Any]:
    """The parameters, which most ranks have in common; and a few numbers for each group."""
    tensors = {each.label: [each.shape, each.checksums.own] for each in shards}
    groups = [
        [
            identify(replicas),
            identify(sorted(seals.items())),
            seals.total(),
            sum(weight_of(label) * seal for label, seal in seals.items() if tensors[label][1]),
        ]
        for replicas, seals in _by_group(shards).items()
    ]
    not_finite = next((each.label for each in shards if not each.finite), "")
    totals = sorted({each.checksums[:2] for each in shards if each.checksums.total})
    return [tensors, [groups, not_finite, totals]]


def _judge_summaries(summaries: Sequence[list[Any]]) -> dict[str, Any]:
    shapes: dict[str, list[int]] = {}
    own_sums: dict[str, int] = {}
    for tensors in distinct(tensors for tensors, _ in summaries):
        shapes |= {label: shape for label, (shape, _) in tensors.items()}
        own_sums |= {label: own for label, (_, own) in tensors.items() if own}
    groups, not_finite, totals = zip(*(rest for _, rest in summaries), strict=True)
    copies = {tuple(group) for of_rank in groups for group in of_rank}
    expected = sum(weight_of(label) * own for label, own in own_sums.items())
    fingerprint = fingerprint_of(list(shapes.values()))
    usable = {total for of_rank in totals for total, covered in of_rank if covered == fingerprint}
    return {
        "not_finite": next(filter(None, not_finite), ""),
        "suspect": len(copies) > len({group for group, *_ in copies})
        or (sum(weighted for *_, weighted in copies) - expected) % MODULUS != 0,
        "sum": sum(total for _, _, total, _ in copies) % MODULUS,
        "totals": list(usable),
        "unchecked": any(totals) and not usable and own_sums.keys() != shapes.keys(),
    }


def _list_seals(shards: Sequence[Loaded]) -> list[Any]:
    groups = _by_group(shards)
    return [
        {each.label: each.checksums.own for each in shards if each.checksums.own},
        [list(seals) for seals in groups.values()],
        [[identify(replicas), list(seals.values())] for replicas, seals in groups.items()],
    ]


def _judge_seals(listed: Sequence[list[Any]]) -> tuple[str, int]:
    """Returns the damage, or else the sum of all seals."""
    first: dict[int, dict[str, int]] = defaultdict(dict)
    sums: Counter[str] = Counter()
    for _, labels_by_group, groups in listed:
        for labels, (group, seals) in zip(labels_by_group, groups, strict=True):
            for label, seal in zip(labels, seals, strict=True):
                sums[label] += 0 if label in first[group] else seal
                if first[group].setdefault(label, seal) != seal:
                    what = f"the anchor or momentum of {label}"
                    return f"the ranks have loaded different copies of {what}", 0
    for own_sums in distinct(own_sums for own_sums, *_ in listed):
        for label, own in own_sums.items():
            if sums[label] % MODULUS != own:
                return f"the outer state of {label} does not match its checksum", 0
    return "", sums.total() % MODULUS


def judge(ranks: Ranks, describe: Callable[[], Sequence[Loaded]]) -> tuple[str, bool]:
    """Returns the damage, and whether checksums were there that could not be used.

    Sums show whether a parameter is damaged. Only then are single seals listed, to name it.
    """
    shards = functools.cache(describe)
    found = ranks.agree_in_parts(MOMENT, lambda: _summarise(shards()), _judge_summaries)
    if label := found["not_finite"]:
        return f"the anchor or momentum of {label} is not finite", False
    damage, total = "", found["sum"]
    if found["suspect"]:
        damage, total = ranks.agree_in_parts(MOMENT, lambda: _list_seals(shards()), _judge_seals)
    if not damage and set(found["totals"]) - {total}:
        damage = "the anchor and momentum do not match their checksum"
    return damage, not damage and found["unchecked"]


def find_damage(
    session: Session,
    mode: _core.OuterOptimizer,
    slots: Sequence[tuple[Slot, Mapping[str, Tensor]]],
    saved: Mapping[Tensor, Entry],
) -> str:
    """In words, the same on every rank. Each slot comes with its loaded arrays."""

    def describe() -> list[Loaded]:
        return [
            _describe(slot, seal, entry, arrays)
            for (slot, arrays), seal in zip(slots, mode.seals(), strict=True)
            if (entry := saved.get(slot.local_parameter.parameter))
        ]

    damage, unchecked = judge(session.ranks, describe)
    if unchecked:
        log.info("only a part of the outer state was loaded, which its checksum cannot vouch for")
    return damage


def find_damaged_gradient(
    session: Session, local_parameters: Iterable[LocalParameter], saved: Mapping[Tensor, Entry]
) -> str:
    """As `find_damage`, for dpu mode, whose checkpoint has only a gradient in flight."""

    def describe() -> str:
        for each in filter(record.is_saved_whole, local_parameters):
            if record.SENT in (entry := saved.get(each.parameter, {})):
                own = record.checksums_in(entry[record.HEADER]).own
                if own not in (0, record.checksum_of(entry, [record.SENT]) % 2**64):
                    return f"the gradient in flight for {each.name} fails its checksum"
        return ""

    return str(session.ranks.agree(MOMENT, describe, max))
