"""DiLoCo: every H steps, islands take one outer step on the mean of their pseudo-gradients."""

import functools
import json
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from zeroband_ext import _core
from zeroband_ext._config.log import log
from zeroband_ext._config.settings import Settings
from zeroband_ext._core import Effect, Occasion, StepAction
from zeroband_ext._model.local_parameters import LocalParameter, Shard
from zeroband_ext._session.session import Json, Session
from zeroband_ext._training import anchor_moves, damage, landing, record, sharing, signals, staging
from zeroband_ext._training.audit import Audit
from zeroband_ext._training.changes import Bases, Load
from zeroband_ext._training.copies import Copies
from zeroband_ext._training.layout import Slot
from zeroband_ext._training.lr_schedule import ScheduleFollower
from zeroband_ext._training.notes import is_probe
from zeroband_ext._training.record import Entry
from zeroband_ext._training.rewrites import Rewrites
from zeroband_ext._training.round_in_flight import Arrays, RoundInFlight
from zeroband_ext._training.saves import Save, Saves
from zeroband_ext._training.selection import MOMENT
from zeroband_ext._training.trainer import Trainer
from zeroband_ext._training.training_state import Source


class DiLoCoTrainer(Trainer):
    """The core's schedule says what is due, and this moves the tensors."""

    schedule: _core.DiLoCoSchedule

    def __init__(
        self, session: Session, settings: Settings, optimized: Callable[[], list[Tensor]]
    ) -> None:
        super().__init__(session, settings, optimized, _core.DiLoCoSchedule)
        self.audit = Audit(session)
        self.copies = Copies()
        self.rewrites = Rewrites()
        self.lr_schedule = ScheduleFollower(self)
        self._saves = Saves()
        self._levelled: Sequence[LocalParameter] = ()  # By the sync() that is under way.
        self._stepped_at: float | None = None  # The latest step's end, plus waits since.
        self._adoptions = 0
        self._joined_trained_run = False
        self._must_join = False  # It stays so if SIGTERM cuts the join short.

    def _make_mode(self, offer: Json) -> _core.Mode:
        ranks = self.session.ranks
        sharers = sharing.agree(ranks, offer["layout"]["groups"])
        return _core.OuterOptimizer(json.dumps(offer), ranks.rank, sharers)

    def _use(self, mode: _core.Mode | None) -> None:
        assert isinstance(mode, _core.OuterOptimizer)
        self._mode = self._outer = mode
        self._state = staging.floats_of(mode.anchor()), staging.floats_of(mode.momentum())
        self._residual = staging.floats_of(mode.room_for_residual())

    @property
    def _anchor(self) -> Tensor:
        self._outer_steps.settle()
        return self._state[0]

    @property
    def _momentum(self) -> Tensor:
        self._outer_steps.settle()
        return self._state[1]

    @property
    def _has_residual(self) -> bool:
        self._outer_steps.settle()
        return self._outer.has_residual()

    def _arrays(self, slot: Slot) -> dict[str, Tensor]:
        arrays = {
            record.ANCHOR: self._anchor[slot.span],
            record.MOMENTUM: self._momentum[slot.span],
        }
        return arrays | ({record.RESIDUAL: self._residual[slot.span]} if self._has_residual else {})

    def shared_values(self, slot: Slot) -> Tensor:
        return self._anchor[slot.span]

    def _fill(self, source: Source, with_residual: bool) -> Iterable[tuple[Shard, Tensor]]:
        def fill(parts: Iterable[tuple[int, slice]]) -> None:
            for index, part in parts:
                arrays = self._arrays(slot := self._slots[index])
                for key, given in source(slot).items():
                    arrays[key][part].copy_(staging.values_of(*given)[part])

        self._use(self._mode)
        if with_residual:
            self._outer.use_residual()
        sharers, counts = self._mode.sharers(), [slot.shard.count for slot in self._slots]
        own = sharing.own_parts(counts, sharers.position, sharers.size)
        self.session.ranks.agree(MOMENT, lambda: fill(own))  # None goes on until all have.
        self._outer.seal()
        self.copies.find(self.local_parameters)
        self.audit.watch(list(self.local_parameters.values()))
        self.rewrites.watch(list(self.local_parameters.values()))
        return ((slot.shard, self._anchor[slot.span]) for slot in self._slots)

    def _find_damage(self, saved: Mapping[Tensor, Entry]) -> str:
        slots = [(slot, self._arrays(slot)) for slot in self._slots]
        return damage.find_damage(self.session, self._outer, slots, saved)

    def _abandon(self) -> None:
        super()._abandon()
        self._must_join = not self.schedule.joined

    def join(self) -> bool:
        """True if the island has taken the run's weights in place of its own."""
        adoptions = self._adoptions
        self._with_others(self._join)
        self.rewrites.note_start()
        replaced = self._adoptions > adoptions
        self._joined_trained_run |= replaced and self.schedule.version.step > 0
        return replaced

    def _join(self) -> None:
        self._must_join = True
        self._advance(Occasion.other)

    def _arrive(self, keeps_steps: bool) -> None:
        outcome = self._enter(keeps_steps)
        self._revise(outcome) if self.schedule.version.revising else self._conclude(outcome)

    def _revise(self, outcome: Json) -> None:
        self.revisions.carry_out(outcome)
        self._arrive(keeps_steps=True)

    def step(self, count: int = 1) -> None:
        """Follows each step of the inner optimizer."""
        schedule, ending = self.schedule, self.ending
        if schedule.finished:
            ending.count_idle_step()
            self.restore(self.local_parameters)
            self._averages.restore_final()
            ending.stop_the_stack()
            return
        now = time.monotonic()
        schedule.count_steps(count, now - (self._stepped_at or now))
        self._stepped_at = now
        self._on_step()
        if self.session.makes_calls:
            schedule.keep_in_lockstep()
        if ending.at_last_step():
            schedule.close()
        elif ending.counts_every_model(schedule.steps):
            self.sync()
        self._with_others(self._after_step)
        self.lr_schedule.after_step()
        ending.stop_the_stack()

    def _after_step(self) -> None:
        session, flight = self.session, self._flight
        awaited = flight if self.schedule.awaits_arrival else None
        # A round can as well land a step later as wait for an export's copy.
        free = not session.gate.pinned
        if awaited and landing.lands_now(session, awaited, free and self.buffers.is_previewed()):
            self.schedule.note_arrival()
        if self._must_join or self.schedule.next(Occasion.step) != StepAction.none:
            began = time.monotonic() - session.seconds_waiting
            self._advance(Occasion.step)
            self.schedule.count_host(time.monotonic() - session.seconds_waiting - began)
        if (flight := self._flight) is not None and flight.work is not None:
            self.buffers.prefetch(flight, self._order_of_writes)

    def _advance(self, occasion: Occasion) -> None:
        """Does what the schedule asks for, until it asks for nothing."""
        if self._must_join:
            self._must_join = False
            self._arrive(keeps_steps=self.joined)
            self._heed_stop()
        while (action := self.schedule.next(occasion)) != StepAction.none:
            if action == StepAction.finish:
                self._finish()
                self._heed_stop()
            elif action == StepAction.begin_probe:
                self._begin_probe()
            else:
                self._begin(action)

    def land(self) -> None:
        self._with_others(self._advance, Occasion.land)

    def sync(self) -> None:
        self._with_others(self._sync)

    def _sync(self) -> None:
        self._advance(Occasion.land)
        self.copies.find(self.local_parameters)
        # A round with no steps behind it moves nothing, so edits since the last are averaged.
        edited = [] if self.schedule.unshared_steps else self._edited()
        if self.ending.finished and not self.session.ranks.agree(MOMENT, lambda: bool(edited), any):
            return
        self._levelled = edited
        self.schedule.sync()
        self._advance(Occasion.land)
        self._levelled, self._stepped_at = (), None

    def _edited(self) -> list[LocalParameter]:
        return [*self.audit.rewritten(), *self.coverage.rewritten_again()]

    def _begin_probe(self) -> None:
        self._outer_steps.settle()
        with signals.deferred():
            operation = self.schedule.begin(StepAction.begin_probe, False)
            nothing: Arrays = [None] * len(self._slots)
            self._flight = RoundInFlight(nothing, nothing, work=self.session.submit(operation))

    def _begin(self, action: StepAction) -> None:
        with torch.profiler.record_function("zeroband::round_begin"):
            self.structure.reshard()
            self.copies.find(self.local_parameters)
            levelled: list[LocalParameter] = []
            syncs = action == StepAction.begin_sync and self.schedule.is_last_of_sync
            if gathers := syncs or action == StepAction.begin_closing:
                # An optimizer may make the weights that are saved from its slow ones.
                levelled = [*(self._levelled if syncs else ()), *self._averages.slow_copies()]
            again, inspection = action == StepAction.begin_again, self.inspection
            note, revises = (inspection.state_note, False) if again else inspection.look(levelled)
            note = {**note, **self.audit.note()}
            note |= {"gathers": True} if gathers and self.schedule.own_pace else {}
            fragments = range(*self.schedule.fragments)
            overlapped = action == StepAction.begin_overlapped
            locals_ = [
                s.local_parameter.local()
                if s.fragment in fragments and not s.local_parameter.resized
                else None
                for s in self._slots
            ]
            if not overlapped:
                self._outer_steps.settle()
            self.buffers.wait_until_free()
            with signals.deferred():
                flight = self.buffers.stage(locals_, overlapped, beside=overlapped)
                self._launch(flight, locals_, self.schedule.begin(action, revises), note)
                if overlapped:
                    self.buffers.release(flight, self._mode)

    def _finish(self) -> None:
        began, flight = time.monotonic(), self._flight
        assert flight is not None
        with torch.profiler.record_function("zeroband::round"):
            work, outcome = self._land(flight)
            self.structure.reshard()
            effect = self._commit(work, outcome, flight)
        self.round_logger.details(outcome, effect.name, flight.began_at_step, self.schedule.steps)
        self.lr_schedule.after_round(outcome)
        if effect == Effect.rebase:
            log.info(
                "this island has caught up at round %d; its steps will count in the next rounds",
                outcome["state"]["round"],
            )
        if effect in (Effect.adopt, Effect.conform):
            log.warning(
                "this island had fallen out of step, and has taken the run's state at round %d; "
                "its steps since its last round are lost",
                outcome["state"]["round"],
            )
        if effect == Effect.conform:
            self.conform(outcome)
            self._arrive(keeps_steps=False)
        elif self.schedule.version.revising:
            self._revise(outcome)
        elif not is_probe(outcome):
            self._review(outcome, flight)
            self.audit.compare(outcome)
            self._conclude(outcome)
        if self._stepped_at is not None:
            self._stepped_at = min(self._stepped_at + time.monotonic() - began, time.monotonic())

    def _commit(self, work: _core.Work, outcome: Json, flight: RoundInFlight) -> Effect:
        """Brings the schedule, the outer state and the weights to the round's outcome."""
        if flight.overlapped:
            self.copies.find(self.local_parameters)
        adopted = work.adopted() is not None
        moved = self._slots if adopted else self._due(flight)
        followed = {s.local_parameter for s in moved if s.local_parameter.slow}
        before = {each: each.local().clone() for each in followed if not each.resized}
        self.audit.before_write(flight.overlapped)
        with self._taking(work, [] if flight.overlapped or adopted else flight.received):
            fragments, effect = self.schedule.fragments, self.schedule.finish(work)
            try:
                if not flight.overlapped:
                    self._outer_steps.settle()
                if effect == Effect.apply:
                    self._apply(flight, before)
                elif effect == Effect.rebase:
                    self._rebase(work, outcome, before)
                else:
                    self._take_state(effect, work, outcome, [])
            finally:
                self._end_round()
        if effect == Effect.apply and (own := self._own_part(outcome)) and own["weight"] > 0:
            self.round_logger.norm(fragments, own["norm"] / own["weight"])
        return effect

    def _conclude(self, outcome: Json) -> None:
        if self._share_state(outcome):
            self.audit.accept_mean()
        if not self.schedule.version.end:
            return
        with signals.deferred():
            if self._learn_of_end():
                self.restore(self.local_parameters)  # Without steps that overlapped the last round.
                self._averages.restore_final()

    def _due(self, flight: RoundInFlight) -> list[Slot]:
        return [s for s, sent in zip(self._slots, flight.sent, strict=True) if sent is not None]

    def _order_of_writes(self) -> Iterator[int]:
        return (index for indices in self._slots_of.values() for index in indices)

    def _write(self, wanted: Callable[[int], bool], write: Callable[[Tensor, int], None]) -> None:
        """Both are given the index of a slot."""
        for parameter, indices in self._slots_of.items():
            local_parameter = self.local_parameters[parameter]
            if (own := list(filter(wanted, indices))) and not local_parameter.resized:
                local = local_parameter.local()
                for index in own:
                    write(local, index)
                local_parameter.publish(local)

    def _apply(self, flight: RoundInFlight, before: Mapping[LocalParameter, Tensor]) -> None:
        stepless = flight.began_at_step == self.schedule.steps

        def write(local: Tensor, index: int) -> None:
            slot, new = self._slots[index], flight.received[index]
            add_change = functools.partial(self.buffers.add_change, flight, index, local)
            if flight.overlapped and stepless:
                assert new is not None
                anchor = self._anchor[slot.span]
                anchor_moves.add_exactly(local, slot.shard, anchor, new, add_change)
            elif flight.overlapped:  # That keeps the steps taken since the weights were sent.
                add_change()
            else:
                new = self._anchor[slot.span] if new is None else new
                staging.write(local, slot.shard, new, non_blocking=True)

        if flight.overlapped:
            self.buffers.prefetch(flight, self._order_of_writes)
        self._write(lambda index: flight.sent[index] is not None, write)
        if not flight.overlapped:
            self.buffers.wait_for_writes()
        anchor_moves.move_slow_copies(before)
        equal = [] if flight.overlapped else self._due(flight)
        backed = self.structure.masters.backed | self.inspection.hidden
        all_equal = equal and len(equal) == len(self._slots) and self._is_whole()
        modules = [h for p, h in self.structure.parameters.items() if all_equal and p in backed]
        self.audit.after_write(self.schedule.version.id, equal, modules)

    def _is_whole(self) -> bool:
        """The settings may have changed at the commit, but the model has not been cut anew yet."""
        return self.settings.fragments == 1 and not self.schedule.wants_other_fragments

    def _rebase(
        self, work: _core.Work, outcome: Json, before: Mapping[LocalParameter, Tensor]
    ) -> None:
        """Takes the run's state, and keeps part of this island's pseudo-gradient."""
        kept = anchor_moves.part_kept(outcome, self.session.id, self.schedule.missed_periods)
        earlier = self._state[0]
        self._use(work.adopted())
        self.copies.find(self.local_parameters)
        anchor = self._anchor

        def write(local: Tensor, index: int) -> None:
            slot = self._slots[index]
            anchor_moves.rebase(local, slot.shard, earlier[slot.span], anchor[slot.span], kept)

        self._write(lambda index: True, write)
        anchor_moves.move_slow_copies(before)
        self.audit.forget_write()

    def _take_state(self, effect: Effect, work: _core.Work, outcome: Json, out: Arrays) -> None:
        offered = self._state[0]
        if effect in (Effect.adopt, Effect.merge):
            self._use(work.adopted())
        if effect == Effect.adopt:
            self._flight = None  # A checkpoint's, which the run has gone on without.
        if effect in (Effect.adopt, Effect.discard):
            self._adoptions += 1
            if self._has_residual:
                self._residual.zero_()
            self.restore(self.local_parameters)
        if effect == Effect.discard:
            log.warning("this island's update was non-finite; its weights are the anchor again")
        elif effect == Effect.merge:
            differing = (
                s for s in self._slots if not torch.equal(offered[s.span], self._anchor[s.span])
            )
            self.restore({slot.local_parameter.parameter for slot in differing})
        elif effect == Effect.resend and self._flight is not None:
            self.copies.find(self.local_parameters)
            self._resend(self._flight, {})

    def restore(self, tensors: Collection[Tensor]) -> None:
        """Sets these tensors, and every copy of them, to the anchor."""
        self.structure.reshard()
        self.copies.find(self.local_parameters)
        slots, anchor = self._slots, self._anchor
        self._write(
            lambda i: slots[i].local_parameter.parameter in tensors,
            lambda local, i: staging.write(local, slots[i].shard, anchor[slots[i].span]),
        )
        for local_parameter in (
            each for tensor, each in self.local_parameters.items() if tensor in tensors
        ):
            for copy in local_parameter.slow:
                copy.copy_(local_parameter.local())
        self.audit.forget_write()

    def start_again(self, load: Load, agreed: bool) -> Bases | None:
        if not agreed:
            if self._joined_trained_run and (load.early or load.back_to_start):
                self.restore(self.local_parameters)
                self.schedule.forget_steps()
                log.warning(
                    "the run has trained further than the loaded weights, and overrules them"
                )
            return None
        if load.back_to_start and not (self.resumed or self._joined_trained_run):
            # What came before was a trial, such as a search for the learning rate.
            self.ending.earlier_steps += load.step
            left = self.schedule.steps - load.step
            self.schedule.restart_count(load.step, self.ending.reached(left, left))
        return load.bases

    def _take_buffers(self, adopted: bool) -> None:
        if self.schedule.version.step == 0 and not self.resumed:
            self._averages.start(self.schedule.version.first)
        else:
            super()._take_buffers(adopted)

    def _as_save(self) -> Save:
        unshared = self.schedule.unshared_steps
        # With slow weights that have been averaged, the same change is made on every island.
        levelled = self.ending.finished and any(
            each.slow for each in self.local_parameters.values()
        )
        changed = [] if unshared or levelled else self._edited()
        return Save(self.schedule.steps, unshared, changed[0].name if changed else "")

    def see_save(self) -> None:
        self._saves.note(self._as_save(), self.ending.finished)

    def review_saves(self) -> None:
        super().review_saves()
        if self.joined:
            self._saves.review(self._as_save(), self.ending.total)
