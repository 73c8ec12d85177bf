"""Keeps track of the process's optimizers, in the order in which they were made."""

import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from zeroband_ext._model.models import live_instances
from zeroband_ext._torch.patching import Function, wrap

# With its list of groups: DeepSpeed shows an optimizer one group at a time, in a list of its own.
_made: "weakref.WeakKeyDictionary[Optimizer, list[Any]]" = weakref.WeakKeyDictionary()
_listeners: list[Callable[[Optimizer], None]] = []


@functools.cache
def install() -> None:
    wrap(Optimizer, "__init__", _construct)
    for optimizer in live_instances(Optimizer):
        if "param_groups" in vars(optimizer):  # Not a wrapper, such as Accelerate's.
            note(optimizer)


def _construct(original: Function, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
    original(optimizer, *args, **kwargs)
    _made.pop(optimizer, None)
    note(optimizer)


def note(optimizer: Optimizer) -> None:
    if optimizer in _made:
        return
    _made[optimizer] = optimizer.param_groups
    for listener in _listeners:
        listener(optimizer)


def on_each(listener: Callable[[Optimizer], None]) -> None:
    _listeners.append(listener)
    for optimizer in live():
        listener(optimizer)


def live() -> list[Optimizer]:
    return list(_made)


def parameters_of(optimizer: Optimizer) -> Iterator[Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def all_parameters_of(optimizer: Optimizer) -> list[Tensor]:
    """With those of the groups that it does not show at the moment."""
    groups = max(optimizer.param_groups, _made.get(optimizer, []), key=len)
    return [parameter for group in groups for parameter in group["params"]]


def all_parameters() -> list[Tensor]:
    return list(dict.fromkeys(p for optimizer in live() for p in all_parameters_of(optimizer)))
