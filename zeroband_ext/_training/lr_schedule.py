"""Has an island that is behind the run's step follow the run's learning-rate schedule.

An island is behind if it joined late, restarted, or is slower than another. From then on each
call of a scheduler's `step()` is repeated, or left out, until the scheduler is at the run's step.
Nothing is patched while an island keeps pace.
"""

import math
import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from zeroband_ext._config.log import log
from zeroband_ext._session import process_state
from zeroband_ext._session.session import Json
from zeroband_ext._torch.patching import Function, wrap

if TYPE_CHECKING:
    from zeroband_ext._training.diloco import DiLoCoTrainer

# The stacks' own schedulers, by module, with the name of their count.
OTHER_SCHEDULERS = {
    "deepspeed.runtime.lr_schedules": "last_batch_iteration",
    "megatron.core.optimizer_param_scheduler": "num_steps",
}
STEPS_BEHIND_TO_WARN = 30
CHANGES_TO_WARN = 4  # Of a learning rate. It takes three to learn how a scheduler is stepped.
RECIPE = (
    "this island has taken %d steps and the run is at %d, and no scheduler makes its learning rate "
    "follow the run. Unless it does so already, compute the rate from "
    "zeroband_ext.status().global_step, or step one of torch's schedulers"
)


def _with_subclasses(kind: type) -> Iterator[type]:
    yield kind
    subclasses: list[type] = kind.__subclasses__()
    for each in subclasses:
        yield from _with_subclasses(each)


def _patch() -> None:
    kinds = [*_with_subclasses(LRScheduler)]
    for name in OTHER_SCHEDULERS.keys() & sys.modules.keys():
        defined = vars(sys.modules[name]).values()
        kinds += [each for each in defined if isinstance(each, type) and each.__module__ == name]
    for kind in kinds:
        if "step" in vars(kind) and not issubclass(kind, ReduceLROnPlateau):
            wrap(kind, "step", _step)


def _step(original: Function, scheduler: Any, *args: Any, **kwargs: Any) -> Any:
    trainer = process_state.current.trainer if process_state.current else None
    follower = getattr(trainer, "lr_schedule", None)
    # With an argument, one of torch's is told where it is.
    if follower is None or (isinstance(scheduler, LRScheduler) and (args or kwargs)):
        return original(scheduler, *args, **kwargs)
    return follower.step(scheduler, lambda: original(scheduler, *args, **kwargs))


def _count_of(scheduler: Any) -> float:
    if inner := getattr(scheduler, "_schedulers", None):
        return float(getattr(scheduler, "last_epoch", _count_of(inner[0])))
    names = ("last_epoch", *OTHER_SCHEDULERS.values())
    return float(next((getattr(scheduler, n) for n in names if hasattr(scheduler, n)), -1))


def _length_of(scheduler: Any) -> float:
    """Beyond this count it would raise, or rise again."""
    if inner := getattr(scheduler, "_schedulers", None):
        if milestones := getattr(scheduler, "_milestones", None):
            return float(milestones[-1] + _length_of(inner[-1]))
        return min(map(_length_of, inner))
    return float(getattr(scheduler, "total_steps", None) or getattr(scheduler, "T_max", math.inf))


def _groups_of(scheduler: Any) -> list[Json]:
    return list(getattr(getattr(scheduler, "optimizer", None), "param_groups", ()))


def _reads_another_clock(scheduler: Any) -> bool:
    """Composer's rates depend on its own timestamp, whatever the scheduler's count is."""
    functions = getattr(scheduler, "lr_lambdas", ())
    return any(getattr(each, "__module__", "").startswith("composer.") for each in functions)


def _is_above_its_peak(scheduler: Any) -> bool:
    """A warm-up that the script would have stopped stepping may rise without bound."""
    return hasattr(scheduler, "lr_lambdas") and any(
        group["lr"] > 1.001 * group.get("initial_lr", math.inf) for group in _groups_of(scheduler)
    )


@dataclass
class _Cadence:
    """How the script steps one scheduler."""

    own_step: int  # At the first of the latest step's calls,
    count: float  # and the scheduler's count before that.
    last: tuple[int, float] = (1, 1)  # Steps and counts from the calls before. This is the usual.
    per_step: float = 0  # Counts for each step, once two intervals have been alike.
    origin: float = 0  # The step at which the count was 0.
    follows: bool = True

    def count_at(self, step: int) -> int:
        return math.floor(self.per_step * (step - self.origin) + 1e-6)

    def observe(self, own_step: int, count: float) -> None:
        if own_step == self.own_step or self.per_step:
            return
        steps, counts = interval = own_step - self.own_step, count - self.count
        if interval == self.last and steps > 0 and counts > 0:
            self.per_step = counts / steps
            # One that is ahead of the script's count has followed the run before a checkpoint.
            self.origin = max(0, own_step - (count + counts) / self.per_step)
        self.own_step, self.count, self.last = own_step, count, interval


class ScheduleFollower:
    def __init__(self, trainer: "DiLoCoTrainer") -> None:
        self._trainer = weakref.proxy(trainer)
        self._schedule = trainer.schedule
        self._enabled = trainer.settings.tuned
        self._behind = self._stepping = self._warned = False
        self._furthest = 0  # Steps that any island's script has taken.
        self._cadences: weakref.WeakKeyDictionary[Any, _Cadence] = weakref.WeakKeyDictionary()
        self._rates: weakref.WeakKeyDictionary[Optimizer, tuple[list[float], int]] = (
            weakref.WeakKeyDictionary()
        )

    def after_round(self, outcome: Json) -> None:
        if self._enabled:
            steps = (each["own_steps"] for each in outcome["contributors"])
            self._furthest = max(self._furthest, *steps, 0)

    def after_step(self) -> None:
        schedule = self._schedule
        if self._enabled and not self._behind and schedule.global_step > schedule.steps:
            self._behind = not (schedule.pinned or schedule.finished)
            if self._behind:
                _patch()

    def _position(self) -> int:
        """Without a total, nothing shows that a schedule goes on beyond where a script has been."""
        schedule = self._schedule
        return max(schedule.steps, min(schedule.global_step, schedule.total or self._furthest))

    def _is_ours(self, scheduler: Any) -> bool:
        tensors = [each for group in _groups_of(scheduler) for each in group["params"]]
        known = self._trainer.structure.local_parameters
        return not tensors or any(each in known for each in tensors)

    def step(self, scheduler: Any, call: Callable[[], Any]) -> Any:
        """In place of a scheduler's `step()`, which `call` makes."""
        if self._stepping or not self._behind or (count := _count_of(scheduler)) < 0:
            return call()  # It is within another, or is being made.
        own_step = self._schedule.steps
        if (cadence := self._cadences.get(scheduler)) is None:
            follows = self._is_ours(scheduler) and not _reads_another_clock(scheduler)
            cadence = self._cadences[scheduler] = _Cadence(own_step, count, follows=follows)
        known = cadence.per_step
        cadence.observe(own_step, count)
        if cadence.per_step and not known and cadence.follows:
            log.info("this island's %s follows the run's steps from now", type(scheduler).__name__)
        try:
            self._stepping = True
            return self._bring(scheduler, cadence, call) if cadence.per_step else call()
        finally:
            self._stepping = False

    def _bring(self, scheduler: Any, cadence: _Cadence, call: Callable[[], Any]) -> None:
        while True:
            own, count = cadence.count_at(self._schedule.steps), _count_of(scheduler)
            of_run = min(cadence.count_at(self._position()), _length_of(scheduler))
            if count >= max(own, of_run if cadence.follows else own):
                return
            call()
            if _count_of(scheduler) <= count:
                return
            cadence.follows = cadence.follows and not _is_above_its_peak(scheduler)

    def watch(self, optimizer: Optimizer) -> None:
        """After its turn. Warns of a learning rate that changes, and does not follow the run."""
        schedule = self._schedule
        if not self._behind or self._warned or schedule.finished:
            return
        if schedule.global_step - schedule.steps < STEPS_BEHIND_TO_WARN:
            return
        groups = optimizer.param_groups
        rates = [each["lr"] for each in groups if isinstance(each.get("lr"), int | float)]
        before, changes = self._rates.get(optimizer, (rates, 0))
        self._rates[optimizer] = rates, changes + (rates != before)
        followed = any(each.per_step and each.follows for each in self._cadences.values())
        if changes >= CHANGES_TO_WARN and not followed:
            self._warned = True
            log.warning(RECIPE, schedule.steps, schedule.global_step)
