"""Numbers by which islands tell whether they start alike: weights, frozen weights, generators."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from zeroband_ext._config.log import log, printable
from zeroband_ext._model.local_parameters import (
    EncodedLocalParameter,
    LocalParameter,
    Shard,
    boxes_of,
    has_memory,
    local_of,
    stored_tensors,
)
from zeroband_ext._session.ranks import Ranks
from zeroband_ext._session.session import Json
from zeroband_ext._training import generators, replicas, staging
from zeroband_ext._training.census import Held
from zeroband_ext._training.replicas import Group

VALUES_AT_ONCE = 1 << 22


def identify(*parts: Any) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8], "little") or 1


def of_values(ranks: Ranks, moment: str, shards: Iterable[tuple[Shard, Tensor]]) -> int:
    """The same for any sharding, and any number of replicas."""
    digests: list[tuple[Shard, int]] = []

    def held() -> list[Held]:
        digests.extend((shard, staging.digest(values, shard)) for shard, values in shards)
        return [Held(shard) for shard, _ in digests]

    groups = replicas.find_groups(ranks, moment, held)
    numbers = [(s, group, digest) for (s, digest), group in zip(digests, groups, strict=True)]
    return identify(replicas.compare(ranks, moment, lambda: numbers).total)


def _pieces(shard: Shard, part: int, parts: int) -> Iterator[Shard]:
    """One of several equal parts of a shard, as boxes of a bounded size."""
    begin, end = shard.count * part // parts, shard.count * (part + 1) // parts
    start = shard.start + begin
    for first in range(begin, end, VALUES_AT_ONCE):
        for within, size in boxes_of(shard.size, first, min(first + VALUES_AT_ONCE, end)):
            offset = tuple(a + b for a, b in zip(shard.offset, within, strict=True))
            yield (piece := Shard(shard.name, shard.shape, offset, size, start))
            start += piece.count


def _digest_part(local: Tensor, shard: Shard, part: int, parts: int) -> int:
    local = local.contiguous()
    return sum(staging.digest(staging.on_host(local, p), p) for p in _pieces(shard, part, parts))


def _digest_frozen(local_parameter: LocalParameter, shard: Shard, part: int, parts: int) -> int:
    if not isinstance(local_parameter, EncodedLocalParameter):
        return _digest_part(local_parameter.own(), shard, part, parts)
    # Quantised weights are compared as they are stored. That matches only under one sharding.
    total = 0
    for number, stored in enumerate(stored_tensors(local_of(local_parameter.parameter))):
        flat = Shard(f"{shard.name}{shard.offset}/{number}", (n := stored.numel(),), (0,), (n,), 0)
        total += replicas.weight_of(flat.name) * _digest_part(stored, flat, part, parts)
    return total % replicas.MODULUS


def _is_readable(local_parameter: LocalParameter) -> bool:
    if isinstance(local_parameter, EncodedLocalParameter):
        return True
    return has_memory(local := local_parameter.own()) and not local.is_complex()


def of_frozen(ranks: Ranks, moment: str, frozen: Sequence[LocalParameter]) -> int:
    """As `of_values`, but ranks that are known to be replicas each read only a part."""
    shards = [(each, shard) for each in frozen if _is_readable(each) for shard in each.shards]
    groups = replicas.find_groups(ranks, moment, lambda: [Held(s, p.partners) for p, s in shards])

    def digest(each: LocalParameter, shard: Shard, group: Group) -> tuple[Shard, Group | None, int]:
        if not group.tied:
            return shard, group, _digest_frozen(each, shard, 0, 1)
        part = group.ranks.index(ranks.rank)
        return shard, None, _digest_frozen(each, shard, part, len(group.ranks))

    def digests() -> list[tuple[Shard, Group | None, int]]:
        return [digest(*pair, group) for pair, group in zip(shards, groups, strict=True)]

    return identify(replicas.compare(ranks, moment, digests).total)


def traits(
    ranks: Ranks, moment: str, frozen: Sequence[LocalParameter], device: torch.device
) -> str:
    """What an island shows to the others when it joins."""
    any_frozen, states = ranks.agree(
        moment, lambda: bool(frozen), lambda all_: (any(all_), generators.fingerprints(device))
    )
    digest = of_frozen(ranks, moment, frozen) if any_frozen else identify(0)
    return json.dumps({"frozen": digest, "generators": states})


def compare_traits(islands: list[Json], own_id: int, vary_data: bool, device: torch.device) -> None:
    islands = [island for island in islands if island["traits"]]
    position = [island["id"] for island in islands].index(own_id)
    shown = [json.loads(island["traits"]) for island in islands]
    own = shown[position]
    differing = [
        p["name"] for p, t in zip(islands, shown, strict=True) if t["frozen"] != own["frozen"]
    ]
    if differing:
        log.warning(
            "the frozen weights of this island differ from those of %s, and rounds share only "
            "what is trained; load the same base model everywhere",
            printable(", ".join(differing)),
        )
    same = {
        name
        for earlier in shown[:position]
        for name, fingerprint in own["generators"].items()
        if earlier["generators"].get(name) == fingerprint
    }
    if same and vary_data:
        generators.move_apart(same, islands[position]["index"], device)
        log.info(
            "reseeded the global generators (%s), which were in the same state as another "
            "island's; ZEROBAND_VARY_DATA=0 leaves them alone",
            ", ".join(sorted(same)),
        )
