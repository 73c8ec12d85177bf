"""Puts the outer state into `optimizer.state_dict()`, and takes it out again at a load.

It never enters `optimizer.state`, where torch would cast it and frameworks would move it.
"""

import contextlib
import functools
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from zeroband_ext._config.log import log
from zeroband_ext._model.local_parameters import local_of
from zeroband_ext._session import process_state
from zeroband_ext._torch.patching import Function, wrap
from zeroband_ext._training import record
from zeroband_ext._training.diloco import DiLoCoTrainer
from zeroband_ext._training.record import Entry
from zeroband_ext.dropin import optimizers

# Plain Adam cannot load an entry that has only our keys, so such entries lie apart, under this.
APART = "zeroband"
NO_OUTER_STATE = "the checkpoint has no outer state; going on from its weights, with fresh momentum"

# Outer state that awaits the first step, by position: Accelerate replaces the parameter objects.
_pending: "weakref.WeakKeyDictionary[Optimizer, dict[int, Entry]]" = weakref.WeakKeyDictionary()
# The parameters at those positions then. DeepSpeed's ZeRO-3 takes them out again between uses.
_shown: "weakref.WeakKeyDictionary[Optimizer, list[Tensor]]" = weakref.WeakKeyDictionary()
# Those whose pending entries are templates, which a load may fill in place.
_templated: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()
_stateless: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()
_left_alone: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()


def install() -> None:
    forget_loaded()
    _patch()


@functools.cache
def _patch() -> None:
    wrap(Optimizer, "state_dict", _state_dict)
    # The outermost method, because some subclasses copy the state before the base class sees it.
    optimizers.on_each(lambda each: wrap(type(each), "load_state_dict", _load_state_dict))


def process_with_hook() -> process_state.ProcessState | None:
    process = process_state.current
    return None if process is None or process.explicit else process


def note_step(optimizer: Optimizer) -> None:
    if optimizer.state or optimizer in _stateless:
        return
    if any(each.grad is not None for each in optimizers.parameters_of(optimizer)):
        _stateless.add(optimizer)


def _is_template(entry: Entry) -> bool:
    return torch.equal(entry[record.HEADER].long(), record.encode(None))


def loaded() -> dict[Tensor, Entry]:
    found: dict[Tensor, Entry] = {}
    for optimizer, entries in list(_pending.items()):
        now, then = optimizers.all_parameters_of(optimizer), _shown.get(optimizer, [])
        for position, parameter in enumerate(now if len(now) >= len(then) else then):
            if position in entries and not _is_template(entries[position]):
                found[parameter] = entries[position]
    return found


def forget_loaded() -> None:
    _pending.clear()
    _shown.clear()
    _templated.clear()


@contextlib.contextmanager
def left_alone(optimizer: Optimizer) -> Iterator[None]:
    """Meanwhile, its `state_dict()` and `load_state_dict()` know nothing of the outer state."""
    outermost = optimizer not in _left_alone
    _left_alone.add(optimizer)
    try:
        yield
    finally:
        if outermost:
            _left_alone.discard(optimizer)


def _state_dict(original: Function, optimizer: Optimizer) -> Any:
    result = original(optimizer)
    process = process_with_hook()
    if process is None or optimizer in _left_alone or not isinstance(result.get("state"), dict):
        return result
    trainer, waiting = process.trainer, loaded()
    inline = isinstance(optimizer, torch.optim.SGD) or optimizer in _stateless
    keys = (key for group in result["param_groups"] for key in group["params"])
    parameters = zip(keys, optimizers.parameters_of(optimizer), strict=True)
    for position, (key, parameter) in enumerate(parameters):
        inner = result["state"].get(key)
        if trainer is not None and parameter in trainer.local_parameters:
            if not (
                inner or trainer.local_parameters[parameter].own().numel() or _is_sharded(parameter)
            ):
                continue  # FSDP1 keeps no state on ranks that have none of a parameter.
            entry = trainer.entry(parameter)
        elif parameter in waiting:
            entry = waiting[parameter]
        elif (inner or (inline and parameter.requires_grad)) and _may_train(parameter, optimizer):
            entry = record.template(parameter, process.session.settings)
            if not _is_ours(optimizer):  # Like the inner state, it may be filled in place.
                _pending.setdefault(optimizer, {})[position] = entry
                _templated.add(optimizer)
        else:
            continue
        if inner or inline:
            result["state"][key] = {**(inner or {}), **entry}
        else:
            result.setdefault(APART, {})[key] = entry
    return result


def _may_train(parameter: Tensor, optimizer: Optimizer) -> bool:
    """Master weights need no gradient of their own. Some optimizers only hold an average."""
    return parameter.requires_grad or "lr" in optimizer.defaults


def _is_ours(optimizer: Optimizer) -> bool:
    """True once the run trains any of its parameters."""
    trainer = process_state.current.trainer if process_state.current else None
    held = optimizers.parameters_of(optimizer)
    return trainer is not None and any(each in trainer.local_parameters for each in held)


def _is_sharded(parameter: Tensor) -> bool:
    return local_of(parameter).shape != parameter.shape


def split(state: Mapping[Any, Any]) -> tuple[dict[Any, Any], dict[Any, Entry]]:
    """Separates the inner state from the outer, and leaves the argument as it is."""
    inner, outer = {}, {}
    for key, entry in state.items():
        names = [str(name) for name in entry] if isinstance(entry, Mapping) else []
        ours = {name: entry[name] for name in names if name.startswith(record.PREFIX)}
        if not ours:
            inner[key] = entry
            continue
        outer[key] = ours
        if rest := {name: value for name, value in entry.items() if name not in ours}:
            inner[key] = rest
    return inner, outer


def _load_state_dict(
    original: Function, optimizer: Optimizer, state_dict: Any, *args: Any, **kwargs: Any
) -> Any:
    process = process_state.current
    standard = isinstance(state_dict, Mapping) and {"state", "param_groups"} <= state_dict.keys()
    if process is None or optimizer in _left_alone or not standard:
        return original(optimizer, state_dict, *args, **kwargs)
    inner, outer = split(state_dict["state"])
    outer.update(state_dict.get(APART, {}))
    keys = (key for group in state_dict["param_groups"] for key in group["params"])
    entries = {
        position: {k: v.cpu() for k, v in outer[key].items() if isinstance(v, Tensor)}
        for position, key in enumerate(keys)
        if isinstance(outer.get(key, {}).get(record.HEADER), Tensor)
    }
    record.index_in(entries.values())  # Refuses an unknown format before anything is loaded.
    stripped = {key: value for key, value in state_dict.items() if key != APART}
    with left_alone(optimizer):
        result = original(optimizer, {**stripped, "state": inner}, *args, **kwargs)
    if not entries and optimizer in _templated and not _is_ours(optimizer):
        # torchtitan hands back only the keys of the live state, but has loaded our templates too.
        entries = {at: e for at, e in _pending.get(optimizer, {}).items() if not _is_template(e)}
    accept(process, optimizer, entries, has_inner=bool(inner))
    return result


def accept(
    process: process_state.ProcessState,
    optimizer: Optimizer,
    entries: dict[int, Entry],
    has_inner: bool,
) -> None:
    """Takes the outer state of a checkpoint, by the positions of the optimizer's parameters."""
    index = record.index_in(entries.values())
    if _is_ours(optimizer):
        _note_late_load(process, entries)
        return
    _templated.discard(optimizer)
    _pending[optimizer] = entries
    _shown[optimizer] = list(optimizers.parameters_of(optimizer)) if entries else []
    if index is not None and not process.session.closed:
        process.session.claim_index(index)
    elif has_inner and not entries:
        log.info(NO_OUTER_STATE)


def entry_of(process: process_state.ProcessState, parameter: Tensor) -> Entry | None:
    """For a stack that saves in a format of its own."""
    if process.trainer is not None and parameter in process.trainer.local_parameters:
        return process.trainer.entry(parameter)
    return loaded().get(parameter)


def _note_late_load(process: process_state.ProcessState, entries: dict[int, Entry]) -> None:
    assert process.trainer is not None
    if isinstance(process.trainer, DiLoCoTrainer):
        process.trainer.rewrites.optimizer_loaded()
    try:
        saved = next(
            filter(None, (record.decode(e[record.HEADER]) for e in entries.values())), None
        )
    except record.StaleError:
        saved = None
    if saved is not None and saved.id != process.trainer.schedule.version.id:
        log.warning(
            "the outer state of round %d was loaded after training began, and is not used; to "
            "roll a run back, restart it with a new ZEROBAND_RUN",
            saved.round,
        )
