"""Hooks every optimizer's `step()`, and hands the calls that are the script's own to a `Hook`."""

import functools
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from zeroband_ext._session.process_state import ProcessState
from zeroband_ext._torch import private
from zeroband_ext.dropin import calls, modules, optimizer_state, optimizers, uncounted, uneven
from zeroband_ext.dropin.diloco_hook import DiLoCoHook
from zeroband_ext.dropin.gradient_hook import GradientHook
from zeroband_ext.dropin.hook import Arguments, Hook

_hook: Hook[Any] | None = None


def install(process: ProcessState) -> None:
    global _hook
    _register()
    diloco = process.session.settings.mode == "diloco"
    hook = _hook = DiLoCoHook(process) if diloco else GradientHook(process)
    watch = uncounted.install(process, hook)
    uneven.install(_active)
    modules.install()

    def review() -> None:
        hook.review()
        watch.review()

    process.start, process.review = hook.start_now, review


@functools.cache
def _register() -> None:
    optimizers.install()
    register_optimizer_step_pre_hook(_before_step)
    handle = register_optimizer_step_post_hook(_after_step)
    handle.hooks_dict_ref().move_to_end(handle.id, last=False)  # type: ignore[union-attr]


def _active() -> Hook[Any] | None:
    return _hook if _hook and not (_hook.process.explicit or _hook.process.ended) else None


def _go_first(optimizer: Optimizer) -> None:
    """An optimizer's own hooks run before global ones, and must see the weights after a round."""
    hooks = private.step_post_hooks(optimizer)
    if hooks and next(iter(hooks.values())) is not _after_own_step:
        ours = next((key for key, each in hooks.items() if each is _after_own_step), None)
        key = optimizer.register_step_post_hook(_after_own_step).id if ours is None else ours
        hooks.move_to_end(key, last=False)


@private.disable_dynamo
def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> Arguments | None:
    if (hook := _active()) is None:
        return None
    if not hook.process.session.in_this_process:
        raise RuntimeError(
            "optimizer.step() was called in a forked child, which has no part in the run. Train in "
            "the process that called init_process_group, or make each worker a rank of its own"
        )
    nested, progress = calls.callers()
    if nested:
        hook.see_nested(optimizer)
        return None
    calls.refuse_graph_capture()
    _go_first(optimizer)
    hook.follow(progress)
    uneven.before_step(hook)
    hook.stepping = id(optimizer)
    return hook.before(optimizer, args, kwargs)


def _finish_step(optimizer: Optimizer) -> None:
    if hook := _active():
        optimizer_state.note_step(optimizer)
        if hook.stepping == id(optimizer) and not calls.is_nested():
            hook.stepping = None
            hook.after(optimizer)


@private.disable_dynamo
def _after_own_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    _finish_step(optimizer)


@private.disable_dynamo
def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    _finish_step(optimizer)
