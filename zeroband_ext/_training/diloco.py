"""DiLoCo: every H steps, islands take one outer step on the mean of their pseudo-gradients."""

import time
from collections.abc import Iterable, Mapping, Sequence
from itertools import starmap

import torch
from torch import Tensor

from zeroband_ext import _core
from zeroband_ext._island import Island, Json
from zeroband_ext._log import log
from zeroband_ext._settings import Settings
from zeroband_ext._training import record, schedule, staging
from zeroband_ext._training.holdings import Piece
from zeroband_ext._training.layout import Slot
from zeroband_ext._training.record import Entry
from zeroband_ext._training.trainer import Flight, Trainer, notes_of


class DiLoCoTrainer(Trainer):
    def __init__(self, island: Island, settings: Settings) -> None:
        super().__init__(island, settings)
        self._copier = staging.Copier()
        self._paced_seconds = 0.0
        self._paced_steps = 0
        self._stepped_at: float | None = None

    def _conditions(self) -> list[str]:
        return [" ".join(f"{name}={value}" for name, value in self.settings.shared().items())]

    def _use(self, state: _core.OuterState) -> None:
        self._state = state
        self._anchor = staging.floats_of(state.anchor())
        self._momentum = staging.floats_of(state.momentum())

    def _arrays(self, slot: Slot) -> dict[str, Tensor]:
        return {record.ANCHOR: self._anchor[slot.span], record.MOMENTUM: self._momentum[slot.span]}

    def _fill(self, saved: Mapping[Tensor, Entry]) -> Iterable[tuple[Piece, Tensor]]:
        self._use(self._state)
        for slot in self._slots:
            holding = slot.holding
            if entry := saved.get(holding.parameter):
                for key, array in self._arrays(slot).items():
                    staging.read_into(array, record.local_array(entry, key, holding), slot.piece)
            else:
                staging.read_into(self._anchor[slot.span], holding.local(), slot.piece)
                self._momentum[slot.span].zero_()
        return ((slot.piece, self._anchor[slot.span]) for slot in self._slots)

    def join(self) -> bool:
        """True if the island has taken the run's weights in place of its own."""
        replay = self._flight
        ticket, _ = self._enter()
        if (adopted := ticket.adopted()) is not None:
            self._flight = None
            self._adopt(adopted, ticket)
            self.tally.round_at = self.tally.steps
        elif replay is not None:
            self._launch(replay, {})
        if self.settings.sync_every.steps or adopted is not None or not self.tally.gap:
            self.tally.gap = schedule.gap_before(
                self.lineage["round"] + (self._flight is not None), self.settings
            )
        return adopted is not None

    def extend(self, added: Sequence[Tensor]) -> bool:
        """Takes in more parameters. True if those have been given the run's weights."""
        if self._flight:
            self._finish(self._flight)
        before = dict(self.lineage)
        self._prepare_with(added)
        ticket, _ = self._enter()
        if (adopted := ticket.adopted()) is None:
            return False
        if self.lineage["round"] != before["round"]:
            self._adopt(adopted, ticket)
            self.tally.round_at = self.tally.steps
        else:  # Only the new parameters can differ, so the steps taken on the others still count.
            self._use(adopted)
            new = set(added)
            self._reset([slot for slot in self._slots if slot.holding.parameter in new])
        return True

    def step(self) -> None:
        """Follows each step of the inner optimizer."""
        tally, settings = self.tally, self.settings
        self._count_step()
        if settings.sync_every.seconds:
            self._time_step()
        if settings.total_steps and self._at_last_step():
            self.sync()
            return
        if self._flight and tally.steps - tally.round_at >= settings.overlap:
            self._finish(self._flight)
        if tally.due and not self._flight:
            flight = self._begin(copy=settings.overlap > 0)
            if not flight.copied:
                self._finish(flight)

    def _at_last_step(self) -> bool:
        # A joiner's script may count from its own start, or from the run's.
        own, total = self.tally.steps, self.settings.total_steps
        return own == total or (self.global_step == total and self.settings.sync_every.steps > 0)

    def _time_step(self) -> None:
        now = time.monotonic()
        if self._stepped_at is not None:
            self._paced_seconds += now - self._stepped_at
            self._paced_steps += 1
        self._stepped_at = now

    def sync(self) -> None:
        if self._flight:
            self._finish(self._flight)
        for _ in range(self.settings.fragments):
            self._finish(self._begin(copy=False))

    def _begin(self, copy: bool) -> Flight:
        with torch.profiler.record_function("zeroband::round_begin"):
            self.models.reshard()
            fragment = self._fragment
            due = [(s.holding.local(), s.piece) for s in self._slots if s.fragment == fragment]
            staged = self._copier.copy(due) if copy else starmap(staging.on_host, due)
            hosts = [next(staged) if slot.fragment == fragment else None for slot in self._slots]
            flight = Flight(hosts, *self.tally.send(fragment), copied=copy)
            note = {"pace": self._paced_seconds / self._paced_steps} if self._paced_steps else {}
            self._paced_seconds, self._paced_steps = 0, 0
            self._launch(flight, note)
        return flight

    def _finish(self, flight: Flight) -> None:
        began, fragment = time.monotonic(), self._fragment
        with torch.profiler.record_function("zeroband::round"):
            ticket, outcome = self._land(flight)
            own = self._own_part(outcome)
            self.models.reshard()
            if (adopted := ticket.adopted()) is not None:
                self._adopt(adopted, ticket)
                log.warning(
                    "this island had fallen out of step, and has taken the run's state at round "
                    "%d; its steps since its last round are lost",
                    self.lineage["round"],
                )
            elif own is not None and own["scale"] == 0:
                self._adopt(self._state, ticket)
                log.warning("this island's update was non-finite; its weights are the anchor again")
            else:
                self._apply(ticket, flight)
                if own is not None and own["weight"] > 0:
                    self._journal.norm(fragment, own["norm"] / own["weight"])
        self._plan(outcome, own)
        self._review(outcome, flight)
        if self._stepped_at is not None:
            self._stepped_at += time.monotonic() - began

    def _apply(self, ticket: _core.Ticket, flight: Flight) -> None:
        self._state.apply(ticket, [] if flight.copied else staging.arrays_of(flight.hosts))
        for slot, host in zip(self._slots, flight.hosts, strict=True):
            if host is None:
                continue
            if flight.copied:
                staging.shift(slot.holding.local(), slot.piece, self._anchor[slot.span], host)
            else:
                staging.write(slot.holding.local(), slot.piece, host)
        flight.hosts = []

    def _adopt(self, state: _core.OuterState, ticket: _core.Ticket) -> None:
        self._use(state)
        state.apply(ticket, [])
        self._reset(self._slots)
        self.tally.forget_progress()

    def _reset(self, slots: Iterable[Slot]) -> None:
        for slot in slots:
            staging.write(slot.holding.local(), slot.piece, self._anchor[slot.span])

    def _plan(self, outcome: Json, own: Json | None) -> None:
        if self.settings.sync_every.steps:
            self.tally.gap = schedule.gap_before(self.lineage["round"], self.settings)
        elif own is not None and (pace := notes_of(own).get("pace")):
            paces = [notes_of(each).get("pace") or pace for each in outcome["contributors"]]
            self.tally.gap = schedule.paced_gap(pace, paces, self.settings)

    @property
    def _unshared_steps(self) -> int:
        sent_at = list(self.tally.sent_at)
        if self._flight:
            sent_at[self._fragment] -= self._flight.weight
        return self.tally.steps - min(sent_at)
