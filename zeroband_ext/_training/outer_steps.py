"""Has the core take in each committed update, on threads of its own: see csrc/runtime/stepper.h."""

import contextlib
import os
import weakref
from collections.abc import Iterator

from zeroband_ext import _core
from zeroband_ext._config.log import rank_log
from zeroband_ext._session.session import SIGNAL_PERIOD_SECONDS, Session
from zeroband_ext._training import sharing, signals, staging
from zeroband_ext._training.round_in_flight import Arrays

CHANGED_AFTER_FORK = (
    "zeroband: the outer state has changed since this process was forked, and a fork gets no copy "
    "of it. Call state_dict() in the training process, and give its result to the child"
)


class OuterSteps:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._latest: _core.Stepped | None = None
        self._checked: _core.Stepped | None = None
        self._whole = True
        _live.add(self)

    @contextlib.contextmanager
    def taking(self, work: _core.Work, mode: _core.Mode, out: Arrays) -> Iterator[None]:
        """Begins the step for a finished operation, which also writes to `out`.

        From then to the end of the block the script's signal handlers are put off. Before that they
        run, and a checkpoint has the operation still to come.
        """
        session, wait = self._session, sharing.Wait(self._session)
        arguments = work, work.adopted() or mode, staging.arrays_of(out), SIGNAL_PERIOD_SECONDS
        while True:
            with signals.deferred():
                if (stepped := session.core.step(*arguments)) is not None:
                    self._latest = stepped
                    yield
                    return
            if not wait.goes_on():
                raise session.loss_of_a_rank()

    def _has_ended(self, step: _core.Stepped) -> bool:
        """Waits for it, except in a fork."""
        while not step.wait(SIGNAL_PERIOD_SECONDS):
            if not self._session.in_this_process:
                return False
        return True

    def wait(self) -> None:
        if self._latest is not None:
            self._has_ended(self._latest)

    def seals(self) -> list[int] | None:
        """Waits for the latest step. None if it will never be finished."""
        if (latest := self._latest) is None:
            return []
        if not self._has_ended(latest):
            raise RuntimeError(CHANGED_AFTER_FORK)
        seals = latest.seals()
        if seals is None and self._whole:
            self._whole = False
            rank_log.warning(
                "another rank on this host has died or hung during its part of an outer step. A "
                "checkpoint that is saved now has this island's weights, but no outer state"
            )
        return seals

    def is_whole(self) -> bool:
        """Waits for the latest step."""
        if self._latest is not None and self._latest is not self._checked:
            self.seals()
            self._checked = self._latest
        return self._whole

    def settle(self) -> None:
        """Before the state is read."""
        if not self.is_whole():
            raise self._session.loss_of_a_rank()


def _wait_for_all() -> None:
    """A child has none of the core's threads, so it would never see a step end."""
    for each in list(_live):
        each.wait()


_live: weakref.WeakSet[OuterSteps] = weakref.WeakSet()
os.register_at_fork(before=_wait_for_all)
