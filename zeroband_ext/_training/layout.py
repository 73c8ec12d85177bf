"""Merges what each rank holds into the island's layout, as csrc/layout/layout.h defines it."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from zeroband_ext import _core
from zeroband_ext._model.grids import Extents
from zeroband_ext._model.local_parameters import LocalParameter, Shard, checksum
from zeroband_ext._session.ranks import Ranks
from zeroband_ext._training import census, replicas, rules
from zeroband_ext._training.census import Census, Held, Spread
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


def merge(
    found: Census,
    unequal: Collection[str],
    fragments: int,
    generation: int,
    may_be_empty: bool = False,
) -> Json:
    """The model and the layout of an `Offer`. Likely partners differ in the `unequal` names."""
    known: dict[str, tuple[Extents, Spread, bool]] = {}
    for name, spreads in found.tensors.items():
        families = census.families_of(spreads, guess=name not in unequal)
        # Where unrelated ranks hold a tensor of one name, each is a parameter of its own.
        paired = len({first for first, *_ in families}) > 1
        for first, shape, spread in families:
            label = f"{name}{PAIRED_SUFFIX}{first}" if paired else name
            if label in known:
                raise ValueError(f"the ranks of this island disagree on the shape of {name}")
            known[label] = shape, spread, paired
    if not known:
        raise ValueError("there is nothing to share: no optimizer has a parameter that trains")
    if len(known) < fragments and not may_be_empty:
        raise ValueError(
            f"ZEROBAND_FRAGMENTS is {fragments}, and only {len(known)} parameters are trained"
        )
    labels = sorted(known)
    chosen = _core.assign_fragments([math.prod(known[label][0]) for label in labels], fragments)
    parameters = [
        {"name": label, "shape": known[label][0], "fragment": fragment, "paired": known[label][2]}
        for label, fragment in zip(labels, chosen, strict=True)
    ]
    return {
        "model": {"parameters": parameters, "generation": generation},
        "layout": rules.layout_of(found.ranks, (known[label][:2] for label in labels)),
    }


def agree(
    ranks: Ranks,
    local_parameters: Sequence[LocalParameter],
    start: Callable[[LocalParameter], Tensor],
    fragments: int,
    generation: int,
    may_be_empty: bool = False,
) -> Json:
    """`start` gives the values that true replicas have in common. Fragments `may_be_empty`."""
    held = [Held(s, p.partners, p.likely_partners) for p in local_parameters for s in p.shards]

    def merged_with(unequal: Collection[str] | None) -> Json | None:
        def decide(described: list[list[Any]]) -> Json | None:
            found = Census(described)
            if found.has_likely_partners and unequal is None:
                return None
            return merge(found, unequal or (), fragments, generation, may_be_empty)

        merged: Json | None = ranks.agree_in_parts(MOMENT, lambda: census.describe(held), decide)
        return merged

    def checksums() -> list[tuple[Shard, replicas.Group, int]]:
        numbers: list[int] = []
        for each in local_parameters:
            numbers += [checksum(start(each)) if each.likely_partners else 0] * len(each.shards)
        return list(zip((each.shard for each in held), groups, numbers, strict=True))

    if (merged := merged_with(None)) is None:
        groups = replicas.find_groups(ranks, MOMENT, lambda: held)
        merged = merged_with(replicas.compare(ranks, MOMENT, checksums).differing)
    assert merged is not None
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
