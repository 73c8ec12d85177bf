"""The samplers of torch and torchdata that shuffle.

A sampler is never changed. torch's own code runs on a copy with another seed or fewer rows.
"""

import copy
import itertools
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

import torch

from zeroband_ext._session import data_plan
from zeroband_ext._session.data_plan import DataPlan
from zeroband_ext._torch import compat, private
from zeroband_ext._torch.patching import MARK, Function, wrap

# So many of the script's own draws seed the island's order.
SEEDING_DRAWS = 32

# Cuts a sampler's copy down to the island's part. Returns what turns its draws into the data's.
Narrow = Callable[[Any, DataPlan], Callable[[Any], Any]]


def install() -> None:
    for name, iterate, length in [
        ("RandomSampler", _iterate_random, _length),
        ("SubsetRandomSampler", _iterate_subset, _length),
        ("WeightedRandomSampler", _iterate_weighted, _length),
        ("DistributedSampler", _iterate_distributed, _length_distributed),
    ]:
        guards = {f"torch.utils.data:{name}.__init__": None}
        compat.install(name, {"__iter__": iterate, "__len__": length}, guards)


def patch_torchdata(module: ModuleType) -> None:
    # Before 0.11 it was a subclass of torch's.
    if not issubclass(module.RandomSampler, torch.utils.data.RandomSampler):
        wrap(module.RandomSampler, "__iter__", _iterate_stateful)
        wrap(module.RandomSampler, "__len__", _length)


def _can_shard(kind: type) -> bool:
    """False for a subclass whose length and draws would no longer agree."""
    if "SamplerWrapper" in kind.__name__:  # Lightning's deals out the draws of another sampler.
        return False
    for each in kind.__mro__:
        iterate = vars(each).get("__iter__")
        if hasattr(iterate, MARK):
            break
        calls_base = iterate is None or "__iter__" in iterate.__code__.co_names
        if "__len__" in vars(each) or not calls_base:
            return False
    return True


def _plan_for(sampler: Any) -> DataPlan:
    plan = data_plan.current()
    if plan.part and not (_can_shard(type(sampler)) and getattr(sampler, "shuffle", True)):
        return plan._replace(part=None)
    return plan


def _length(original: Function, sampler: Any) -> int:
    return _plan_for(sampler).length(original(sampler))


def _wrapping(rows: Sequence[int]) -> Callable[[int], int]:
    """A part that is one row short of the others repeats its first."""
    return lambda position: rows[position % len(rows)]


def _narrow_random(twin: Any, plan: DataPlan) -> Callable[[int], int]:
    size = len(twin.data_source)
    private.set_num_samples(twin, plan.length(twin.num_samples))
    twin.data_source = range(plan.length(size))
    return _wrapping(plan.rows(size))


def _narrow_subset(twin: Any, plan: DataPlan) -> Callable[[int], Any]:
    indices = twin.indices
    keys = indices.tolist() if hasattr(indices, "tolist") else indices
    # Sorted, because islands may list one subset in different orders.
    order = sorted(range(len(keys)), key=keys.__getitem__)
    row = _wrapping(plan.rows(len(keys)))
    twin.indices = range(plan.length(len(keys)))
    return lambda position: indices[order[row(position)]]


def _narrow_weighted(twin: Any, plan: DataPlan) -> Callable[[int], int]:
    rows = list(plan.rows(len(twin.weights)))
    twin.num_samples = plan.length(twin.num_samples)
    if not twin.replacement and twin.num_samples > len(rows):
        rows.append(rows[0])
    twin.weights = twin.weights[rows]
    if not twin.weights.any():
        raise ValueError(f"ZEROBAND_DATA_SHARD is {plan.part}, and that part's weights are all 0")
    return rows.__getitem__


def _draw_again(original: Function, sampler: Any, narrow: Narrow) -> Iterator[Any]:
    plan, scripted = _plan_for(sampler), original(sampler)
    if not plan.number and not plan.part:
        yield from scripted
        return
    draws = itertools.islice(scripted, SEEDING_DRAWS)
    first = [each.tolist() if hasattr(each, "tolist") else each for each in draws]
    twin = copy.copy(sampler)
    twin.generator = torch.Generator(getattr(sampler.generator, "device", "cpu"))
    # The part too: with one seed, islands would take neighbouring rows at every step.
    twin.generator.manual_seed(plan.seed(zlib.crc32(repr((first, plan.part)).encode())))
    yield from map(narrow(twin, plan), original(twin)) if plan.part else original(twin)
    deque(scripted, maxlen=0)  # Leaves the script's generator as a whole epoch would.


def _iterate_random(original: Function, sampler: Any) -> Any:
    plan = _plan_for(sampler)
    # Accelerate's has just seeded its generator for the epoch. Checkpoints rely on this order.
    if type(sampler).__name__ == "SeedableRandomSampler" and not plan.part:
        sampler.generator.manual_seed(plan.seed(sampler.generator.initial_seed()))
        return original(sampler)
    return _draw_again(original, sampler, _narrow_random)


def _iterate_subset(original: Function, sampler: Any) -> Any:
    return _draw_again(original, sampler, _narrow_subset)


def _iterate_weighted(original: Function, sampler: Any) -> Any:
    return _draw_again(original, sampler, _narrow_weighted)


def _length_distributed(original: Function, sampler: Any) -> int:
    plan = _plan_for(sampler)
    if not plan.part:
        return int(original(sampler))
    whole, rest = divmod(plan.length(len(sampler.dataset)), sampler.num_replicas)
    return int(whole + (rest > 0 and not sampler.drop_last))


def _iterate_distributed(original: Function, sampler: Any) -> Any:
    plan, twin = _plan_for(sampler), copy.copy(sampler)
    twin.seed = plan.seed(sampler.seed)
    if not plan.part:
        return original(twin)
    size = len(sampler.dataset)
    twin.num_samples = len(sampler)
    twin.total_size = twin.num_samples * twin.num_replicas
    twin.dataset = range(plan.length(size))
    return map(_wrapping(plan.rows(size)), original(twin))


class _Rotated:
    """torchdata's iterator with its draws moved along the rows. Its saved state stays as it was."""

    def __init__(self, draws: Any, row: Callable[[int], int], size: int) -> None:
        self._draws, self._row, self._size = draws, row, size
        self._offset: int | None = None

    def __iter__(self) -> "_Rotated":
        return self

    def __next__(self) -> int:
        if self._offset is None:
            self._offset = data_plan.current().offset(self._size)
        return self._row((next(self._draws) + self._offset) % self._size)

    def state_dict(self) -> Any:
        return self._draws.state_dict()

    def load_state_dict(self, state_dict: Any) -> None:
        self._draws.load_state_dict(state_dict)


def _iterate_stateful(original: Function, sampler: Any) -> _Rotated:
    twin = copy.copy(sampler)  # It shares the generator, whose state torchdata saves.
    row = _narrow_random(twin, _plan_for(sampler))
    return _Rotated(original(twin), row, len(twin.data_source))
