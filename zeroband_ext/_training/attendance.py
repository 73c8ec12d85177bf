"""Counts the islands in this one's rounds, to warn when they cannot all have one final model."""

from zeroband_ext._config.log import log


class Attendance:
    def __init__(self) -> None:
        self.in_checkpoint = 0  # Islands in the last round of the checkpoint that was resumed.
        self._latest = self._most = 0

    def count(self, islands: int) -> None:
        self._latest, self._most = islands, max(self._most, islands)

    def review_end(self) -> None:
        if self.in_checkpoint > 1 and self._most == 1:
            log.warning(
                "this island resumed a run of %d islands, and has met none of them. If they "
                "finished before it came back, their final model is not this one",
                self.in_checkpoint,
            )

    def review_early_stop(self, step: int, total: int) -> None:
        if self._latest < self._most:
            log.warning(
                "this island stops at step %d of %d, and others had left before its last round, so "
                "the run has no final model. One turn of each optimizer counts as one step",
                *(step, total),
            )
