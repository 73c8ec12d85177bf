"""Tells the user when what the script saved last is not the shared model.

A call of the model's `state_dict()` is taken for a save.
"""

from typing import NamedTuple

from zeroband_ext._config.log import log, rank_log


class Save(NamedTuple):
    step: int
    unshared: int  # Steps before it that no round had shared.
    rewritten: str  # A tensor that had changed since the latest round, with no step in between.


def _warn_of_rewrite(save: Save) -> None:
    rank_log.warning(
        "%s was changed after the last round, at step %d, so what was saved may not be the shared "
        "model. Call zeroband_ext.sync() after the change, which gives every island the mean",
        save.rewritten,
        save.step,
    )


def _steps(count: int) -> str:
    return "step" if count == 1 else f"{count} steps"


class Saves:
    def __init__(self) -> None:
        self._last: Save | None = None
        self._warned = False

    def note(self, save: Save, finished: bool) -> None:
        self._last = save
        if finished and save.rewritten and not self._warned:
            self._warned = True
            _warn_of_rewrite(save)

    def review(self, now: Save, total: int) -> None:
        """At exit. A script may take one more step after its last save, or save in another way."""
        steps, unshared = now.step, now.unshared
        last = self._last if self._last and self._last.step >= steps - 1 else None
        if (last or now).rewritten and not self._warned:
            _warn_of_rewrite(last or now)
        if last and last.step < steps:
            if last.unshared:
                log.warning(
                    "the last save, at step %d, is this island's own model: its last %s had "
                    "not been shared; set ZEROBAND_TOTAL_STEPS=%d",
                    *(last.step, _steps(last.unshared), last.step),
                )
        elif unshared:
            log.warning(
                "the last %s never shared, so the final weights are this island's own; "
                "%s, or call zeroband_ext.sync() before the last save",
                f"{_steps(unshared)} {'was' if unshared == 1 else 'were'}",
                f"train on to the total of {total} (a turn of each optimizer is one step, and one "
                "that a GradScaler skips is none)"
                if total > steps + 1
                else f"set ZEROBAND_TOTAL_STEPS={steps}",
            )
        elif last and last.unshared:
            log.warning(
                "the last save came before the last round, so it is this island's own model; "
                "call zeroband_ext.sync() first"
            )
