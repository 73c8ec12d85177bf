"""DiLoCo: every H steps, islands take one outer step on the mean of their pseudo-gradients."""

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import starmap

import torch
from torch import Tensor

from zeroband_ext import _core
from zeroband_ext._config.log import log
from zeroband_ext._config.settings import Settings
from zeroband_ext._model.local_parameters import LocalParameter, Shard
from zeroband_ext._session.session import Json, Session
from zeroband_ext._training import record, schedule, staging
from zeroband_ext._training.audit import Audit
from zeroband_ext._training.changes import Bases, Load
from zeroband_ext._training.copies import Copies
from zeroband_ext._training.layout import Slot
from zeroband_ext._training.notes import notes_of, said_in
from zeroband_ext._training.rewrites import Rewrites
from zeroband_ext._training.round_in_flight import RoundInFlight
from zeroband_ext._training.saves import Save, Saves
from zeroband_ext._training.selection import MOMENT
from zeroband_ext._training.trainer import Source, Trainer


class DiLoCoTrainer(Trainer):
    def __init__(
        self, session: Session, settings: Settings, optimized: Callable[[], list[Tensor]]
    ) -> None:
        super().__init__(session, settings, optimized)
        self.audit = Audit(session)
        self.copies = Copies()
        self.rewrites = Rewrites()
        self._saves = Saves()
        self._copier = staging.Copier()
        self._paced_seconds = 0.0
        self._paced_steps = 0
        self._stepped_at: float | None = None
        self._closing_rounds = 0  # Still to be held before the run's end, one for each fragment.
        self._adoptions = 0
        self._joined_trained_run = False

    def _conditions(self, local_parameters: Sequence[LocalParameter]) -> list[str]:
        return [" ".join(f"{name}={value}" for name, value in self.settings.shared().items())]

    def _use(self, state: _core.OuterState) -> None:
        self._state = state
        self._anchor = staging.floats_of(state.anchor())
        self._momentum = staging.floats_of(state.momentum())

    def _arrays(self, slot: Slot) -> dict[str, Tensor]:
        return {record.ANCHOR: self._anchor[slot.span], record.MOMENTUM: self._momentum[slot.span]}

    def _fill(self, source: Source) -> Iterable[tuple[Shard, Tensor]]:
        self._use(self._state)
        for slot in self._slots:
            given = source(slot)
            for key, array in self._arrays(slot).items():
                staging.read_into(array, *given[key]) if key in given else array.zero_()
        self.copies.find(self.local_parameters)
        self.audit.watch(list(self.local_parameters.values()))
        self.rewrites.watch(list(self.local_parameters.values()))
        return ((slot.shard, self._anchor[slot.span]) for slot in self._slots)

    def join(self) -> bool:
        """True if the island has taken the run's weights in place of its own."""
        adoptions = self._adoptions
        self._arrive(revised=self.joined)
        self.rewrites.note_start()
        replaced = self._adoptions > adoptions
        self._joined_trained_run |= replaced and self.state_version["step"] > 0
        return replaced

    def _arrive(self, revised: bool) -> None:
        """Offers the state, and takes the run's if that is another."""
        round_before = self.state_version["round"]
        work, outcome = self._enter()
        adopted, in_step = work.adopted(), revised and self.state_version["round"] == round_before
        if adopted is not None and in_step:
            self._adopt_differences(adopted)
        elif adopted is not None:
            self._flight = None
            self._adopt(adopted, work)
            self.tally.round_at = self.tally.steps
        elif self._flight is not None:
            self._launch(self._flight, {})
        if self.settings.sync_every.steps or (adopted and not in_step) or not self.tally.gap:
            self.tally.gap = schedule.gap_before(
                self.state_version["round"] + (self._flight is not None), self.settings
            )
        if self.state_version["revising"]:
            self._revise(outcome, RoundInFlight([], 0, 0, copied=False))
        else:
            self._conclude(outcome)

    @property
    def writes_after_this_step(self) -> bool:
        awaited = self.settings.overlap if self._flight else self.tally.gap + self.settings.overlap
        return self.tally.steps + 1 - self.tally.round_at >= awaited

    def step(self, count: int = 1) -> None:
        """Follows each step of the inner optimizer."""
        tally, settings, ending = self.tally, self.settings, self.ending
        if ending.finished:
            ending.count_idle_step()
            self.restore(self.local_parameters)
            self._averages.restore_final()
            ending.stop_the_stack()
            return
        self._count_steps(count)
        if settings.sync_every.seconds:
            self._time_step()
        if ending.total and ending.reached(tally.steps, self.global_step):
            self.land()
            self._closing_rounds = 0 if ending.finished else settings.fragments
            self._close_run()
        elif ending.counts_every_model(tally.steps):
            self.sync()
        else:
            if self._flight and tally.steps - tally.round_at >= settings.overlap:
                self._finish(self._flight)
            if self.tally.due and not self._flight and not ending.finished:
                flight = self._begin(copy=settings.overlap > 0)
                if not flight.copied:
                    self._finish(flight)
        ending.stop_the_stack()

    def _time_step(self) -> None:
        now = time.monotonic()
        if self._stepped_at is not None:
            self._paced_seconds += now - self._stepped_at
            self._paced_steps += 1
        self._stepped_at = now

    def land(self) -> None:
        if self._flight:
            self._finish(self._flight)

    def sync(self) -> None:
        self.land()
        self.copies.find(self.local_parameters)
        # A round with no steps behind it moves nothing, so edits since the last are averaged.
        edited = [] if self._unshared_steps else self._edited()
        if self.ending.finished and not self.session.ranks.agree(MOMENT, lambda: bool(edited), any):
            return
        for left in reversed(range(self.settings.fragments)):
            levelled = [] if left else [*edited, *self._averages.slow_copies()]
            self._finish(self._begin(copy=False, levelled=levelled))

    def _edited(self) -> list[LocalParameter]:
        return [*self.audit.rewritten(), *self.coverage.rewritten_again()]

    def _close_run(self) -> None:
        while self._closing_rounds:
            self._finish(self._begin(copy=False))

    def _begin(
        self,
        copy: bool,
        repeated: RoundInFlight | None = None,
        levelled: Sequence[LocalParameter] = (),
    ) -> RoundInFlight:
        """A `repeated` round is one that a revision has taken the place of."""
        with torch.profiler.record_function("zeroband::round_begin"):
            self.structure.reshard()
            self.copies.find(self.local_parameters)
            # An optimizer may make the weights that are saved from its slow ones.
            levelled = self._averages.slow_copies() if self._closing_rounds else levelled
            note, revises = (self._state_note, False) if repeated else self._inspect_model(levelled)
            fragment, tally = self._fragment, self.tally
            due = [
                s for s in self._slots if s.fragment == fragment and not s.local_parameter.resized
            ]
            sources = [(slot.local_parameter.local(), slot.shard) for slot in due]
            staged = self._copier.copy(sources) if copy else starmap(staging.on_host, sources)
            host_tensors = dict(zip(map(id, due), staged, strict=True))
            round_at = tally.round_at
            weight, steps = tally.send(fragment)
            if repeated:
                tally.round_at, steps = round_at, repeated.steps if weight else 0
            flight = RoundInFlight(
                [host_tensors.get(id(slot)) for slot in self._slots], weight, steps, copy
            )
            note = {**note, **self.audit.note()}
            if self._paced_steps and self.session.ranks.rank == 0:
                note["pace"] = self._paced_seconds / self._paced_steps
            self._paced_seconds, self._paced_steps = 0, 0
            if self._closing_rounds:
                note["closing"] = [self.ending.total, self._closing_rounds]
            self._launch(flight, note, revises=revises, last=self._closing_rounds == 1)
        return flight

    def _finish(self, flight: RoundInFlight) -> None:
        began, fragment = time.monotonic(), self._fragment
        with torch.profiler.record_function("zeroband::round"):
            work, outcome = self._land(flight)
            own, adopted = self._own_part(outcome), work.adopted()
            self.structure.reshard()
            if outcome["model"] is not None:
                self.conform(outcome)
                self._warn_of_lost_steps(outcome)
                self._arrive(revised=False)
                return
            if adopted is not None:
                self._adopt(adopted, work)
                self._warn_of_lost_steps(outcome)
                flight.weight = 0
            elif self.state_version["revising"]:
                pass
            elif own is not None and own["scale"] == 0:
                self._adopt(self._state, work)
                log.warning("this island's update was non-finite; its weights are the anchor again")
            elif not any(each["weight"] for each in outcome["contributors"]):
                self._state.apply(work, [])  # It moves nothing.
            else:
                self._apply(work, flight)
                if own is not None and own["weight"] > 0:
                    self.round_logger.norm(fragment, own["norm"] / own["weight"])
        self._plan(outcome, own)
        if self.state_version["revising"]:
            self._revise(outcome, flight)
        else:
            self._review(outcome, flight)
            self.audit.compare(outcome)
            self._conclude(outcome)
        if self._stepped_at is not None:
            self._stepped_at = min(self._stepped_at + time.monotonic() - began, time.monotonic())

    @staticmethod
    def _warn_of_lost_steps(outcome: Json) -> None:
        log.warning(
            "this island had fallen out of step, and has taken the run's state at round %d; its "
            "steps since its last round are lost",
            outcome["state"]["round"],
        )

    def _revise(self, outcome: Json, flight: RoundInFlight) -> None:
        """Agrees on the new model, then holds the round that the revision took the place of."""
        number, flight.host_tensors = self.state_version["round"], []
        self.tally.sent_at[self._fragment] -= flight.weight
        earlier_steps = self.ending.earlier_steps
        self.revisions.carry_out(outcome)
        self._arrive(revised=True)
        if self.state_version["round"] != number or self.ending.finished:
            return
        if self.ending.earlier_steps == earlier_steps:
            self._finish(self._begin(copy=False, repeated=flight))
        elif self.tally.due or self._closing_rounds:  # The count of steps has begun again.
            self._finish(self._begin(copy=False))

    def _conclude(self, outcome: Json) -> None:
        """Once any island with the same total closes the run, all of them do."""
        if self._share_state(outcome):
            self.audit.accept_mean()
        total = self.ending.total
        left = [rounds - 1 for end, rounds in said_in(outcome, "closing") if end == total]
        self._closing_rounds = min(left, default=self._closing_rounds)
        if self._learn_of_end():
            self._closing_rounds = 0
            self.restore(self.local_parameters)  # Without any steps that overlapped the last round.
            self._averages.restore_final()
            self.tally.forget_progress()
        elif left:
            self._close_run()

    def _write(self, slots: Iterable[Slot], write: Callable[[Tensor, Slot], None]) -> None:
        by_local_parameter = defaultdict(list)
        for slot in slots:
            if not slot.local_parameter.resized:
                by_local_parameter[slot.local_parameter].append(slot)
        for local_parameter, own in by_local_parameter.items():
            local = local_parameter.local()
            for slot in own:
                write(local, slot)
            local_parameter.publish(local)

    def _apply(self, work: _core.Ticket, flight: RoundInFlight) -> None:
        if flight.copied:
            self.copies.find(self.local_parameters)
        due = [
            s for s, host in zip(self._slots, flight.host_tensors, strict=True) if host is not None
        ]
        host_tensors = dict(zip(map(id, self._slots), flight.host_tensors, strict=True))
        followed = {
            s.local_parameter
            for s in due
            if s.local_parameter.slow and not s.local_parameter.resized
        }
        before = {local_parameter: local_parameter.local().clone() for local_parameter in followed}
        self.audit.before_write()
        self._state.apply(work, [] if flight.copied else staging.arrays_of(flight.host_tensors))

        def write(local: Tensor, slot: Slot) -> None:
            host = host_tensors[id(slot)]
            assert host is not None
            if flight.copied:
                staging.shift(local, slot.shard, self._anchor[slot.span], host)
            else:
                staging.write(local, slot.shard, host)

        self._write(due, write)
        for local_parameter, values in before.items():
            now = local_parameter.local().float()
            for copy in local_parameter.slow:
                lead = (copy - values.to(copy.device, torch.float32)) * local_parameter.lead_kept
                copy.copy_(lead + now.to(copy.device))
        equal = [] if flight.copied else due
        backed = self.structure.masters.backed | self.hidden
        all_equal = equal and self.settings.fragments == 1
        modules = [h for p, h in self.structure.parameters.items() if all_equal and p in backed]
        self.audit.after_write(self.state_version["id"], equal, modules)
        flight.host_tensors = []

    def _take_state(self, work: _core.Ticket, outcome: Json) -> None:
        if (adopted := work.adopted()) is not None:
            self._adopt(adopted, work)

    def _adopt(self, state: _core.OuterState, work: _core.Ticket) -> None:
        self._use(state)
        state.apply(work, [])
        self._adoptions += 1
        self.restore(self.local_parameters)
        self.tally.forget_progress()

    def _adopt_differences(self, state: _core.OuterState) -> None:
        """After a revision, the steps taken from an anchor that has stayed the same still count."""
        offered = self._anchor
        self._use(state)
        differing = (
            s for s in self._slots if not torch.equal(offered[s.span], self._anchor[s.span])
        )
        self.restore({slot.local_parameter.parameter for slot in differing})

    def restore(self, tensors: Collection[Tensor]) -> None:
        """Sets these tensors, and every copy of them, to the anchor."""
        self.structure.reshard()
        self.copies.find(self.local_parameters)
        slots = (slot for slot in self._slots if slot.local_parameter.parameter in tensors)
        self._write(slots, lambda local, s: staging.write(local, s.shard, self._anchor[s.span]))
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
                self.tally.forget_progress()
                log.warning(
                    "the run has trained further than the loaded weights, and overrules them"
                )
            return None
        if load.back_to_start and not (self.resumed or self._joined_trained_run):
            # What came before was a trial, such as a search for the learning rate.
            tally = self.tally
            self.ending.earlier_steps += load.step
            tally.steps, tally.round_at = tally.steps - load.step, 0
            tally.sent_at, self.state_version["step"] = [0] * len(tally.sent_at), 0
            if not self.ending.reached(tally.steps, tally.steps):
                self._closing_rounds = 0
        return load.bases

    def _take_buffers(self, adopted: bool) -> None:
        if self.state_version["step"] == 0 and not self.resumed:
            self._averages.start(self.state_version["first"])
        else:
            super()._take_buffers(adopted)

    def _plan(self, outcome: Json, own: Json | None) -> None:
        if self.settings.sync_every.steps:
            self.tally.gap = schedule.gap_before(self.state_version["round"], self.settings)
        elif own is not None and (pace := notes_of(own)[0].get("pace")):
            paces = [notes_of(each)[0].get("pace") or pace for each in outcome["contributors"]]
            self.tally.gap = schedule.paced_gap(pace, paces, self.settings)

    @property
    def _unshared_steps(self) -> int:
        sent_at = list(self.tally.sent_at)
        if self._flight:
            sent_at[self._fragment] -= self._flight.weight
        return self.tally.steps - min(sent_at)

    def _as_save(self) -> Save:
        unshared = self._unshared_steps
        # With slow weights that have been averaged, the same change is made on every island.
        levelled = self.ending.finished and any(
            each.slow for each in self.local_parameters.values()
        )
        changed = [] if unshared or levelled else self._edited()
        return Save(self.tally.steps, unshared, changed[0].name if changed else "")

    def see_save(self) -> None:
        self._saves.note(self._as_save(), self.ending.finished)

    def review_saves(self) -> None:
        super().review_saves()
        if self.joined:
            self._saves.review(self._as_save(), self.ending.total)
