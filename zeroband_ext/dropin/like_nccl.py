"""What the name "zeroband" stands for, and how its groups on GPUs come to act as NCCL's do.

They have Gloo beside NCCL, because the name does not say whether the model is on a GPU. torch
prefers the host for such a group, and knows NCCL by name. Each patch here undoes one such choice.
"""

import inspect
import sys
from typing import Any

import torch
import torch.distributed as dist

from zeroband_ext._config.log import log
from zeroband_ext._torch import compat, private
from zeroband_ext._torch.patching import Function

NAME = "zeroband"
MIXED = "cpu:gloo,cuda:nccl"
COMPILER_TAG = "pt2_compile_pg"


def has_nccl() -> bool:
    return dist.is_nccl_available() and torch.cuda.is_available()


def native(name: str, tag: str | None = None) -> str:
    """The backend that torch is to build for a name that has "zeroband" in it."""
    on_gpu = "nccl" if has_nccl() else "gloo"
    if name != NAME:
        return name.replace(f"cuda:{NAME}", f"cuda:{on_gpu}").replace(f":{NAME}", ":gloo")
    # torch.compile accepts only one device type in the group that it makes for itself.
    return MIXED if has_nccl() and tag != COMPILER_TAG else on_gpu


def name_of(group: Any) -> str:
    """As `get_backend` gives it to the script; empty for what is no group."""
    group = group or dist.group.WORLD
    entry = private.group_table().get(group)
    return str(entry[0]) if entry else ""


def install() -> None:
    patches: dict[str, Function] = {
        "_get_pg_default_device": _default_device,
        "barrier": _barrier,
        "get_backend": _get_backend,
        "split_group": _split_group,
    }
    if not compat.install("like_nccl", patches):
        log.warning(
            '%s. ZEROBAND_REPLACE=1 with "nccl" needs none of it', compat.explain("like_nccl")
        )


def _stands_for_nccl(group: Any) -> bool:
    """False in a script that keeps to the host, and for `global_group()`."""
    return (
        name_of(group) == NAME
        and torch.cuda.is_initialized()
        and NAME not in dist.get_backend_config(group)
    )


def _default_device(original: Function, group: Any = None) -> Any:
    """Where Distributed Checkpoint puts what it loads into meta tensors."""
    return torch.device("cuda") if _stands_for_nccl(group) else original(group)


def _barrier(original: Function, group: Any, *args: Any, **kwargs: Any) -> Any:
    """Gloo's barrier does not wait for the GPU. It stays Gloo's, as not all ranks may have one."""
    options = kwargs.get("opts")
    if _stands_for_nccl(group) and not getattr(options, "asyncOp", False):
        torch.cuda.current_stream().synchronize()
    return original(group, *args, **kwargs)


def _get_backend(original: Function, group: Any = None) -> Any:
    """torch's own code hears "nccl", and takes its paths for it. The script hears its own word."""
    asker = sys._getframe(2).f_globals.get("__name__", "")
    if asker.startswith("torch.") and _stands_for_nccl(group):
        return dist.Backend.NCCL
    return original(group)


def _split_group(original: Function, *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(original).bind(*args, **kwargs)
    given = call.arguments
    parent: Any = given.get("parent_pg") or dist.group.WORLD
    name = name_of(parent)
    if NAME not in name or not given.get("split_ranks"):
        return original(*args, **kwargs)
    if parent is dist.group.WORLD:
        return _split_by_new_groups(original, given)
    # torch compares the backend that is asked for with the parent's name.
    asked = given.get("backend")
    if asked in ("gloo", "nccl"):
        given["backend"] = "cpu:gloo" if asked == "gloo" else "cuda:nccl"
    groups = private.group_table()
    entry = groups[parent]
    groups[parent] = (dist.get_backend_config(parent), entry[1])
    try:
        child = original(*call.args, **call.kwargs)
    finally:
        groups[parent] = entry
    if child in groups:
        groups[child] = (asked or name, groups[child][1])
    return child


def _split_by_new_groups(original: Function, given: dict[str, Any]) -> Any:
    """As for a mesh's dimensions. A split of Gloo drops the timeout, and can crash the process.

    `new_group` still splits NCCL's communicator, if the default group is bound to a device.
    """
    keys = ("timeout", "pg_options", "group_desc", "backend")
    shared: dict[str, Any] = {key: given.get(key) for key in keys}
    made = [dist.new_group(list(ranks), **shared) for ranks in given["split_ranks"]]
    # What a rank that is in none of them gets depends on torch's version.
    named = "NON_GROUP_MEMBER" in inspect.unwrap(original).__code__.co_names
    outsider = dist.GroupMember.NON_GROUP_MEMBER if named else None
    return next((each for each in made if isinstance(each, dist.ProcessGroup)), outsider)
