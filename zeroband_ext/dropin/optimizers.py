"""Keeps track of the process's optimizers, in the order in which they were made."""

import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from zeroband_ext._training.models import live_instances
from zeroband_ext.dropin.patching import Function, wrap

_made: "weakref.WeakKeyDictionary[Optimizer, None]" = weakref.WeakKeyDictionary()
_listeners: list[Callable[[Optimizer], None]] = []


@functools.cache
def install() -> None:
    wrap(Optimizer, "__init__", _construct)
    for optimizer in live_instances(Optimizer):
        if "param_groups" in vars(optimizer):  # Not a wrapper, such as Accelerate's.
            note(optimizer)


def _construct(original: Function, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
    original(optimizer, *args, **kwargs)
    note(optimizer)


def note(optimizer: Optimizer) -> None:
    _made[optimizer] = None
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
