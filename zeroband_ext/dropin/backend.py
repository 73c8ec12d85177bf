"""Registers the backend's name. It runs at every `import torch`, so it imports little.

torch builds the island's groups itself, from real Gloo and NCCL, and only their recorded name is
ours. A group returned by a plug-in would lose device binding, splitting and debug wrappers.
"""

import contextlib
import inspect
import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from zeroband_ext import _log, _process, _settings
from zeroband_ext._options import Options
from zeroband_ext.dropin import job
from zeroband_ext.dropin.patching import Function, wrap

NAME = "zeroband"
DEVICES = ["cpu", "cuda"]
LONE_WARNING = """\
no DiLoCo is happening: this job is a lone island, on plain Gloo or NCCL. To turn it on:
  at every site:    ZEROBAND_COORDINATOR=host:29700 ZEROBAND_TOKEN=... torchrun ... train.py
  within one job:   ZEROBAND_ISLAND_SIZE=node torchrun ... train.py
  on this machine:  zeroband run --islands 2 train.py"""


def register() -> None:
    dist.Backend.register_backend(NAME, _refuse_bypass, extended_api=True, devices=DEVICES)
    wrap(c10d, "_new_process_group_helper", _new_group)
    wrap(c10d, "_update_default_pg", _update_default)
    wrap(c10d, "_get_default_timeout", _default_timeout)
    for module in (c10d, dist):
        wrap(module, "monitored_barrier", _monitored_barrier)
    # A bad value is reported by init_process_group.
    with contextlib.suppress(ValueError):
        if _settings.from_environment("default"):
            dist.Backend.default_device_backend_map.update(dict.fromkeys(DEVICES, NAME))
    with contextlib.suppress(ValueError):
        job.cut()


def _refuse_bypass(*_: Any) -> None:
    raise RuntimeError("zeroband groups are made by dist.init_process_group and dist.new_group")


def _has_nccl() -> bool:
    return dist.is_nccl_available() and torch.cuda.is_available()


def _native(backend: str) -> str:
    if backend == NAME:
        return "cpu:gloo,cuda:nccl" if _has_nccl() else "gloo"
    on_gpu = "nccl" if _has_nccl() else "gloo"
    return backend.replace(f"cuda:{NAME}", f"cuda:{on_gpu}").replace(f":{NAME}", ":gloo")


def _new_group(original: Function, *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(original).bind(*args, **kwargs)
    given = call.arguments
    backend, options = str(given["backend"]), given.get("backend_options")
    is_default = not given["global_ranks_in_group"]
    ours = isinstance(options, Options)
    if backend == dist.Backend.UNDEFINED and (ours or _settings.from_environment("default")):
        backend = NAME
    settings = None
    if NAME in backend:
        given["backend"] = dist.Backend(_native(backend))
        given["backend_options"] = options.nccl if isinstance(options, Options) else options
        if is_default:
            _check_options(options)
            settings = _settings.resolve(options if ours else None)
            job.check(settings)
            if not settings.lone:
                from zeroband_ext.dropin.lifecycle import fresh_view

                place = given["group_rank"], given["group_size"]
                given["store"] = fresh_view(settings, given["store"], *place)
    elif is_default:
        _note_other_backend(backend, given["group_rank"], ours)
    group, store = original(*call.args, **call.kwargs)
    if not isinstance(group, dist.ProcessGroup):
        return group, store
    native = str(given["backend"])
    if ":" in native and all(part.endswith(":gloo") for part in native.split(",")):
        # torch does this only while no plug-in is registered.
        group._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
    if NAME in backend:
        c10d._world.pg_map[group] = (backend, store)
    if is_default:
        _process.presence = None
    if settings is not None:
        _begin(settings, group, store)
    return group, store


def _check_options(options: Any) -> None:
    if options is not None and not isinstance(
        options, Options | torch._C._distributed_c10d.Backend.Options
    ):
        raise TypeError(
            f"pg_options must be zeroband_ext.Options or NCCL's, not {type(options).__name__}"
        )


def _begin(settings: _settings.Settings, group: dist.ProcessGroup, store: dist.Store) -> None:
    _log.configure(settings.log, group.rank())
    if settings.lone:
        _log.log.warning(LONE_WARNING)
        return
    from zeroband_ext.dropin import lifecycle

    try:
        lifecycle.begin(settings, store, group.rank(), group.size())
    except BaseException:
        # Leave torch as it was, so that the script may try again.
        c10d._update_default_pg(group)
        c10d._world.pg_group_ranks[group] = {}
        dist.destroy_process_group()
        raise


def _note_other_backend(backend: str, rank: int, has_options: bool) -> None:
    advice = f'the script asks for the backend "{backend}"; write backend="{NAME}"'
    if backend == dist.Backend.UNDEFINED:
        advice = f'the script names no backend; set ZEROBAND_DEFAULT=1 or write backend="{NAME}"'
    if has_options:
        raise ValueError(f"zeroband_ext.Options were given, but {advice}")
    if job.cut_here():
        raise ValueError(f"ZEROBAND_ISLAND_SIZE has cut this job into islands, but {advice}")
    if os.environ.get("ZEROBAND_COORDINATOR", "").strip() and rank == 0 and not _is_helper():
        _log.log.warning("ZEROBAND_COORDINATOR is set, but no DiLoCo is happening: %s", advice)


def _is_helper() -> bool:
    """Asynchronous checkpointing makes a Gloo group in a child of an island's process."""
    return os.environ.get(job.PARENT_VARIABLE) == str(os.getppid())


def _update_default(original: Function, group: Any) -> None:
    original(group)
    if group is None and _process.presence is not None:
        _process.presence.close()


def _default_timeout(original: Function, backend: str) -> Any:
    return original(dist.Backend.NCCL if backend == NAME and _has_nccl() else backend)


def _monitored_barrier(
    original: Function, group: Any = None, timeout: Any = None, wait_all_ranks: bool = False
) -> Any:
    if c10d._rank_not_in_group(group) or dist.get_backend(group) != NAME:
        return original(group, timeout, wait_all_ranks)
    if isinstance(timeout, float):
        timeout = timedelta(seconds=timeout)
    group = group or c10d._get_default_group()
    return group.monitored_barrier(
        timeout or dist.default_pg_timeout, wait_all_ranks=wait_all_ranks
    )
