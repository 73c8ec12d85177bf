"""Registers the backend's name. It runs at every `import torch`, so it imports little.

torch builds the island's groups itself, from real Gloo and NCCL, and only their recorded name is
ours. A group returned by a plug-in would lose device binding, splitting and debug wrappers.
Under ZEROBAND_REPLACE not even the name is: the group is exactly the one that was asked for.
"""

import contextlib
import inspect
import os
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from zeroband_ext._config import settings as _settings
from zeroband_ext._config.log import configure, log
from zeroband_ext._options import Options
from zeroband_ext._session import process_state
from zeroband_ext._torch import compat, private
from zeroband_ext._torch.patching import Function, wrap
from zeroband_ext.dropin import children, job, like_nccl, weight_loads
from zeroband_ext.dropin.like_nccl import NAME

DEVICES = ["cpu", "cuda"]
SWITCHES = ("COORDINATOR", "ISLAND_SIZE", "DEFAULT", "REPLACE")
LONE_WARNING = """\
no DiLoCo is happening: this job is a lone island, on plain Gloo or NCCL. To turn it on:
  at every site:    ZEROBAND_COORDINATOR=host:29700 ZEROBAND_TOKEN=... torchrun ... train.py
  within one job:   ZEROBAND_ISLAND_SIZE=node torchrun ... train.py
  on this machine:  zeroband run --islands 2 train.py"""

_torchs_defaults: dict[str, str] = {}  # The backends that ZEROBAND_DEFAULT has displaced.


def register() -> None:
    patches: dict[str, Function] = {
        "_new_process_group_helper": _new_group,
        "_update_default_pg": _update_default,
        "_get_default_timeout": _default_timeout,
    }
    if not compat.install("groups", patches):
        # No plug-in either: the mere presence of one changes how torch builds other groups.
        wrap(c10d, "init_process_group", _refuse_if_wanted)
        compat.share(c10d, "init_process_group")
        return
    dist.Backend.register_backend(NAME, _refuse_bypass, extended_api=True, devices=DEVICES)
    compat.install("monitored_barrier", {"monitored_barrier": _monitored_barrier})
    if _may_be_ours():
        weight_loads.install()
    # What is wrong with these is reported by init_process_group.
    with contextlib.suppress(ValueError):
        if _settings.from_environment("default"):
            defaults = dist.Backend.default_device_backend_map
            _torchs_defaults.update({device: defaults[device] for device in DEVICES})
            defaults.update(dict.fromkeys(DEVICES, NAME))
    with contextlib.suppress(ValueError, RuntimeError):
        job.cut()


def _refuse_bypass(*_: Any) -> None:
    raise RuntimeError("zeroband groups are made by dist.init_process_group and dist.new_group")


def _refuse_if_wanted(original: Function, *args: Any, **kwargs: Any) -> Any:
    backend = str((args[0] if args else kwargs.get("backend")) or dist.Backend.UNDEFINED).lower()
    options = next((each for each in (*args, *kwargs.values()) if isinstance(each, Options)), None)
    if options or _settings.from_environment("island_size") or _chosen_name(backend, None):
        compat.require("groups")
    return original(*args, **kwargs)


def _may_be_ours(*given: Any) -> bool:
    """It depends on no argument's name or place, so that it cannot fail another backend's job."""
    return any(os.environ.get(_settings.PREFIX + name) for name in SWITCHES) or any(
        isinstance(each, Options) or (isinstance(each, str) and NAME in each) for each in given
    )


def _is_replaceable(backend: str) -> bool:
    names = (part.rpartition(":")[2].strip() for part in backend.split(","))
    return all(name in ("gloo", dist.Backend.UNDEFINED) or "nccl" in name for name in names)


def _chosen_name(backend: str, options: Options | None) -> str | None:
    """The name of a default group that is to be an island's; None for any other."""
    if NAME in backend:
        return backend
    unnamed = backend == dist.Backend.UNDEFINED
    if options is not None:
        return NAME if unnamed else backend if _replaces(backend, options) else None
    name = NAME if unnamed and _settings.from_environment("default") else backend
    wanted = name == NAME or _replaces(backend, None)
    return name if wanted and not children.is_child_of_a_rank() else None


def _replaces(backend: str, options: Options | None) -> bool:
    if not _is_replaceable(backend):
        return False
    given = _settings.parse("replace", options.replace) if options else None
    return bool(_settings.from_environment("replace") if given is None else given)


def _new_group(original: Function, *args: Any, **kwargs: Any) -> Any:
    is_default = not dist.is_initialized()
    if not _may_be_ours(*args, *kwargs.values()):
        return _build(original, is_default, args, kwargs)
    call = inspect.signature(original).bind(*args, **kwargs)
    given = call.arguments
    backend, options = str(given["backend"]), given.get("backend_options")
    ours = options if isinstance(options, Options) else None
    name = _chosen_name(backend, ours) if is_default else backend if NAME in backend else None
    if name is None:
        if is_default:
            _note_other_backend(backend, given["group_rank"], ours is not None)
            _restore_defaults()
        return _build(original, is_default, args, kwargs)
    given["backend_options"] = ours.nccl if ours else options
    if NAME in name:
        given["backend"] = dist.Backend(like_nccl.native(name, given.get("pg_tag")))
    else:
        _restore_defaults()
    settings = _prepare(name, given, ours) if is_default else None
    group, store = _build(original, is_default, call.args, call.kwargs)
    if NAME in name and isinstance(group, dist.ProcessGroup):
        private.group_table()[group] = (name, store)
    if settings is not None:
        _begin(settings, group, store)
    return group, store


def _build(original: Function, is_default: bool, args: Any, kwargs: Any) -> Any:
    made = original(*args, **kwargs)
    if is_default:
        process_state.current = None
    if isinstance(group := made[0], dist.ProcessGroup) and group in private.group_table():
        native = str(private.group_table()[group][0])
        if all(part.endswith(":gloo") for part in native.split(",")):
            # torch does this only while no plug-in is registered.
            private.default_to_gloo(group)
    return made


def _restore_defaults() -> None:
    """torch also reads this map to learn which device "nccl" or "gloo" stands for."""
    dist.Backend.default_device_backend_map.update(_torchs_defaults)


def _prepare(name: str, given: dict[str, Any], options: Options | None) -> _settings.Settings:
    """Checks what can be checked before any connection is made, and chooses the group's store."""
    from zeroband_ext.dropin import gloo_interface

    if NAME in name:
        _check_options(given["backend_options"])
    settings = _settings.resolve(options)
    configure(settings.log, given["group_rank"])
    job.check(settings)
    adds_gloo = name == NAME and like_nccl.has_nccl()
    if adds_gloo:
        like_nccl.install()
    if not settings.lone:
        compat.require("steps")
        compat.require("backward")
    if adds_gloo or not settings.lone:
        place = given["group_rank"], given["group_size"]
        given["store"] = job.fresh_view(settings, given["store"], *place)
        if NAME in name:
            gloo_interface.choose(settings, given["store"], *place, always=adds_gloo)
    return settings


def _check_options(options: Any) -> None:
    if options is not None and not private.is_backend_options(options):
        raise TypeError(
            f"pg_options must be zeroband_ext.Options or NCCL's, not {type(options).__name__}"
        )


def _begin(settings: _settings.Settings, group: dist.ProcessGroup, store: dist.Store) -> None:
    children.mark_this_rank()
    if settings.lone:
        log.warning(LONE_WARNING)
        return
    try:
        from zeroband_ext.dropin import lifecycle

        lifecycle.begin(settings, store, group.rank(), group.size())
    except BaseException:
        # Leave torch as it was, so that the script may try again.
        private.set_default_group(group)
        dist.destroy_process_group()
        raise


def _note_other_backend(backend: str, rank: int, has_options: bool) -> None:
    advice = f'the script asks for the backend "{backend}"; write backend="{NAME}"'
    if backend == dist.Backend.UNDEFINED:
        advice = f'the script names no backend; write backend="{NAME}"'
    if _is_replaceable(backend):
        advice += ", or set ZEROBAND_REPLACE=1"
    if has_options:
        raise ValueError(f"zeroband_ext.Options were given, but {advice}")
    if job.cut_here():
        raise ValueError(f"ZEROBAND_ISLAND_SIZE has cut this job into islands, but {advice}")
    if rank > 0:
        return
    if children.is_child_of_a_rank():
        children.warn_if_it_trains()
    elif os.environ.get("ZEROBAND_COORDINATOR", "").strip():
        log.warning("ZEROBAND_COORDINATOR is set, but no DiLoCo is happening: %s", advice)


def _update_default(original: Function, *args: Any, **kwargs: Any) -> None:
    original(*args, **kwargs)
    if not dist.is_initialized():
        children.unmark_this_rank()
        dist.Backend.default_device_backend_map.update(dict.fromkeys(_torchs_defaults, NAME))
        if process_state.current is not None:
            process_state.current.close()


def _default_timeout(original: Function, *args: Any, **kwargs: Any) -> Any:
    if args == (NAME,) and like_nccl.has_nccl():
        args = (dist.Backend.NCCL,)
    return original(*args, **kwargs)


def _monitored_barrier(original: Function, *args: Any, **kwargs: Any) -> Any:
    group: Any = (args[0] if args else kwargs.get("group")) or dist.group.WORLD
    if like_nccl.name_of(group) != NAME:
        return original(*args, **kwargs)
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    timeout = given.get("timeout") or dist.default_pg_timeout
    if isinstance(timeout, float):
        timeout = timedelta(seconds=timeout)
    return group.monitored_barrier(timeout, wait_all_ranks=given.get("wait_all_ranks", False))
