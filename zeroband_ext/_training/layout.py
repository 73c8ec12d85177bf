"""Merges what each rank holds into the island's layout, as csrc/layout/layout.h defines it."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from zeroband_ext import _core
from zeroband_ext._model.local_parameters import LocalParameter, Shard, checksum
from zeroband_ext._session.ranks import Ranks
from zeroband_ext._training.selection import MOMENT

Json = dict[str, Any]
# With a rank's number, it keeps the names of paired parameters apart.
PAIRED_SUFFIX = "@rank"


@dataclass(frozen=True)
class Slot:
    """One of this rank's shards, and where it lies in the anchor and momentum."""

    local_parameter: LocalParameter
    shard: Shard
    span: slice
    fragment: int
    label: str  # The parameter's name in the run.
    replicas: Sequence[int]  # The ranks that hold the shard.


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


def merge(described: Sequence[list[Any]], fragments: int, generation: int) -> Json:
    """The model and the layout of an `Offer`."""
    families = {name: _families(tied) for name, tied in _ties(described).items()}
    # Where unrelated ranks hold a tensor of one name, each is a parameter of its own.
    paired = {name for name, firsts in families.items() if len(set(firsts.values())) > 1}
    known: dict[str, tuple[str, list[int]]] = {}
    holders: dict[str, dict[Any, list[int]]] = defaultdict(lambda: defaultdict(list))
    for rank, shards in enumerate(described):
        for name, shape, offset, size, *_ in shards:
            label = f"{name}{PAIRED_SUFFIX}{families[name][rank]}" if name in paired else name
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
    chosen = _core.assign_fragments([math.prod(known[label][1]) for label in labels], fragments)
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
    parameters = [
        {"name": label, "shape": shape, "fragment": fragment, "paired": name in paired}
        for label, (name, shape), fragment in zip(
            labels, map(known.__getitem__, labels), chosen, strict=True
        )
    ]
    return {
        "model": {"parameters": parameters, "generation": generation},
        "layout": {"ranks": len(described), "groups": list(groups), "shards": shards},
    }


def agree(
    ranks: Ranks,
    local_parameters: Sequence[LocalParameter],
    start: Callable[[LocalParameter], Tensor],
    fragments: int,
    generation: int,
) -> Json:
    """`start` gives the values that true replicas have in common."""
    merged: Json = ranks.agree(
        MOMENT,
        lambda: [shard for each in local_parameters for shard in describe(each, start(each))],
        lambda described: merge(described, fragments, generation),
    )
    return merged


def shapes_in(model: Json) -> dict[str, list[int]]:
    """By the names that a rank knows the parameters by."""
    return {_name_of(each): each["shape"] for each in model["parameters"]}


def _name_of(parameter: Json) -> str:
    label: str = parameter["name"]
    return label.rpartition(PAIRED_SUFFIX)[0] if parameter["paired"] else label


def slots_of(
    merged: Json, mode: _core.Mode, local_parameters: Sequence[LocalParameter]
) -> list[Slot]:
    """In the order of the core's shards."""
    own = {
        (shard.name, shard.offset): (local_parameter, shard)
        for local_parameter in local_parameters
        for shard in local_parameter.shards
    }
    slots = []
    for index, offset, start, group in mode.shards():
        parameter, replicas = (
            merged["model"]["parameters"][index],
            merged["layout"]["groups"][group],
        )
        local_parameter, shard = own[_name_of(parameter), tuple(offset)]
        span = slice(start, start + shard.count)
        slots.append(
            Slot(local_parameter, shard, span, parameter["fragment"], parameter["name"], replicas)
        )
    return slots
