"""Evidence that the script has loaded weights, by which a run chooses its first ones.

Islands run one script, so one with more evidence has found a file that the others lack. The calls
that load are counted. A script can also copy from any file by hand, so the values are looked at
too: fresh weights still begin as `torch.nn.init` drew them.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zeroband_ext._model.local_parameters import (
    PLAIN,
    LocalParameter,
    Shard,
    has_memory,
    local_of,
)
from zeroband_ext._session.ranks import distinct

FIRST_VALUES = 4
MAX_MODELS = 2**15 - 1

_models = 0
_read_a_file = False
_drawn: set[tuple[float, ...]] = set()


class Evidence(NamedTuple):
    """The strongest first."""

    rewritten: bool = False  # Most of the matrices are not as they were drawn.
    models: int = 0
    read_a_file: bool = False  # It may have held only data.

    @property
    def score(self) -> int:
        return self.rewritten << 16 | min(self.models, MAX_MODELS) << 1 | self.read_a_file


def note_model() -> None:
    global _models
    _models += 1


def note_file() -> None:
    global _read_a_file
    _read_a_file = True


def _first_values(local: Tensor, start: int = 0) -> Tensor | None:
    readable = type(local) in PLAIN and has_memory(local) and local.is_floating_point()
    return local.reshape(-1)[start : start + FIRST_VALUES] if readable else None


def note_drawn(tensor: Tensor) -> None:
    """Known by value, they stay known when the model is copied, moved, cast or sharded."""
    if torch.compiler.is_compiling():
        return
    if (values := _first_values(local_of(tensor))) is not None:
        for dtype in (values.dtype, torch.bfloat16, torch.float16):
            _drawn.add(tuple(values.to(dtype).tolist()))


def _begins_a_matrix(shard: Shard) -> bool:
    in_order = shard.size[-1] >= FIRST_VALUES or shard.size[1:] == shard.shape[1:]
    at_start = len(shard.shape) > 1 and not any(shard.offset)
    return at_start and in_order and shard.count >= FIRST_VALUES


def on_this_rank(local_parameters: Iterable[LocalParameter]) -> list[Any]:
    """For `combine`."""
    fresh = {}
    for each in local_parameters:
        for shard in each.shards:
            if _begins_a_matrix(shard):
                values = _first_values(each.own(), shard.start)
                # A constant says nothing: adapters and some heads begin as zeros.
                if values is not None and len(set(first := tuple(values.tolist()))) > 1:
                    fresh[shard.name] = first in _drawn
    return [fresh, _models, _read_a_file]


def combine(ranks: Sequence[list[Any]]) -> Evidence:
    """One rank may have drawn or loaded weights for all."""
    seen, models, files = zip(*distinct(ranks), strict=True)
    names = {name for each in seen for name in each}
    fresh = {name for each in seen for name in each if each[name]}
    return Evidence(2 * len(fresh) < len(names), max(models), any(files))
