"""Finds the ranks that hold the same boxes, and compares a number for each box among them.

A rank sends one sum for each group that it is in. Single boxes are listed only for a group whose
ranks disagree.
"""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from zeroband_ext._model.local_parameters import Shard
from zeroband_ext._session.ranks import Ranks, distinct
from zeroband_ext._training import census, rules
from zeroband_ext._training.census import Census, Held

MODULUS = 2**64


class Group(NamedTuple):
    """The ranks that hold one box of one name."""

    number: int
    ranks: Sequence[int]
    tied: bool  # They are known to be replicas. If not, each may hold a tensor of its own.


class Comparison(NamedTuple):
    total: int  # Of the distinct numbers of each box, weighted by name.
    differing: set[str]  # Names with a box whose ranks have different numbers.


def weight_of(name: str) -> int:
    """It is odd, so a change to any one number changes a weighted sum."""
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], "little") | 1


def _locate(described: Sequence[Sequence[Any]]) -> list[Any]:
    found = Census(described)
    tensors = [(name, *each) for name, shapes in found.tensors.items() for each in shapes.items()]
    return [
        [[name, shape, len(spread.families(False)) == 1] for name, shape, spread in tensors],
        rules.layout_of(found.ranks, (each[1:] for each in tensors)),
    ]


def find_groups(ranks: Ranks, moment: str, held: Callable[[], Sequence[Held]]) -> list[Group]:
    """For each shard that `held` gives. It is called once, and its errors reach every rank."""
    if ranks.size == 1:
        return [Group(0, [0], True)] * len(held())
    own: list[Held] = []

    def describe() -> list[Any]:
        own.extend(held())
        return census.describe(own)

    tensors, layout = ranks.agree_in_parts(moment, describe, _locate)
    known = {(name, tuple(shape)): (i, tied) for i, (name, shape, tied) in enumerate(tensors)}
    members = [sorted(set(group)) for group in layout["groups"]]
    listed = {
        (each["parameter"], *each["box"]["offset"], *each["box"]["size"]): each["group"]
        for each in layout["shards"]
    }

    def group_of(shard: Shard) -> Group:
        index, tied = known[shard.name, shard.shape]
        rule, cell = layout["rule_of"][index], census.cell_of(shard)
        if cell is None or rule == rules.NO_RULE:
            number = listed[(index, *shard.offset, *shard.size)]
        else:
            number = layout["grids"][layout["rules"][rule]["grid"]]["groups"][cell.number]
        return Group(number, members[number], tied)

    return [group_of(each.shard) for each in own]


def _compare_sums(shares: Sequence[list[Any]]) -> tuple[int, list[int]]:
    """The total of the groups that agree, and the others."""
    sums = defaultdict(set)
    for _, by_group in shares:
        for group, value in by_group:
            sums[group].add(value)
    agreed = sum(min(values) for values in sums.values() if len(values) == 1)
    differing = [group for group, values in sums.items() if len(values) > 1]
    return agreed + sum(parts for parts, _ in shares), differing


def _compare_boxes(shares: Sequence[list[Any]]) -> tuple[int, list[str]]:
    numbers = defaultdict(set)
    for share in distinct(shares):
        for name, offset, size, number in share:
            numbers[(name, *offset, *size)].add(number)
    total = sum(weight_of(name) * sum(values) for (name, *_), values in numbers.items())
    return total, sorted({name for (name, *_), values in numbers.items() if len(values) > 1})


def compare(
    ranks: Ranks, moment: str, numbers: Callable[[], Sequence[tuple[Shard, Group | None, int]]]
) -> Comparison:
    """A number with no group is one that no other rank has, and is only added up."""
    own: list[tuple[Shard, Group | None, int]] = []

    def sums() -> list[Any]:
        own.extend(numbers())
        by_group: dict[int | None, int] = defaultdict(int)
        for shard, group, number in own:
            by_group[group.number if group else None] += weight_of(shard.name) * number
        return [by_group.pop(None, 0) % MODULUS, [(g, s % MODULUS) for g, s in by_group.items()]]

    total, groups = ranks.agree(moment, sums, _compare_sums)
    if not (differing := set(groups)):
        return Comparison(total % MODULUS, set())
    boxes = [(s.name, s.offset, s.size, n) for s, g, n in own if g and g.number in differing]
    rest, names = ranks.agree(moment, lambda: boxes, _compare_boxes)
    return Comparison((total + rest) % MODULUS, set(names))
