"""What every mode shares: taking stock of a model, joining the run, and holding a round."""

import abc
import json
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from zeroband_ext import _core
from zeroband_ext._island import Island, Json
from zeroband_ext._log import log
from zeroband_ext._settings import Settings
from zeroband_ext._training import fingerprints, layout, record, resume, staging
from zeroband_ext._training.holdings import Holding, Piece, local_of
from zeroband_ext._training.journal import Journal
from zeroband_ext._training.layout import Slot
from zeroband_ext._training.models import Models
from zeroband_ext._training.record import Entry, Record
from zeroband_ext._training.sameness import Sameness
from zeroband_ext._training.schedule import Tally

MOMENT = "its first optimizer step"
MAX_BAD_ROUNDS = 3
SAMPLED_ROUNDS = 2
LINEAGE_FIELDS = ("id", "history", "round", "work", "step", "islands")


@dataclass
class Flight:
    """A round that has begun. The core reads `hosts` until its ticket is done."""

    hosts: list[Tensor | None]
    weight: int
    steps: int
    copied: bool
    ticket: _core.Ticket | None = None
    began: float = field(default_factory=time.monotonic)


def _check_dtypes(holdings: Sequence[Holding]) -> None:
    for holding in holdings:
        parameter = holding.parameter
        if not parameter.is_floating_point() or parameter.layout != torch.strided:
            raise TypeError(
                f"zeroband trains dense, real floating-point parameters, and {holding.name} is "
                f"{parameter.dtype}, {parameter.layout}"
            )
        if parameter.is_meta:
            raise TypeError(f"parameter {holding.name} is still on the meta device")
    if any(holding.parameter.dtype == torch.float64 for holding in holdings):
        log.warning("rounds work in float32, so they round float64 parameters")


class Trainer(abc.ABC):
    def __init__(self, island: Island, settings: Settings) -> None:
        self.island = island
        self.settings = settings
        self.tally = Tally([0] * settings.fragments)
        self.lineage: Json = {**dict.fromkeys(LINEAGE_FIELDS, 0), "model": 0, "first": ""}
        self.holdings: dict[Tensor, Holding] = {}
        self.joined = False
        self._flight: Flight | None = None
        self._journal = Journal(island)
        self._sameness: Sameness | None = None
        self._rounds_sent = 0
        self._bad_rounds = 0

    @property
    def global_step(self) -> int:
        flying = self._flight.steps if self._flight else 0
        return int(self.lineage["step"]) + flying + self.tally.steps - self.tally.round_at

    @abc.abstractmethod
    def sync(self) -> None: ...

    @abc.abstractmethod
    def _conditions(self) -> list[str]:
        """What islands must have in common besides the model."""

    @abc.abstractmethod
    def _fill(self, saved: Mapping[Tensor, Entry]) -> Iterable[tuple[Piece, Tensor]]:
        """Sets up the new state. Returns the values that identify it."""

    @abc.abstractmethod
    def _arrays(self, slot: Slot) -> dict[str, Tensor]:
        """The slot's share of the state, by its key in a checkpoint."""

    def prepare(
        self,
        parameters: Sequence[Tensor],
        saved: Mapping[Tensor, Entry],
        names: Mapping[Tensor, str] | None = None,
        check_weights: bool = True,
    ) -> None:
        """Takes stock of the parameters and of their loaded state, within the island."""
        settings, ranks = self.settings, self.island.ranks

        def describe() -> list[Any]:
            self.models = Models(parameters, names or {})
            _check_dtypes(self.models.trained)
            described = []
            for holding in self.models.trained:
                anchor = saved.get(holding.parameter, {}).get(record.ANCHOR)
                values = holding.local() if anchor is None else local_of(anchor)
                described += layout.describe(holding, values)
            return described

        self._merged = ranks.agree(
            MOMENT,
            describe,
            lambda all_: layout.merge(all_, settings.fragments, self._conditions()),
        )
        holdings = self.models.trained
        resumed, whole = resume.settle(ranks, holdings, saved, settings.mode, check_weights)
        saved = {
            parameter: entry
            for parameter, entry in saved.items()
            if resumed and record.decode(entry[record.HEADER])
        }
        self.holdings = {holding.parameter: holding for holding in holdings}
        self._slots = layout.slots_of(self._merged, holdings, ranks.rank)
        self._slots_of: dict[Tensor, list[int]] = defaultdict(list)
        for index, slot in enumerate(self._slots):
            self._slots_of[slot.holding.parameter].append(index)
        self._offer()
        values = self._fill(saved)
        self._restore(resumed, saved)
        if not (whole and settings.mode == "diloco"):
            digest = fingerprints.of_values(ranks, MOMENT, values)
            self.lineage["id"] = fingerprints.identify(self.lineage["id"], digest)

    def _prepare_with(self, added: Sequence[Tensor]) -> None:
        saved = {parameter: self.entry(parameter) for parameter in self.holdings}
        self.prepare([*saved, *added], saved, check_weights=False)

    def _offer(self) -> None:
        settings, ranks = self.settings, self.island.ranks
        traits = fingerprints.traits(ranks, MOMENT, self.models.frozen)
        offer = {key: self._merged[key] for key in ("model", "layout")}
        self._state = _core.OuterState(
            json.dumps({**offer, "traits": traits}),
            ranks.rank,
            settings.mode == "diloco",
            getattr(_core.Codec, settings.codec),
            settings.outer_lr,
            settings.outer_momentum,
            settings.fragments,
        )

    def _restore(self, resumed: Record | None, saved: Mapping[Tensor, Entry]) -> None:
        self.lineage.update({key: getattr(resumed, key, 0) for key in LINEAGE_FIELDS})
        self.lineage["first"] = self.lineage["first"] or self.island.name
        self.resumed = resumed is not None
        self._flight = None
        fragments = self.settings.fragments
        if resumed is None:
            self.tally = Tally([0] * fragments)
            return
        self.tally = Tally([*resumed.sent_at], resumed.steps, resumed.round_at, resumed.gap)
        alike = len(resumed.sent_at) == fragments
        if resumed.flying and alike and record.SENT in record.arrays_for(self.settings):
            hosts = [self._saved_flight(slot, saved) for slot in self._slots]
            self._flight = Flight(hosts, resumed.flight_weight, resumed.flight_steps, copied=True)
        elif resumed.flying:
            fragment = resumed.round % len(resumed.sent_at)
            self.tally.take_back(fragment, resumed.flight_weight, resumed.flight_steps)
        if not alike:
            self.tally.sent_at = [min(self.tally.sent_at)] * fragments

    def _saved_flight(self, slot: Slot, saved: Mapping[Tensor, Entry]) -> Tensor | None:
        if slot.fragment != self._fragment:
            return None
        entry = saved.get(slot.holding.parameter, {})
        if record.SENT in entry:
            sent = record.local_array(entry, record.SENT, slot.holding)
            return staging.on_host(sent, slot.piece, copy=True)
        # A parameter that was added since has not moved.
        still = self._arrays(slot).get(record.ANCHOR)
        return torch.zeros(slot.piece.count, device="cpu") if still is None else still.clone()

    @property
    def _fragment(self) -> int:
        return int(self.lineage["round"]) % self.settings.fragments

    def entry(self, parameter: Tensor) -> Entry:
        """A copy of the parameter's outer state, for a checkpoint. It never communicates."""
        holding, tally, flight = self.holdings[parameter], self.tally, self._flight
        if not (self.joined or self.resumed):
            return record.template(parameter, self.settings)
        saved = Record(
            mode=record.MODES.index(self.settings.mode),
            **{key: self.lineage[key] for key in LINEAGE_FIELDS},
            index=self.island.index,
            steps=tally.steps,
            round_at=tally.round_at,
            gap=tally.gap,
            flying=int(flight is not None),
            flight_weight=flight.weight if flight else 0,
            flight_steps=flight.steps if flight else 0,
            sent_at=tuple(tally.sent_at),
        )
        count = holding.local().numel()
        entry = {
            key: record.blank_like(parameter, count) for key in record.arrays_for(self.settings)
        }
        if record.SENT in entry:  # Most of it stays zero: at most one fragment is in flight.
            blank = local_of(entry[record.SENT])
            _core.release_zeros(blank.data_ptr(), blank.nbytes)
        for index in self._slots_of[parameter]:
            slot = self._slots[index]
            arrays = self._arrays(slot)
            if flight and record.SENT in entry and (sent := flight.hosts[index]) is not None:
                arrays[record.SENT] = sent
            for key, values in arrays.items():
                staging.write(local_of(entry[key]), slot.piece, values)
        return {record.HEADER: record.encode(saved, record.seal_of(holding)), **entry}

    def _enter(self) -> tuple[_core.Ticket, Json]:
        """Offers the prepared state to the run, and waits for a place in it."""
        island, first = self.island, not self.joined
        island.core.attach(self._state, json.dumps(self.lineage))
        ticket = island.core.begin(True, 0, 0, "", [], 0)
        with torch.profiler.record_function("zeroband::join"):
            outcome = island.wait(ticket, self._snapshot)
        self.joined = True
        self.lineage = outcome["state"]
        island.mark("started")
        if first:
            self._journal.restart_clock()
            places = json.loads(ticket.places())
            fingerprints.compare_traits(places, island.id, self.settings.vary_data)
            if island.ranks.rank == 0:
                self._sameness = Sameness(self.models.roots)
            if ticket.adopted() is not None and self.lineage["step"] > self.tally.steps:
                log.info(
                    "joined at round %d, step %d of the run. This script's own step count and "
                    "schedule are at %d; zeroband_ext.status().global_step lets it catch up",
                    self.lineage["round"],
                    self.lineage["step"],
                    self.tally.steps,
                )
            elif self.resumed and ticket.adopted() is None:
                log.info("resumed at round %d, step %d", self.lineage["round"], self.tally.steps)
        return ticket, outcome

    def _snapshot(self) -> bytes:
        raise NotImplementedError("only modes without an outer step send snapshots")

    def _count_step(self) -> None:
        self.tally.steps += 1
        if self._sameness:
            self._sameness.count_step()

    def _launch(self, flight: Flight, note: Json, digest: int = 0) -> None:
        if self._sameness:
            self._rounds_sent += 1
            early = self._rounds_sent <= SAMPLED_ROUNDS and flight.weight > 0
            sent = zip(self._slots if early else (), flight.hosts, strict=False)
            pairs = [(h, self._arrays(s).get(record.ANCHOR)) for s, h in sent if h is not None]
            note = {**note, **self._sameness.note(pairs)}
        self._flight = flight
        flight.ticket = self.island.core.begin(
            False,
            flight.weight,
            flight.steps,
            json.dumps(note),
            staging.arrays_of(flight.hosts),
            digest,
        )

    def _land(self, flight: Flight) -> tuple[_core.Ticket, Json]:
        assert flight.ticket is not None
        outcome = self.island.wait(flight.ticket, self._snapshot)
        self._flight = None
        self.lineage = outcome["state"]
        return flight.ticket, outcome

    def _own_part(self, outcome: Json) -> Json | None:
        return next(
            (each for each in outcome["contributors"] if each["id"] == self.island.id), None
        )

    def _review(self, outcome: Json, flight: Flight) -> None:
        """Logs a round that has been applied, and stops an island that keeps spoiling them."""
        own = self._own_part(outcome)
        if own is None:
            return
        self._journal.round(outcome, self.tally.steps, time.monotonic() - flight.began)
        if self._sameness:
            notes = {each["name"]: notes_of(each) for each in outcome["contributors"]}
            self._sameness.compare(notes.pop(own["name"]), notes)
        self._bad_rounds = self._bad_rounds + 1 if own["scale"] == 0 else 0
        if self._bad_rounds >= MAX_BAD_ROUNDS:
            self.island.close()
            raise self.island.failure(
                f"island {self.island.name} sent a non-finite update in {MAX_BAD_ROUNDS} rounds "
                "running and has left the run; its data, learning rate or optimizer state is bad"
            )

    @property
    def _unshared_steps(self) -> int:
        return 0

    def close(self) -> None:
        if self._sameness:
            self._sameness.stop()
        if self.joined:
            self._journal.summary(self.tally.steps, self._unshared_steps)


def notes_of(contributor: Json) -> Json:
    notes: Json = json.loads(contributor["note"] or "{}")
    return notes
