"""DataLoader: the seed of its workers, and which of its streams are trained on."""

import gc
import re
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
from torch import nn
from torch.utils.data import IterableDataset

from zeroband_ext._session import data_plan, process_state
from zeroband_ext._torch import compat, private
from zeroband_ext._torch.patching import Function, wrap

# A stream inside the script's own data set, inside Accelerate's.
WRAPPER_DEPTH = 3
HELD_OUT_SPLIT = re.compile(r"val|test|dev", re.IGNORECASE)
TRAINED_ON = "_zeroband_trained_on"


def install() -> None:
    guards = {"torch.utils.data:DataLoader.__iter__": _needs_patch}
    compat.install("loaders", {"__init__": _begin_epoch}, guards)


def patch_trainer(module: ModuleType) -> None:
    wrap(module.Trainer, "get_train_dataloader", _get_train_dataloader)


def _needs_patch(loader: Any) -> bool:
    return loader.num_workers > 0 or isinstance(loader.dataset, IterableDataset)


def _get_train_dataloader(original: Function, *args: Any, **kwargs: Any) -> Any:
    loader = original(*args, **kwargs)
    for stream in _streams_in(getattr(loader, "dataset", None)):
        setattr(stream, TRAINED_ON, True)
    return loader


def _begin_epoch(original: Function, iterator: Any, loader: Any) -> None:
    """Runs before any worker has started."""
    original(iterator, loader)
    if process_state.current is None:
        return
    plan = data_plan.current()
    private.reseed_workers(iterator, plan.seed)
    if plan.islands == 1 and not plan.part:
        return
    for stream in _streams_in(loader.dataset):
        if getattr(stream, TRAINED_ON, False) or _looks_trained_on(stream):
            from zeroband_ext.dropin.data import streams  # It imports `datasets`.

            setattr(stream, TRAINED_ON, True)
            streams.vary(stream, plan)


def _streams_in(dataset: Any, depth: int = WRAPPER_DEPTH) -> Iterator[Any]:
    """Hugging Face's streaming data sets."""
    module = sys.modules.get("datasets.iterable_dataset")
    if module is None or not isinstance(dataset, IterableDataset):
        return
    if isinstance(dataset, module.IterableDataset):
        yield dataset
    elif depth > 1:
        for value in getattr(dataset, "__dict__", {}).values():
            for each in value if isinstance(value, list | tuple) else [value]:
                yield from _streams_in(each, depth - 1)


def _looks_trained_on(stream: Any) -> bool:
    """A stream is seldom shuffled even for training, so only signs of evaluation rule it out."""
    if not torch.is_grad_enabled() or HELD_OUT_SPLIT.search(str(stream.split)):
        return False
    # Nothing leads from a loader to the model, and this may be before the first step.
    modules = (each for each in gc.get_objects() if issubclass(type(each), nn.Module))
    modes = {
        module.training
        for module in modules
        if any(p is not None and p.requires_grad for p in private.own_parameters(module).values())
    }
    return modes != {False}
