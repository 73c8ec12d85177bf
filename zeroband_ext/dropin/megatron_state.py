"""The outer state in Megatron-Core's checkpoints, which drop the inner optimizer's `state`.

The distributed optimizer gathers its state to the first data-parallel rank, which writes it. The
outer state goes the same way, as whole parameters, so the number of ranks may change at a resume.
The sharded formats have no place for it, and a save in one of them says so.
"""

import functools
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

from zeroband_ext._config.log import log
from zeroband_ext._stacks.megatron import slices_of
from zeroband_ext._torch.patching import Function, wrap
from zeroband_ext._training import record
from zeroband_ext._training.record import Entry
from zeroband_ext.dropin import optimizer_state, optimizers
from zeroband_ext.dropin.after_import import after_import

PACKAGE = "megatron.core.optimizer"
GATHERED = "dp_zero_gather_scatter"  # The one sharded format that holds the gathered state.
KEY = "zeroband"


def install() -> None:
    after_import(f"{PACKAGE}.optimizer", _patch_undistributed)
    after_import(f"{PACKAGE}.distrib_optimizer", _patch_distributed)


def _patch_undistributed(module: ModuleType) -> None:
    for owner in (module.Float16OptimizerWithFloat16Params, module.FP32Optimizer):
        wrap(owner, "sharded_state_dict", _sharded_state_dict)


def _patch_distributed(module: ModuleType) -> None:
    owner = module.DistributedOptimizer
    wrap(owner, "state_dict", _without_outer_state)
    wrap(owner, "load_state_dict", _load_state_dict)
    wrap(owner, "sharded_state_dict", _sharded_state_dict)
    wrap(owner, "get_parameter_state_dp_zero", _gather)
    wrap(owner, "load_parameter_state_from_dp_zero", _scatter)


def _without_outer_state(original: Function, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    if optimizer.optimizer is None:  # A rank with nothing to train.
        return original(optimizer, *args, **kwargs)
    with optimizer_state.left_alone(optimizer.optimizer):
        return original(optimizer, *args, **kwargs)


def _load_state_dict(original: Function, optimizer: Any, state_dict: Any) -> Any:
    sharded = state_dict.get("param_state_sharding_type", GATHERED) != GATHERED
    if sharded and optimizer_state.process_with_hook():
        log.info(optimizer_state.NO_OUTER_STATE)
    return _without_outer_state(original, optimizer, state_dict)


def _sharded_state_dict(original: Function, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    result = _without_outer_state(original, optimizer, *args, **kwargs)
    process = optimizer_state.process_with_hook()
    if process and result.get("param_state_sharding_type") != GATHERED:
        _warn_of_format()
    return result


@functools.cache
def _warn_of_format() -> None:
    log.warning(
        "Megatron's sharded checkpoints cannot hold the outer state. An island that restarts from "
        "one takes that state from a live island; if there is none, the run goes on from one "
        "island's weights with fresh outer momentum. For an exact resume, save with "
        "`--ckpt-format torch`, or with `state_dict()` and `save_parameter_state()`"
    )


def _section(state: Any, number: int) -> Any:
    """A gradient buffer's part of the gathered state. Megatron ignores other keys only in here."""
    (section,) = state[number].values()
    return section


def _join(parts: list[Entry]) -> Entry:
    """Ranks hold consecutive slices of a parameter, in their order."""
    arrays = {key: torch.cat([each[key] for each in parts]) for key in parts[0]}
    return {**arrays, record.HEADER: parts[0][record.HEADER]}


def _gather(
    original: Function,
    optimizer: Any,
    use_gloo_comm: bool = True,
    empty_data: bool = False,
    return_on_all_ranks: bool = False,
) -> Any:
    state = original(optimizer, use_gloo_comm, empty_data, return_on_all_ranks)
    process = optimizer_state.process_with_hook()
    if process is None or empty_data or return_on_all_ranks:  # The last two serve sharded formats.
        return state
    group = optimizer.data_parallel_group_gloo if use_gloo_comm else optimizer.data_parallel_group
    masters = dict(slices_of(optimizer))
    for number, buffer in enumerate(optimizer.buffers):
        for position, parameter in enumerate(buffer.params):
            master = masters.get(parameter)
            own = None if master is None else optimizer_state.entry_of(process, master)
            parts: Any = None if state is None else [None] * group.size()
            dist.gather_object(own, parts, dist.get_global_rank(group, 0), group)
            if parts := list(filter(None, parts or ())):
                _section(state, number).setdefault(KEY, {})[position] = _join(parts)
    return state


def _part(entry: Entry, span: Any) -> Entry:
    arrays = {key: values[span.start : span.end].clone() for key, values in entry.items()}
    return {**arrays, record.HEADER: entry[record.HEADER]}


def _scatter(original: Function, optimizer: Any, state_dict: Any, **kwargs: Any) -> Any:
    result = original(optimizer, state_dict, **kwargs)
    if (process := optimizer_state.process_with_hook()) is None:
        return result
    group, masters = optimizer.data_parallel_group_gloo, dict(slices_of(optimizer))
    positions = {each: n for n, each in enumerate(optimizers.parameters_of(optimizer.optimizer))}
    entries = {}
    for number, buffer in enumerate(optimizer.buffers):
        saved = _section(state_dict, number).get(KEY, {}) if group.rank() == 0 else {}
        for position, parameter in enumerate(buffer.params):
            whole = [saved.get(position)]
            dist.broadcast_object_list(whole, dist.get_global_rank(group, 0), group)
            if whole[0] is not None and parameter in masters:
                span = optimizer._get_model_param_range_map(parameter)["param"]
                entries[positions[masters[parameter]]] = _part(whole[0], span)
    optimizer_state.accept(process, optimizer.optimizer, entries, has_inner=True)
    return result
