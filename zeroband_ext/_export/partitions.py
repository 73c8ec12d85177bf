"""Cuts the outer state of DeepSpeed's ZeRO 1 and 2 into that of each parameter.

Each rank's file has one flat partition for each parameter group. In the order of the ranks they are
the group's parameters, end to end. The checksums then show whether they have been cut rightly.
"""

import functools
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from zeroband_ext._export.outer_state import Entry
from zeroband_ext._export.saved_files import SHAPES, Key, Part, Saved
from zeroband_ext._training import record


@functools.lru_cache(maxsize=2)  # An anchor and its momentum.
def _values_of(partition: Part) -> Tensor:
    return partition.load()


def _cut(partitions: Sequence[Part], begin: int, shape: tuple[int, ...]) -> Tensor:
    end, pieces = begin + math.prod(shape), []
    for partition in partitions:
        if begin < partition.size[0] and end > 0:
            pieces.append(_values_of(partition)[max(begin, 0) : end])
        begin, end = begin - partition.size[0], end - partition.size[0]
    return torch.cat(pieces).view(shape)


def _by_rank(saved: Saved) -> list[Part]:
    return sorted(saved.parts, key=lambda part: [*map(int, re.findall("[0-9]+", part.file.name))])


def _of_group(entry: Entry, parameters: Sequence[Saved]) -> Iterator[Entry]:
    header = entry.header.clone()
    header[list(record.PARAMETER_POSITIONS)] = 0
    sizes = [math.prod(each.shape) for each in parameters]
    flat = {key: _by_rank(entry.arrays[key]) for key in (record.ANCHOR, record.MOMENTUM)}
    if sum(part.size[0] for part in flat[record.ANCHOR]) < sum(sizes):
        raise ValueError("it lacks the optimizer's file of some rank")
    for parameter, begin in zip(parameters, itertools.accumulate([0, *sizes]), strict=False):
        shape, arrays = parameter.shape, {}
        for key, parts in flat.items():
            load = functools.partial(_cut, parts, begin, shape)
            whole = Part(parts[0].file, (0,) * len(shape), shape, load)
            arrays[key] = Saved(parameter.key, shape, torch.float32, [whole])
        yield Entry(parameter.key[-1], header, arrays)


def by_parameter(entries: list[Entry], tensors: Mapping[Key, Saved]) -> list[Entry]:
    """The entries of any other checkpoint stay as they are."""
    listed = [saved for key, saved in tensors.items() if key[1:2] == (SHAPES,)]
    if not listed or not all(each.anchor and len(each.anchor.shape) == 1 for each in entries):
        return entries
    groups = {entry: [each for each in listed if each.key[2] == entry.label] for entry in entries}
    return [each for entry, group in groups.items() for each in _of_group(entry, group)] or entries
