"""Lets a stager of `dcp.async_save` use the same pinned memory for the outer state at each save.

A stager keeps its copy of a storage for as long as that storage lives. The outer state in a
`state_dict()` is a new copy each time, so it would allocate and pin that much again at every save.
"""

import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, UntypedStorage

from zeroband_ext._model.local_parameters import is_wrapper, local_of
from zeroband_ext._torch import compat, private
from zeroband_ext._torch.patching import Function
from zeroband_ext._training import record


class _Staged(NamedTuple):
    memory: UntypedStorage
    source: "weakref.ref[UntypedStorage]"
    result: "weakref.ref[Tensor]"

    @property
    def is_free(self) -> bool:
        """The script may still hold the source, and an earlier save may still write the result."""
        return self.source() is None and self.result() is None


def install() -> None:
    compat.install("stager", {"stage": _stage})


def _arrays_in(state: Any) -> Iterator[Tensor]:
    if isinstance(state, list | tuple):
        for value in state:
            yield from _arrays_in(value)
    elif isinstance(state, Mapping):
        for key, value in state.items():
            if not isinstance(value, Tensor):
                yield from _arrays_in(value)
            elif (
                isinstance(key, str)
                and key.endswith(record.ARRAYS)
                and not is_wrapper(local_of(value))
            ):
                yield value


def _stage(original: Function, stager: Any, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
    sources = [local_of(each).untyped_storage() for each in _arrays_in(state_dict)]
    if not sources:
        return original(stager, state_dict, *args, **kwargs)
    # The list lies in the stager's own table, under our class, so that `close()` frees it too.
    copies = private.staged_copies(stager)
    earlier: list[_Staged] = copies.get(_Staged, [])
    free = defaultdict(list)
    for staged in earlier:
        if staged.is_free:
            free[staged.memory.nbytes()].append(staged.memory)
    for source in sources:
        if source not in copies and free[source.nbytes()]:
            copies[source] = free[source.nbytes()].pop()
    copies[_Staged] = []
    result = original(stager, state_dict, *args, **kwargs)
    latest = {
        id(source): _Staged(copies[source], weakref.ref(source), weakref.ref(array))
        for source, array in zip(sources, _arrays_in(result), strict=True)
        if source in copies
    }
    copies[_Staged] = list(latest.values())
    return result
