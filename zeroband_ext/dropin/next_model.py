"""Tells the script's next model from a passing one: a probe, a perturbation or a trial copy.

A model that steps after the last one has been let go is the next. While the last one is still
there, a module that has stepped alone for a period may be too, if every rank and island has one.
"""

import gc
import weakref
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor, nn
from torch.optim import Optimizer

from zeroband_ext import _core
from zeroband_ext._config.log import log
from zeroband_ext._model import samples
from zeroband_ext._model.local_parameters import local_of
from zeroband_ext._training.coverage import stored
from zeroband_ext._training.selection import MOMENT
from zeroband_ext._training.trainer import Trainer
from zeroband_ext.dropin import optimizers

RANKS_SECONDS = 5
PERIOD_IF_TIMED = 30
# A copy of the model is more often an inner loop or a search than the next model.
PERIODS_FOR_A_COPY = 10


@dataclass
class Streak:
    """An optimizer's steps since the model last took one."""

    steps: int
    asks_at: int


def is_optimized(trainer: Trainer) -> bool:
    return any(each in trainer.local_parameters for each in optimizers.all_parameters())


def _is_copy(tensors: Sequence[Tensor], trainer: Trainer) -> bool:
    largest = max(tensors, key=Tensor.numel)
    twins = [
        each for each in trainer.local_parameters.values() if each.parameter.shape == largest.shape
    ]
    own, *rows = samples.take([local_of(largest), *map(stored, twins)])
    return any(own.equal(row) for row in rows)


class NextModelDetector:
    def __init__(self) -> None:
        self._streaks: weakref.WeakKeyDictionary[Optimizer, Streak] = weakref.WeakKeyDictionary()
        self._extras = 0
        self._questions = 0
        self.unshared_steps = 0  # Of a module, since the model's last step.

    def reset(self) -> None:
        """The model has taken a step."""
        if self.unshared_steps or self._streaks:
            self._streaks.clear()
            self.unshared_steps = self._questions = 0

    def before(self, optimizer: Optimizer, tensors: Sequence[Tensor], trainer: Trainer) -> bool:
        """True if the next model begins with this step."""
        if optimizer in self._streaks:
            return False
        period = trainer.settings.sync_every.steps or PERIOD_IF_TIMED
        period = min(period, trainer.settings.total_steps or period)
        of_module = any(isinstance(each, nn.Parameter) for each in tensors)
        may_be_masters = bool(trainer.structure.masters.spans)
        self._extras += 1
        # Garbage may still hold the last model. Collect rarely: this may run at every step.
        if (of_module or may_be_masters) and (
            self._extras.bit_count() == 1 or not is_optimized(trainer)
        ):
            gc.collect()
        alone = not is_optimized(trainer)
        asks = alone and (of_module or may_be_masters)
        if (alone and trainer.structure.abandoned) or (asks and self._all_agree(trainer)):
            self._extras = 0
            return True
        if not (of_module or alone):
            period = 0
        elif not alone and _is_copy(tensors, trainer):
            period *= PERIODS_FOR_A_COPY
        self._streaks[optimizer] = Streak(0, period)
        return False

    def after(self, optimizer: Optimizer, trainer: Trainer) -> int:
        """If it turns out that the next model has begun, the steps that it has taken."""
        streak = self._streaks.get(optimizer)
        if streak is None or not streak.asks_at:
            return 0
        streak.steps += 1
        self.unshared_steps = max(self.unshared_steps, streak.steps)
        if streak.steps < streak.asks_at:
            return 0
        if self._all_agree(trainer, may_sync=not trainer.structure.masters.spans):
            return streak.steps
        streak.asks_at *= 2
        return 0

    def _all_agree(self, trainer: Trainer, may_sync: bool = False) -> bool:
        """A call goes ahead without the islands that have reached their next round instead."""
        session = trainer.session
        self._questions += 1
        topic = f"next/{trainer.generation}/{trainer.schedule.steps}/{self._questions}"
        if not session.ranks.all_come(topic, RANKS_SECONDS):
            return False
        if may_sync and trainer.schedule.own_pace:
            trainer.sync()  # A slower island must first come to the end of the last model.
        nothing = _core.Buffer(8)
        memoryview(nothing)[:] = bytes(8)
        came = {each["id"] for each in session.sum("the script's next model", nothing)}

        def missing() -> bool:
            roles = ("active", "joining") if trainer.schedule.own_pace else ("active",)
            return any(p["role"] in roles and p["id"] not in came for p in session.islands())

        return not session.ranks.agree(MOMENT, missing, any)

    def review(self) -> None:
        if self.unshared_steps > 1:
            log.warning(
                "the script's last %d optimizer steps trained a second model, which stayed this "
                "island's own. To share it, delete the first model's optimizer before it begins",
                self.unshared_steps,
            )
