"""Numbers by which islands tell whether they start alike: weights, frozen weights, generators."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from zeroband_ext._config.log import log, printable
from zeroband_ext._model.local_parameters import (
    EncodedLocalParameter,
    LocalParameter,
    Shard,
    has_memory,
    local_of,
    stored_tensors,
)
from zeroband_ext._session.ranks import Ranks
from zeroband_ext._session.session import Json
from zeroband_ext._training import generators, staging


def identify(*parts: Any) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8], "little") or 1


def _digests(shards: Iterable[tuple[Shard, Tensor]]) -> list[Any]:
    return [[shard.name, shard.offset, staging.digest(values, shard)] for shard, values in shards]


def _combine(digests: Iterable[list[Any]]) -> int:
    totals: Counter[str] = Counter()
    for name, _, digest in {(n, tuple(at), d) for rank in digests for n, at, d in rank}:
        totals[name] += digest
    return identify(sorted((name, total % 2**64) for name, total in totals.items()))


def of_values(ranks: Ranks, moment: str, shards: Iterable[tuple[Shard, Tensor]]) -> int:
    """The same for any sharding, and any number of replicas."""
    return int(ranks.agree(moment, lambda: _digests(shards), _combine))


def _frozen_values(local_parameter: LocalParameter) -> Iterable[tuple[Shard, Tensor]]:
    local = local_of(local_parameter.parameter)
    if not isinstance(local_parameter, EncodedLocalParameter):
        if has_memory(local := local_parameter.own()) and not local.is_complex():
            yield from ((shard, staging.on_host(local, shard)) for shard in local_parameter.shards)
        return
    # Quantised weights are compared as they are stored. That matches only under one sharding.
    for shard in local_parameter.shards:
        for number, stored in enumerate(stored_tensors(local)):
            shape = (stored.numel(),)
            part = Shard(f"{shard.name}{shard.offset}/{number}", shape, (0,), shape, 0)
            yield part, staging.on_host(stored, part)


def traits(
    ranks: Ranks, moment: str, frozen: Sequence[LocalParameter], device: torch.device
) -> str:
    """What an island shows to the others when it joins."""
    shards = (pair for local_parameter in frozen for pair in _frozen_values(local_parameter))
    agreed = ranks.agree(
        moment,
        lambda: _digests(shards),
        lambda all_: {"frozen": _combine(all_), "generators": generators.fingerprints(device)},
    )
    return json.dumps(agreed)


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
