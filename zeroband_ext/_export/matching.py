"""Finds the model's state dict in a checkpoint, and the anchor that belongs to each of its tensors.

An optimizer's state dict may name its parameters. If it only numbers them, the header's checksum of
the weights tells them apart. A shard has none, and then the anchor's nearness to the weights must.
"""

import functools
import hashlib
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from torch import Tensor

from zeroband_ext._export.outer_state import Entry
from zeroband_ext._export.saved_files import Key, Saved
from zeroband_ext._export.tensors import bytes_of
from zeroband_ext._model import models
from zeroband_ext._model.local_parameters import checksum
from zeroband_ext._training import record

USUAL_KEYS = ("model", "state_dict", "model_state_dict", "module")
SAMPLED_VALUES = 4096
# Any other tensor must be this many times as far from an anchor as its own weights are.
MARGIN = 2

StateDict = dict[str, Saved]


def _without_wrappers(names: Sequence[str]) -> list[str]:
    names = list(map(models.join, names))
    while names and all(name.startswith("module.") for name in names):
        names = [name.removeprefix("module.") for name in names]
    return names


def state_dicts_in(tensors: Mapping[Key, Saved]) -> dict[Key, StateDict]:
    """Every dict that may be a model's, the likeliest first."""
    found: dict[Key, list[Saved]] = defaultdict(list)
    for key, saved in tensors.items():
        found[key[:-1]].append(saved)

    def may_be_model(key: Key, held: list[Saved]) -> bool:
        names = [each.key[-1] for each in held]
        of_optimizer = key[-2:-1] == ("state",) and key[-1] not in USUAL_KEYS
        of_optimizer |= any(record.PREFIX in name for name in names)
        of_optimizer |= all(name.startswith(("state.", "param_groups.")) for name in names)
        # ZeRO-3 saves an empty tensor in each parameter's place.
        sizes = [
            math.prod(each.shape) for each in held if each.dtype.is_floating_point and each.shape
        ]
        has_weights = 2 * sizes.count(0) < len(sizes)
        return has_weights and not of_optimizer and not all(map(str.isdecimal, names))

    def merit(key: Key) -> tuple[bool, int]:
        return key[-1] not in USUAL_KEYS, -sum(math.prod(each.shape) for each in found[key])

    keys = sorted(
        (key for key, held in found.items() if key and may_be_model(key, held)), key=merit
    )
    names = {key: _without_wrappers([each.key[-1] for each in found[key]]) for key in keys}
    return {key: dict(zip(names[key], found[key], strict=True)) for key in keys}


@functools.cache
def _seal(saved: Saved) -> int:
    return checksum(saved.load())


@functools.cache
def _identity(saved: Saved) -> bytes:
    """Equal for the names of a tied parameter."""
    values = saved.load()
    return hashlib.sha256(bytes_of(values)).digest()


@functools.cache
def _sample(saved: Saved) -> Tensor:
    values = saved.load().reshape(-1)
    return values[:: max(len(values) // SAMPLED_VALUES, 1) | 1].double().clone()


class Matcher:
    def __init__(self, state_dict: StateDict) -> None:
        self._named = state_dict
        self._by_shape: dict[tuple[int, ...], list[Saved]] = defaultdict(list)
        self._by_size: dict[int, list[Saved]] = defaultdict(list)
        for saved in state_dict.values():
            if saved.dtype.is_floating_point:
                self._by_shape[saved.shape].append(saved)
                self._by_size[math.prod(saved.shape)].append(saved)

    def _alike(self, anchor: Saved | None) -> list[Saved]:
        if anchor is None:
            return list(self._named.values())
        # Megatron-Core keeps each parameter's state flattened.
        is_flat = len(anchor.shape) == 1
        return self._by_size[anchor.shape[0]] if is_flat else self._by_shape[anchor.shape]

    def candidates(self, entry: Entry) -> list[Saved]:
        alike = self._alike(entry.anchor)
        label = models.join(entry.label)
        named = self._named.get(label) or self._named.get(label.removeprefix("module."))
        if entry.is_named and named in alike and (entry.anchor or not entry.seal):
            return [named]
        if entry.seal:
            return [each for each in alike if _seal(each) == entry.seal]
        return [] if entry.is_named else alike

    def anchors(self, entries: Sequence[Entry]) -> dict[Saved, Saved]:
        """By the tensor that each replaces."""
        chosen: dict[Saved, Saved] = {}
        unsure = []
        for entry in entries:
            assert entry.anchor is not None
            candidates = self.candidates(entry)
            if len(candidates) > 1 and not entry.seal:
                nearest, is_clear = self._nearest(entry.anchor, candidates)
                candidates = [each for each in candidates if _identity(each) == _identity(nearest)]
                unsure += [] if is_clear else [entry]
            free = next((each for each in candidates if each not in chosen), None)
            if free is None:
                raise _ambiguous(entry)
            chosen[free] = entry.anchor
        self._add_tied(chosen)
        # With no tensor of that shape left over, each anchor's nearest is evidence enough.
        for entry in unsure:
            if any(each not in chosen for each in self.candidates(entry)):
                raise _ambiguous(entry)
        return chosen

    @staticmethod
    def _nearest(anchor: Saved, candidates: Sequence[Saved]) -> tuple[Saved, bool]:
        distances = {each: float((_sample(each) - _sample(anchor)).norm()) for each in candidates}
        nearest = min(distances, key=distances.__getitem__)
        others = (d for each, d in distances.items() if _identity(each) != _identity(nearest))
        return nearest, min(others, default=math.inf) > MARGIN * distances[nearest]

    def _add_tied(self, chosen: dict[Saved, Saved]) -> None:
        for alike in self._by_shape.values():
            if left := [each for each in alike if each not in chosen]:
                anchors = {_identity(each): chosen[each] for each in alike if each in chosen}
                tied = (each for each in left if anchors and _identity(each) in anchors)
                chosen |= {each: anchors[_identity(each)] for each in tied}


def _ambiguous(entry: Entry) -> ValueError:
    return ValueError(
        f"it lacks the name of {entry}, which several of the model's tensors may be. Save the "
        "optimizer with torch.distributed.checkpoint.state_dict.get_state_dict, or export the "
        "live run"
    )
