"""Gets the outer state through Distributed Checkpoint's templates and conversions."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from zeroband_ext._config.log import log
from zeroband_ext._torch import compat, private
from zeroband_ext._torch.patching import Function
from zeroband_ext._training import record
from zeroband_ext.dropin import folders, fsdp1, optimizer_state, optimizers, stager

KEYS = (record.HEADER, *record.ARRAYS)

_templates_on_one_device = False


def install() -> None:
    compat.install(
        "plain_checkpoints",
        {"create_default_local_load_plan": _plan_load},
        {f"{compat.DCP}:DefaultLoadPlanner.create_local_plan": _lacks_our_keys},
    )
    compat.install(
        "flattened_state",
        {"_unflatten_optim_state_dict": _unflatten},
        {f"{compat.OPTIMIZER}.load_state_dict": _loads_flattened},
    )
    compat.install(
        "full_state",
        {"_load_optim_state_dict": _load, "_get_optim_state_dict": _get},
        {f"{compat.OPTIMIZER}.state_dict": _loads_in_full},
    )
    fsdp1.install()
    folders.install()
    stager.install()


def _lacks_our_keys(planner: Any) -> bool:
    saved = planner.metadata.state_dict_metadata
    return any(key.endswith(KEYS) and key not in saved for key in planner.state_dict)


def _load_in_progress_has(option: str) -> bool:
    """Looks at the stack, because the script may have imported these functions long ago."""
    frame: Any = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name in ("set_state_dict", "set_optimizer_state_dict") and getattr(
            frame.f_locals.get("options"), option, False
        ):
            return optimizer_state.process_with_hook() is not None
        frame = frame.f_back
    return False


def _loads_flattened(*_: Any, **__: Any) -> bool:
    return _load_in_progress_has("flatten_optimizer_state_dict")


def _loads_in_full(optimizer: Optimizer) -> bool:
    on_host = all(each.is_cpu for each in optimizers.parameters_of(optimizer))
    return not on_host and _load_in_progress_has("full_state_dict")


def _plan_load(original: Function, state_dict: Any, metadata: Any, *args: Any, **kw: Any) -> Any:
    """A checkpoint from a plain run lacks our keys, whose templates say that they are absent."""
    missing = {
        key for key in state_dict if key.endswith(KEYS) and key not in metadata.state_dict_metadata
    }
    if any(key.endswith(record.HEADER) for key in missing):
        log.info(optimizer_state.NO_OUTER_STATE)
    present = {key: value for key, value in state_dict.items() if key not in missing}
    return original(present, metadata, *args, **kw)


@contextlib.contextmanager
def _our_keys_in(optimizer: Optimizer, keys: list[str]) -> Iterator[None]:
    parameters = [each for each in optimizers.parameters_of(optimizer) if each.requires_grad]
    absent = [each for each in parameters if each not in optimizer.state]
    for parameter in parameters:
        optimizer.state[parameter].update(dict.fromkeys(keys))
    try:
        yield
    finally:
        for parameter in parameters:
            for key in keys:
                del optimizer.state[parameter][key]
        for parameter in absent:
            del optimizer.state[parameter]


def _unflatten(original: Function, optimizer: Optimizer, flat: Any, *args: Any, **kw: Any) -> Any:
    """torch takes from a flattened state only the keys that the live optimizer has."""
    keys = [key for key in KEYS if any(name.endswith(key) for name in flat)]
    if optimizer_state.process_with_hook() is None or not keys:
        return original(optimizer, flat, *args, **kw)
    with _our_keys_in(optimizer, keys):
        return original(optimizer, flat, *args, **kw)


def _load(original: Function, *args: Any, **kwargs: Any) -> Any:
    """To load a full state, torch makes a template, which must be on a single device."""
    global _templates_on_one_device
    _templates_on_one_device = True
    try:
        return original(*args, **kwargs)
    finally:
        _templates_on_one_device = False


def _get(original: Function, *args: Any, **kwargs: Any) -> Any:
    state = original(*args, **kwargs)
    if not _templates_on_one_device or optimizer_state.process_with_hook() is None:
        return state
    tensors = (each for each in private.tree_leaves(state) if isinstance(each, torch.Tensor))
    device = next((each.device for each in tensors if each.ndim and not each.is_cpu), None)
    if device is None:
        return state
    return private.tree_map_only(
        torch.Tensor, lambda each: each.to(device) if each.ndim else each, state
    )
