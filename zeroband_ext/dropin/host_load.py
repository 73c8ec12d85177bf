"""Keeps the outer state on the host when `torch.load` is told to put a checkpoint on a GPU.

`map_location` sees storages and not their keys. So a file with outer state is mapped into host
memory, and everything else in it is moved afterwards.
"""

import os
import zipfile
from typing import Any

import torch

from zeroband_ext._session import process_state
from zeroband_ext._torch import compat
from zeroband_ext._torch.patching import Function
from zeroband_ext._training import record

PLAIN_VALUES = (type(None), bool, int, float, str, bytes, torch.dtype, torch.device)


def install() -> None:
    compat.install("file_loads", {"load": _load})


def _has_outer_state(path: Any) -> bool:
    if not (isinstance(path, str | os.PathLike) and zipfile.is_zipfile(path)):
        return False
    with zipfile.ZipFile(path) as archive:
        pickles = (name for name in archive.namelist() if name.endswith("/data.pkl"))
        return any(record.HEADER.encode() in archive.read(name) for name in pickles)


def _is_plain(value: Any) -> bool:
    """Any other object may hide tensors, which would be left behind."""
    if isinstance(value, dict):
        return all(map(_is_plain, value.values()))
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    return type(value) is torch.Tensor or isinstance(value, PLAIN_VALUES)


def _move(value: Any, device: torch.device, moved: dict[Any, torch.Tensor]) -> Any:
    if isinstance(value, dict):
        for key, inner in value.items():
            ours = isinstance(inner, torch.Tensor) and str(key).startswith(record.PREFIX)
            value[key] = inner.clone() if ours else _move(inner, device, moved)
    elif isinstance(value, list | tuple):
        return type(value)(_move(inner, device, moved) for inner in value)
    elif isinstance(value, torch.Tensor):  # Tied weights stay tied.
        place = value.data_ptr(), value.dtype, value.shape, value.stride()
        if place not in moved:
            moved[place] = value.detach().to(device).requires_grad_(value.requires_grad)
        return moved[place]
    return value


def _load(original: Function, f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
    named = process_state.current is not None and isinstance(map_location, str | torch.device)
    if named and not str(map_location).startswith("cpu") and _has_outer_state(f):
        loaded = original(os.fspath(f), "cpu", *args, **{**kwargs, "mmap": True})
        if _is_plain(loaded):
            return _move(loaded, torch.device(map_location), {})
    return original(f, map_location, *args, **kwargs)
