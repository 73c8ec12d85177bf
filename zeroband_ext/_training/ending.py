"""When a run ends: at ZEROBAND_TOTAL_STEPS, or at the total that a training stack states."""

from zeroband_ext import _core
from zeroband_ext._config.log import log
from zeroband_ext._config.settings import Settings
from zeroband_ext._stacks.totals import Progress


class Ending:
    def __init__(self, settings: Settings, schedule: _core.Schedule) -> None:
        self._schedule = schedule
        self.earlier_steps = 0  # Of this process, on models or trials that it has left behind.
        self._given = settings.total_steps
        self._progress: Progress | None = None
        self._finished_at: Progress | None = None
        self._idle_steps = 0
        self._outlived = 0
        schedule.total = self._given or 0

    @property
    def finished(self) -> bool:
        return self._schedule.finished

    @property
    def total(self) -> int:
        """0 if there is none."""
        return self._schedule.total

    def follow(self, progress: Progress | None) -> None:
        """Before each step. A stack that counts afresh has begun another stage of training."""
        self._progress = progress if progress and self._given in (None, progress.total) else None
        self._schedule.total = self._given or (self._progress.total if self._progress else 0)
        if self.finished and (ended := self._finished_at):
            now = self._progress
            if now is None or now.total != ended.total or now.step <= ended.step:
                self.reopen()

    def reopen(self) -> None:
        self._schedule.reopen()
        self._finished_at, self._idle_steps = None, 0

    def reached(self, own_step: int, run_step: int) -> bool:
        """A joiner's script may count from its own start or from the run's, so both are tried."""
        if self._progress and self._progress.step >= self._progress.total:
            return True
        return self._given is not None and max(own_step, run_step) >= self._given

    def counts_every_model(self, own_step: int) -> bool:
        """True at the total of a script that counts the steps of all its models together."""
        return self.earlier_steps > 0 and self.earlier_steps + own_step == self._given

    def at_last_step(self) -> bool:
        schedule = self._schedule
        return bool(schedule.total) and self.reached(schedule.steps, schedule.global_step)

    def learn(self) -> bool:
        """After a commit. True if it has made the final model."""
        ended, end = self._schedule.take_end(), self._schedule.version.end
        if ended:
            self._finished_at = self._progress
            log.info("the run has ended, at step %d; this island has its final model", end)
            if self._progress and self._progress.step < end:
                log.info("moving the trainer from its step %d to the end", self._progress.step)
        elif end and end not in (self.total, self._outlived):
            self._outlived = end
            log.warning(
                "another island has ended the run at step %d. This one has %s, so it trains on, "
                "and will end with another model; give all islands one ZEROBAND_TOTAL_STEPS",
                end,
                f"a total of {self.total}" if self.total else "no total",
            )
        return ended

    def stop_the_stack(self) -> None:
        if self.finished and self._progress and self._progress.step < self._progress.total:
            self._progress.skip_to_end()

    def count_idle_step(self) -> None:
        """One step too many is a common habit of scripts, and harmless."""
        self._idle_steps += 1
        if self._idle_steps <= 2 and self._finished_at is None:
            (log.info if self._idle_steps == 1 else log.warning)(
                "the run has ended, at step %d, so further optimizer steps leave the final model "
                "as it is. That is expected on an island that is slower, joined late or restarted; "
                "to train for longer, raise ZEROBAND_TOTAL_STEPS at every island",
                self.total,
            )
