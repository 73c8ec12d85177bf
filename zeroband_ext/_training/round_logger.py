"""What rounds say in the job's own log, and the figures that `zeroband status` shows."""

import json
import logging
import math
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from zeroband_ext._config.log import counted, log, printable, size_text
from zeroband_ext._session.session import Json, Session
from zeroband_ext._training.notes import gathering_in
from zeroband_ext._training.structure import BARE_MARK

HINT_SHARE = 0.2
HINT_AFTER_ROUNDS = 3
HINT_AFTER_SECONDS = 2
HINT_WHEN_TUNED_SECONDS = 120
JUMP_RATIO = 10
RECENT_ROUNDS = 16
STEPS_PER_LINE = 100  # Where every step is a round.


class RoundLogger:
    def __init__(self, session: Session) -> None:
        self._session = session
        self.rounds = 0
        self._bytes_sent = 0
        self._hinted = False
        self._norms: dict[tuple[int, int], float] = defaultdict(float)
        self.restart_clock()

    def restart_clock(self) -> None:
        """The wait for a run to start says nothing about its rounds."""
        self._began = time.monotonic()
        self._waited_before = self._waited_at_line = self._session.seconds_waiting
        self._recent: deque[tuple[int, float, float]] = deque(maxlen=RECENT_ROUNDS)

    def _note_recent(self, steps: int, waiting: float, running: float) -> None:
        self._recent.append((steps, waiting, running))
        earlier_steps, waited, ran = self._recent[0]
        if steps > earlier_steps and running > ran:
            metrics, busy = self._session.metrics, (running - ran) - (waiting - waited)
            metrics.step_seconds = max(busy, 0) / (steps - earlier_steps)
            metrics.waiting_share = min((waiting - waited) / (running - ran), 1)

    def _times(self) -> tuple[float, float]:
        return self._session.seconds_waiting - self._waited_before, time.monotonic() - self._began

    @staticmethod
    def model(shared: Sequence[Json], other_values: int, tensors: Iterable[Tensor]) -> None:
        values = sum(math.prod(each["shape"]) for each in shared)
        log.info("sharing %s of the model's %s values", f"{values:,}", f"{values + other_values:,}")
        if bare := sum(each["name"].startswith(BARE_MARK) for each in shared):
            log.warning(
                "the run shares %s outside any module, so islands match them by position; their "
                "order must be the same everywhere",
                counted(bare, "parameter"),
            )
        if any(each.dtype == torch.float64 for each in tensors):
            log.warning("rounds work in float32, so they round float64 parameters")

    def round(self, outcome: Json, steps: int, seconds: float) -> None:
        session = self._session
        self.rounds += 1
        waiting, running = self._times()
        metrics = session.metrics
        metrics.steps, metrics.round_seconds = steps, seconds
        metrics.seconds_waiting, metrics.seconds_running = waiting, running
        self._note_recent(steps, waiting, running)
        number = outcome["state"]["round"]
        quiet = session.settings.mode != "diloco" and number % STEPS_PER_LINE != 1
        level = logging.DEBUG if quiet else logging.INFO
        if log.isEnabledFor(level):
            sent = session.status()["bytes_sent"]
            names = [
                printable(each["name"]) + ("" if each["weight"] else " (no steps)")
                for each in outcome["contributors"]
            ]
            log.log(
                level,
                "round %d at step %d with %s: waited %.2f s, rank 0 sent %s",
                number,
                steps,
                ", ".join(names) if len(names) <= 8 else f"{len(names)} islands",
                session.seconds_waiting - self._waited_at_line,
                size_text(sent - self._bytes_sent),
            )
            self._bytes_sent, self._waited_at_line = sent, session.seconds_waiting
        enough = self.rounds >= HINT_AFTER_ROUNDS and waiting > HINT_AFTER_SECONDS
        # The first waits of a tuned run are how it learns.
        enough = enough and (not session.settings.tuned or running > HINT_WHEN_TUNED_SECONDS)
        if enough and waiting > HINT_SHARE * running and not self._hinted:
            self._hinted = True
            log.warning(
                "hint: %.0f%% of the time goes to waiting. %s",
                100 * waiting / running,
                self._advice(),
            )

    def _advice(self) -> str:
        settings = self._session.settings
        if settings.mode != "diloco":
            return "ZEROBAND_MODE=diloco needs far less of the link."
        if settings.tuned:
            return "Each sync() and each call on the global group waits for the slowest island."
        return (
            "With no training setting, or with ZEROBAND_TUNE=auto, the run adapts to a slow link "
            "or a slow island. `zeroband status` shows which it is."
        )

    @staticmethod
    def details(outcome: Json, effect: str, began: int, landed: int) -> None:
        """With every island's lines, a tuned run can be replayed."""
        if outcome["plan"] and log.isEnabledFor(logging.DEBUG):
            weights = {each["name"]: each["weight"] for each in outcome["contributors"]}
            steps = {"began": began, "landed": landed, "effect": effect, "weights": weights}
            state = outcome["state"]
            run = {
                "round": state["round"],
                "step": state["step"],
                "period": state["tuning"]["choice"]["period"],
                "gathers": [each["name"] for each in gathering_in(outcome)],
            }
            facts = {**run, **steps, **outcome["plan"]}
            log.debug("details of a round: %s", json.dumps(facts))

    def forget_norms(self) -> None:
        """Other tensors have other norms."""
        self._norms.clear()

    def norm(self, fragments: tuple[int, int], per_step: float) -> None:
        largest = self._norms[fragments]
        if per_step > JUMP_RATIO * largest > 0:
            log.warning(
                "this island's pseudo-gradient is %.0f times its largest so far; if the script "
                "has rewritten the weights, that change has gone to the whole run",
                per_step / largest,
            )
        self._norms[fragments] = max(largest, per_step)

    def summary(self, steps: int, finished: bool) -> None:
        waiting, running = self._times()
        log.info(
            "summary: %s and %s in %.1f s, %.0f%% of it waiting; rank 0 sent %s",
            counted(self.rounds, "round"),
            counted(steps, "step"),
            running,
            100 * waiting / running,
            size_text(self._session.status()["bytes_sent"]),
        )
        if self.rounds == 0 and steps > 0 and not finished:
            log.warning(
                "no round was held, so this island shared nothing: lower ZEROBAND_SYNC_EVERY (%s)",
                self._session.settings.sync_every,
            )
