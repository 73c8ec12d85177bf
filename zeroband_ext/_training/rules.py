"""Writes the spreads of tensors as a Layout of csrc/layout/layout.h, by rule where it can."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from zeroband_ext._model import grids
from zeroband_ext._model.grids import Cuts, Extents
from zeroband_ext._training.census import Spread

Json = dict[str, Any]
NO_RULE = -1


class _Writer:
    """Groups are numbered as the shards first use them. The order of chunks depends on that."""

    def __init__(self) -> None:
        self.groups: dict[tuple[int, ...], int] = {}
        self.grids: list[tuple[Cuts, dict[int, int]]] = []  # With the group of each cell in use.
        self.rules: dict[tuple[Extents, int], int] = {}
        self._grid_of: dict[Spread, int] = {}
        self._rule_of: dict[tuple[Extents, Spread], int] = {}
        self._similar_grids: dict[tuple[Cuts, int], list[int]] = defaultdict(list)

    def group(self, ranks: Sequence[int]) -> int:
        return self.groups.setdefault(tuple(ranks), len(self.groups))

    def rule(self, shape: Extents, spread: Spread) -> int:
        if (shape, spread) not in self._rule_of:
            self._rule_of[shape, spread] = self._new_rule(shape, spread)
        return self._rule_of[shape, spread]

    def _new_rule(self, shape: Extents, spread: Spread) -> int:
        if spread.cells is None:
            return NO_RULE
        cuts, cells = spread.cells
        if len(cells) != grids.count_shards(cuts, shape):
            return NO_RULE
        if spread not in self._grid_of:
            groups = {number: self.group(ranks) for number, ranks in cells.items()}
            self._grid_of[spread] = self._grid(cuts, groups)
        return self.rules.setdefault((shape, self._grid_of[spread]), len(self.rules))

    def _grid(self, cuts: Cuts, groups: dict[int, int]) -> int:
        """A small tensor leaves cells empty, and can still share the grid of a large one."""
        similar = self._similar_grids[cuts, groups[0]]
        for index in similar:
            known = self.grids[index][1]
            if all(known.get(number, group) == group for number, group in groups.items()):
                known.update(groups)
                return index
        similar.append(len(self.grids))
        self.grids.append((cuts, groups))
        return similar[-1]


def layout_of(ranks: int, tensors: Iterable[tuple[Extents, Spread]]) -> Json:
    writer = _Writer()
    rule_of: list[int] = []
    shards: list[Json] = []
    for index, (shape, spread) in enumerate(tensors):
        rule_of.append(writer.rule(shape, spread))
        if rule_of[-1] == NO_RULE:
            shards += (
                {"parameter": index, "box": {"offset": at, "size": size}, "group": writer.group(on)}
                for (at, size), on in spread.boxes(shape).items()
            )
    return {
        "ranks": ranks,
        "groups": list(writer.groups),
        "shards": shards,
        "grids": [
            {
                "cuts": [{"dimension": dimension, "parts": parts} for dimension, parts in cuts],
                "groups": [groups.get(cell, 0) for cell in range(math.prod(n for _, n in cuts))],
            }
            for cuts, groups in writer.grids
        ],
        "rules": [{"shape": shape, "grid": grid} for shape, grid in writer.rules],
        "rule_of": rule_of,
    }
