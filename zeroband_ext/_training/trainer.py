"""What every mode shares: joining the run, and holding a round."""

import abc
import contextlib
import json
import logging
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from zeroband_ext import _core
from zeroband_ext._config.log import log, printable
from zeroband_ext._config.settings import Settings, overruled
from zeroband_ext._model import loads
from zeroband_ext._session import process_state
from zeroband_ext._session.session import Json, Session, TerminatedError
from zeroband_ext._training import (
    fingerprints,
    record,
    signals,
    staging,
    stopping,
)
from zeroband_ext._training.arrival import Arrival
from zeroband_ext._training.changes import Bases, Changes, Load
from zeroband_ext._training.coverage import size_of
from zeroband_ext._training.ending import Ending
from zeroband_ext._training.inspection import Inspection
from zeroband_ext._training.notes import is_probe, notes_of
from zeroband_ext._training.policy import amendment_of, changes_in
from zeroband_ext._training.revision import Revisions
from zeroband_ext._training.round_in_flight import Arrays, RoundInFlight
from zeroband_ext._training.round_logger import RoundLogger
from zeroband_ext._training.same_data import SameDataCheck
from zeroband_ext._training.selection import MOMENT
from zeroband_ext._training.training_state import TrainingState

SAMPLED_ROUNDS = 2
RETRY_SECONDS = 1


class Trainer(TrainingState):
    """Trains one model in the run. `optimized` lists the tensors that the script may train."""

    def __init__(
        self,
        session: Session,
        settings: Settings,
        optimized: Callable[[], list[Tensor]],
        schedule: Callable[[str, int, str], _core.Schedule],
    ) -> None:
        super().__init__(session, settings, schedule)
        self.optimized = optimized
        self.scope: Collection[Tensor] | None = None  # If set, no other tensor is ever shared.
        self.moving_on = False  # It waits for the other islands to reach this model.
        self.rounds = 0
        self.ending = Ending(settings, self.schedule)
        self.changes = Changes()
        self.revisions = Revisions(self)
        self.round_logger = RoundLogger(session)
        self.inspection = Inspection(self, self._averages)
        self._same_data: SameDataCheck | None = None
        self._adaptable = True
        self._rounds_sent = 0
        self._terminated = False
        self._in_rounds = self._has_arrived = False
        self._amendment = self._stop = 0  # The latest of each that it has acted on.

    @abc.abstractmethod
    def sync(self) -> None: ...

    @abc.abstractmethod
    def step(self, count: int = 1) -> None: ...

    @abc.abstractmethod
    def restore(self, tensors: Collection[Tensor]) -> None:
        """Takes back what a step has done to these, after a join or after the run's end."""

    @abc.abstractmethod
    def land(self) -> None:
        """Completes the round in flight, if there is one."""

    @abc.abstractmethod
    def _take_state(
        self, effect: _core.Effect, work: _core.Work, outcome: Json, out: Arrays
    ) -> None:
        """Carries out the effect of a join, or of a round that only carried notes."""

    def _room_for(self, work: _core.Work) -> Arrays:
        """The `out` of such an operation, to which the core writes what the script needs."""
        return []

    def leave_step(self) -> None:
        """The script has ended an iteration, or has gone on to another model within one."""

    def start_again(self, load: Load, agreed: bool) -> Bases | None:
        """Acts on weights that the script has loaded. Returns them if they are the new anchor."""
        return None

    def _on_prepared(self) -> None:
        self.inspection.start()

    def _on_rebuilt(self) -> None:
        self.round_logger.forget_norms()

    def succeed(self, previous: "Trainer", steps: int) -> None:
        """Takes the place of the script's previous model, in the same run. It has taken `steps`."""
        self.generation, self.moving_on = previous.generation + 1, True
        self.round_logger = previous.round_logger
        self.ending.earlier_steps = previous.steps_in_all - (steps if self.joined else 0)

    def continue_state_version(self, previous: "Trainer", steps: int) -> None:
        """Once it is prepared. `steps` were taken before it was seen to be the next model."""
        self.schedule.succeed(previous.schedule, steps)
        self._name_state(self.schedule.version.id, self.generation)

    @property
    def steps_in_all(self) -> int:
        return self.ending.earlier_steps + self.schedule.steps

    def conform(self, outcome: Json) -> None:
        """The run has another model. An island that cannot take it is refused at its next offer."""
        self._adaptable = self.revisions.conform(outcome)

    def _enter(self, keeps_steps: bool = False) -> Json:
        """Offers the prepared state, waits for a place in the run, and takes the run's state."""
        session, schedule, first = self.session, self.schedule, not self.joined
        if first and not self._terminated:
            frozen = sum(map(size_of, self._frozen))
            self.round_logger.model(self.model["parameters"], frozen, self.local_parameters)
        sound = self.resumed and not self._damaged
        if sound and first and not schedule.unshared_steps and not self.moving_on:
            schedule.mark_final(self.ending.at_last_step() and bool(self.settings.total_steps))
        arrival = self._arrival(sound) if first else None
        history_known = schedule.version.history != 0
        work, outcome = self._offer()
        self.joined, self.moving_on = True, False
        session.mark("started")
        if first:
            self._compare_with(json.loads(work.islands()))
        with self._taking(work, out := self._room_for(work)):
            self._take_state(schedule.on_join(work, keeps_steps), work, outcome, out)
            damaged, self._damaged = self._damaged, False
        self._has_arrived = True
        if damaged:
            log.warning(
                "this island has taken the run's sound state, at round %d%s",
                schedule.version.round,
                "" if history_known else ". The damaged file may be of another model: keep it",
            )
        if arrival is not None:
            adopted = work.adopted() is not None
            arrival.report(adopted)
            if self._was_amended and session.latest_order("set") is None:
                log.warning(
                    "the checkpoint's run had been changed by `zeroband set`. This run has the "
                    "settings of its launch; put those changes in them, or set them again"
                )
            if is_probe(outcome):
                self._averages.newcomer = True
            elif not outcome["ballot"]:
                self._take_buffers(adopted)
        return outcome

    def _arrival(self, sound: bool) -> Arrival:
        # The loads of a resume are accounted for, and a later model's cannot be told apart.
        loaded = self._loaded if not self.resumed and self.generation == 1 else loads.Evidence()
        return Arrival(self.schedule, list(self.local_parameters.values()), loaded, sound)

    def _offer(self) -> tuple[_core.Work, Json]:
        """Until the run accepts this island's model."""
        session = self.session
        deadline = time.monotonic() + self.settings.round_timeout
        while True:
            self._outer_steps.settle()
            session.core.attach(self._mode, self.schedule.version, self._adaptable)
            work = session.submit(self.schedule.join(self.moving_on))
            with torch.profiler.record_function("zeroband::join"):
                outcome = session.wait(work, self._snapshot)
            if outcome["model"] is None:
                return work, outcome
            self.conform(outcome)
            # A run that has gone on to a later model may come back, as from a probe.
            late = self.generation > 1 and not self.moving_on and not self._adaptable
            if late and session.ranks.agree(MOMENT, lambda: time.monotonic() < deadline, all):
                self._adaptable = True
                time.sleep(RETRY_SECONDS)

    def _with_others(self, work: Callable[..., None], *args: Any) -> None:
        """Runs work that may wait for other islands. It is on the path of every step.

        If SIGTERM ends a wait, the script goes on with a state that it can save.
        """
        if self._in_rounds:  # Two callers would each commit the round in flight.
            log.warning(
                "sync() does nothing in a signal handler that has interrupted a round. A "
                "checkpoint that is saved now has this island's own weights, and resumes"
            )
            return
        try:
            self._in_rounds = True
            work(*args)
        except TerminatedError:
            with signals.deferred():
                self._abandon()
            if not self._terminated:
                log.warning(
                    "SIGTERM: this island has stopped waiting for the others, and has left the run "
                    "at round %d. A checkpoint that is saved now resumes",
                    self.schedule.version.round,
                )
            self._terminated = True
        finally:
            self._in_rounds = False

    def _abandon(self) -> None:
        self.schedule.abandon()
        self._end_round()

    def _end_round(self) -> None:
        self._flight = None
        self.buffers.end_round()

    def _compare_with(self, islands: list[Json]) -> None:
        """At the first join."""
        session = self.session
        if self.round_logger.rounds == 0:
            self.round_logger.restart_clock()
        fingerprints.compare_traits(islands, session.id, self.settings.vary_data, self._device)
        if session.ranks.rank == 0:
            self._same_data = SameDataCheck(self.structure.modules)

    def _take_buffers(self, adopted: bool) -> None:
        """For an island that has joined without going through a round: at the next one."""
        version = self.schedule.version
        fresh = version.step == 0 and not self.resumed
        self._averages.newcomer = version.first != self.session.name if fresh else adopted

    def _snapshot(self) -> _core.Buffer:
        raise NotImplementedError("only modes without an outer step send snapshots")

    def _on_step(self) -> None:
        self.session.metrics.steps = self.schedule.steps
        if (process := process_state.current) is not None and process.reports is not None:
            process.reports.after_step()
        if self._same_data:
            self._same_data.count_step()

    def _sample_for_data_check(self, values: Sequence[Tensor | None], weight: int) -> Json:
        """`values` are what the round sends, as the script has them."""
        if not self._same_data:
            return {}
        self._rounds_sent += 1
        early = self._rounds_sent <= SAMPLED_ROUNDS and weight > 0
        due = zip(self._slots if early else (), values, strict=False)
        return self._same_data.note(
            [(v, s.shard, self._arrays(s).get(record.ANCHOR)) for s, v in due if v is not None]
        )

    def _launch(
        self,
        flight: RoundInFlight,
        values: Sequence[Tensor | None],
        operation: _core.Operation,
        note: Json,
        digest: int = 0,
    ) -> None:
        """An overlapped round is held until the buffers release it."""
        self._flight, flight.began_at_step = flight, self.schedule.steps
        note = {**note, **self._sample_for_data_check(values, operation.weight)}
        note = {**note, "steps": True} if operation.weight else note
        arrays = staging.arrays_of(flight.sent)
        flight.work = self.session.submit(
            operation, json.dumps(note), arrays, digest, held=flight.overlapped
        )

    def _resend(self, flight: RoundInFlight, note: Json) -> None:
        """A checkpoint's round in flight."""
        self.buffers.restage(
            flight,
            [
                None if sent is None else slot.local_parameter.local()
                for slot, sent in zip(self._slots, flight.sent, strict=True)
            ],
        )
        self._launch(flight, (), self.schedule.resend(), note)
        self.buffers.release(flight, self._mode)

    def _land(self, flight: RoundInFlight) -> tuple[_core.Work, Json]:
        """Only waits. A checkpoint that is saved meanwhile still has the round in flight."""
        assert flight.work is not None
        outcome = self.session.wait(flight.work, self._snapshot)
        if flight.overlapped:
            self.buffers.wait_until_previewed()
        return flight.work, outcome

    @contextlib.contextmanager
    def _taking(self, work: _core.Work, out: Arrays) -> Iterator[None]:
        """In the block, the schedule and the script's tensors follow a finished operation."""
        steps = self._outer_steps
        with self.session.gate.changing(), steps.taking(work, self._mode, out):
            try:
                yield
            finally:
                self.checksums.follow(self._mode, self.schedule.version.id, steps.seals)
                if work.adopted() is not None:
                    self.session.note_adoption()
                if self.schedule.amendment != self._amendment:
                    self._follow_amendment()

    def _follow_amendment(self) -> None:
        amendment = amendment_of(self.schedule)
        self._amendment, changes = amendment["id"], changes_in(amendment)
        self.settings = overruled(self._own_settings, changes)
        if changes:
            log.log(
                logging.INFO if self._has_arrived else logging.WARNING,
                "this island takes the run's plan in place of its own settings: %s has set %s",
                printable(amendment["by"]),
                printable(" ".join(f"{name}={value}" for name, value in changes.items())),
            )

    def _heed_stop(self) -> None:
        """Where the weights may be those of the last round."""
        if (stop := self.schedule.stop_due) and stop != self._stop:
            self._stop = stop
            stopping.stand_still(self.session, stop, self.structure.gather)

    def poll(self, note: Json) -> Json:
        """Within a revision: a round that only carries notes."""
        self._outer_steps.settle()
        work = self.session.submit(self.schedule.poll(), json.dumps(note))
        work, outcome = self._land(RoundInFlight([], work=work))
        with self._taking(work, out := self._room_for(work)):
            if (effect := self.schedule.finish(work)) != _core.Effect.conform:
                self._take_state(effect, work, outcome, out)
        return outcome

    def _own_part(self, outcome: Json) -> Json | None:
        return next(
            (each for each in outcome["contributors"] if each["id"] == self.session.id), None
        )

    def _share_state(self, outcome: Json) -> bool:
        """After a round, or a join that went through one. True if it has written to weights."""
        if outcome["ballot"] and not is_probe(outcome):
            self._attendance.count(len(outcome["contributors"]))
            written = {each.parameter for each in self._averages.after_round(outcome)}
            self.coverage.resample([h for h in self.coverage.others if h.parameter in written])
            return bool(written)
        return False

    def _learn_of_end(self) -> bool:
        """True if the run has ended just now."""
        if not self.ending.learn():
            return False
        self._averages.keep_final()
        if self._averages.newcomer and self._averages.shares_buffers:
            log.warning("this island came after the last round, so its buffers are its own")
        self._attendance.review_end()
        return True

    def _review(self, outcome: Json, flight: RoundInFlight) -> None:
        """Logs a round that has been applied, and stops an island that keeps spoiling them."""
        own = self._own_part(outcome)
        if own is None or is_probe(outcome):
            return
        self.rounds += 1
        self.inspection.compare(outcome)
        self.round_logger.round(outcome, self.schedule.steps, time.monotonic() - flight.began)
        if self._same_data:
            notes = {each["name"]: notes_of(each)[0] for each in outcome["contributors"]}
            self._same_data.compare(notes.pop(own["name"]), notes)
        if self.schedule.keeps_failing:
            self.session.close()
            raise self.session.failure(
                f"island {self.session.name} sent a non-finite update in "
                f"{_core.Schedule.MAX_BAD_ROUNDS} rounds running and has left the run; its data, "
                "learning rate or optimizer state is bad"
            )

    def review_saves(self) -> None:
        """Once the script is done with the model."""
        if self._same_data:
            self._same_data.stop()

    def close(self) -> None:
        if self.joined:
            self.buffers.join()
            self.round_logger.summary(self.steps_in_all, self.ending.finished)
        if self.session.stopped or self.session.status()["failure"]["cause"] == "evicted":
            return
        if self.ending.total > self.steps_in_all and not self.ending.finished:
            self._attendance.review_early_stop(self.schedule.steps, self.ending.total)
        self.review_saves()
