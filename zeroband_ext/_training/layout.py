"""Merges what each rank holds into the island's layout, as csrc/plan/layout.h defines it."""

import heapq
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from zeroband_ext._model.local_parameters import LocalParameter, Shard, checksum

Json = dict[str, Any]
CONDITION_MARK = "!"
PAIRED_MARK = "@rank"


@dataclass(frozen=True)
class Slot:
    """One of this rank's shards, and where it lies in the anchor and momentum."""

    local_parameter: LocalParameter
    shard: Shard
    span: slice
    fragment: int
    label: str  # The parameter's name in the run.


def describe(local_parameter: LocalParameter, values: Tensor) -> list[Any]:
    """`values` are those that true replicas have in common."""
    guess = [
        local_parameter.likely_partners,
        checksum(values) if local_parameter.likely_partners else 0,
    ]
    return [
        [shard.name, shard.shape, shard.offset, shard.size, local_parameter.partners, *guess]
        for shard in local_parameter.shards
    ]


def _ties(described: Sequence[list[Any]]) -> dict[str, dict[int, list[int]]]:
    """For each name, the ranks that hold it, each with the ranks that hold the same tensor."""
    checksums: dict[tuple[Any, ...], int] = {}
    unequal = {
        name
        for shards in described
        for name, _, offset, *_, own in shards
        if checksums.setdefault((name, *offset), own) != own
    }
    ties: dict[str, dict[int, list[int]]] = defaultdict(dict)
    for rank, shards in enumerate(described):
        for name, *_, partners, likely, _ in shards:
            ties[name][rank] = partners if name in unequal else partners + likely
    return ties


def _families(ties: dict[int, list[int]]) -> dict[int, int]:
    """For each rank, the first of all the ranks that it is tied to, directly or not."""
    parent: dict[int, int] = {}

    def first_of(rank: int) -> int:
        while parent.setdefault(rank, rank) != rank:
            rank = parent[rank]
        return rank

    for rank, partners in ties.items():
        for partner in partners:
            lower, higher = sorted((first_of(rank), first_of(partner)))
            parent[higher] = lower
    return {rank: first_of(rank) for rank in ties}


def balance(volumes: Sequence[int], fragments: int) -> list[int]:
    """Gives each parameter, the largest first, to the fragment that has the least so far."""
    loads = [(0, fragment) for fragment in range(fragments)]
    chosen = [0] * len(volumes)
    for index in sorted(range(len(volumes)), key=lambda index: -volumes[index]):
        load, chosen[index] = loads[0]
        heapq.heapreplace(loads, (load + volumes[index], chosen[index]))
    return chosen


def merge(described: Sequence[list[Any]], fragments: int, conditions: Sequence[str]) -> Json:
    """`conditions` say in words what else islands must have in common to train together."""
    families = {name: _families(tied) for name, tied in _ties(described).items()}
    # Where unrelated ranks hold a tensor of one name, each is a parameter of its own.
    paired = {name for name, firsts in families.items() if len(set(firsts.values())) > 1}
    known = {CONDITION_MARK + condition: ("", [0]) for condition in conditions}
    holders: dict[str, dict[Any, list[int]]] = defaultdict(lambda: defaultdict(list))
    for rank, shards in enumerate(described):
        for name, shape, offset, size, *_ in shards:
            label = f"{name}{PAIRED_MARK}{families[name][rank]}" if name in paired else name
            if known.setdefault(label, (name, shape))[1] != shape:
                raise ValueError(f"the ranks of this island disagree on the shape of {name}")
            holders[label][tuple(offset), tuple(size)].append(rank)
    if not holders:
        raise ValueError("there is nothing to share: no optimizer has a parameter that trains")
    if len(holders) < fragments:
        raise ValueError(
            f"ZEROBAND_FRAGMENTS is {fragments}, and only {len(holders)} parameters are trained"
        )
    labels = sorted(known)
    chosen = balance([math.prod(known[label][1]) for label in labels], fragments)
    groups: dict[tuple[int, ...], int] = {}
    shards = [
        {
            "parameter": index,
            "box": {"offset": offset, "size": size},
            "group": groups.setdefault(tuple(ranks), len(groups)),
        }
        for index, label in enumerate(labels)
        for (offset, size), ranks in sorted(holders[label].items())
    ]
    return {
        "model": [
            {"name": label, "shape": known[label][1], "fragment": fragment}
            for label, fragment in zip(labels, chosen, strict=True)
        ],
        "layout": {"ranks": len(described), "groups": list(groups), "shards": shards},
        "names": [known[label][0] for label in labels],
    }


def shapes_in(model: Sequence[Json]) -> dict[str, list[int]]:
    """By the names that a rank knows the parameters by."""
    return {
        each["name"].partition(PAIRED_MARK)[0]: each["shape"]
        for each in model
        if not each["name"].startswith(CONDITION_MARK)
    }


def slots_of(merged: Json, local_parameters: Sequence[LocalParameter], rank: int) -> list[Slot]:
    own = {
        (shard.name, shard.offset): (local_parameter, shard)
        for local_parameter in local_parameters
        for shard in local_parameter.shards
    }
    member = [rank in group for group in merged["layout"]["groups"]]
    slots, start = [], 0
    for listed in merged["layout"]["shards"]:
        if member[listed["group"]]:
            index = listed["parameter"]
            local_parameter, shard = own[merged["names"][index], tuple(listed["box"]["offset"])]
            span = slice(start, start := start + shard.count)
            parameter = merged["model"][index]
            slots.append(
                Slot(local_parameter, shard, span, parameter["fragment"], parameter["name"])
            )
    return slots
