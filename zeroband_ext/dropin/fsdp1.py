"""FSDP1 converts optimizer state as if all of it had the parameter's shape and dtype."""

from typing import Any

import torch

from zeroband_ext._torch import compat
from zeroband_ext._torch.patching import Function
from zeroband_ext._training import record
from zeroband_ext.dropin import optimizer_state

CONVERSIONS = (
    "optim_state_dict",
    "optim_state_dict_to_load",
    "full_optim_state_dict",
    "sharded_optim_state_dict",
    "shard_full_optim_state_dict",
    "flatten_sharded_optim_state_dict",
    "scatter_full_optim_state_dict",
)


def install() -> None:
    compat.install(
        "fsdp1_state",
        {"_optim_state_dict": _unflatten, "_flatten_optim_state_dict": _flatten},
        {f"{compat.FSDP1}:FullyShardedDataParallel.{name}": _has_hook for name in CONVERSIONS},
    )


def _has_hook(*_: Any, **__: Any) -> bool:
    return optimizer_state.process_with_hook() is not None


def _with_headers_as(state: dict[Any, Any], tensors: bool) -> dict[Any, Any]:
    """As a tuple, a header passes through untouched. It must be equal within a flat parameter."""

    def convert(header: Any) -> Any:
        if tensors:
            return torch.tensor(header, device="cpu") if isinstance(header, tuple) else header
        numbers = header.tolist()
        for position in record.PARAMETER_POSITIONS:
            numbers[position] = 0
        return tuple(numbers)

    return {
        key: {**entry, record.HEADER: convert(entry[record.HEADER])}
        if isinstance(entry, dict) and record.HEADER in entry
        else entry
        for key, entry in state.items()
    }


def _unflatten(original: Function, **arguments: Any) -> Any:
    if optimizer_state.process_with_hook() is None:
        return original(**arguments)
    given = arguments.pop("optim_state_dict")
    inner, outer = optimizer_state.split(given["state"])
    result = original(optim_state_dict={**given, "state": inner}, **arguments)
    outer = _with_headers_as(outer, tensors=False)
    ours = original(optim_state_dict={**given, "state": outer}, **arguments)
    for name, entry in _with_headers_as(ours.get("state", {}), tensors=True).items():
        result["state"][name] = {**result["state"].get(name, {}), **entry}
    return result


def _flatten(original: Function, given: Any, *args: Any, **kwargs: Any) -> Any:
    if optimizer_state.process_with_hook() is None:
        return original(given, *args, **kwargs)
    if given and "state" in given:
        given = {**given, "state": _with_headers_as(given["state"], tensors=False)}
    result = original(given, *args, **kwargs)
    return {**result, "state": _with_headers_as(result["state"], tensors=True)}
