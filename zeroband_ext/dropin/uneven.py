"""DDP's `join()`: a rank that has run out of inputs takes no steps, so it cannot be in a round.

Steps are counted as usual while all ranks take them. The rest are counted together at the end of
the context, where torch has made the ranks' weights equal again.
"""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from zeroband_ext._torch import compat
from zeroband_ext._torch.patching import Function
from zeroband_ext._training.diloco import DiLoCoTrainer
from zeroband_ext.dropin.hook import Hook

_active: Callable[[], Hook[Any] | None]
# torch's count of the ranks that take the current step, and how many there are.
_active_ranks: tuple[Any, int] | None = None


def install(active: Callable[[], Hook[Any] | None]) -> None:
    global _active
    _active = active
    compat.install(
        "uneven_inputs",
        {"notify_join_context": _notify, "__exit__": _exit},
        {f"{compat.JOIN}.__enter__": None},
    )


def _notify(original: Function, joinable: Any) -> Any:
    global _active_ranks
    work = original(joinable)
    if work is not None:
        _active_ranks = work, dist.get_world_size(joinable.join_process_group)
    return work


def before_step(hook: Hook[Any]) -> None:
    global _active_ranks
    if _active_ranks is not None:
        (work, size), _active_ranks = _active_ranks, None
        if hook.uneven_steps is None and work.get_future().wait()[0].item() < size:
            hook.uneven_steps = 0


def _exit(original: Function, join: Any, kind: Any, *args: Any) -> Any:
    global _active_ranks
    hook, _active_ranks = _active(), None
    steps = hook.uneven_steps if hook else None
    if hook is not None:
        hook.uneven_steps = None
    result = original(join, kind, *args)
    if hook is not None and kind is None and isinstance(trainer := hook.trainer, DiLoCoTrainer):
        if most := hook.process.session.ranks.agree("the end of join()", lambda: steps or 0, max):
            trainer.step(most)
        trainer.rewrites.accept()
    return result
