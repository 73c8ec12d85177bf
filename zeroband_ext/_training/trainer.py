"""What every mode shares: laying a model out, joining the run, and holding a round."""

import abc
import json
import math
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from zeroband_ext import _core
from zeroband_ext._island import Island, Json
from zeroband_ext._log import log
from zeroband_ext._settings import Settings
from zeroband_ext._training import fingerprints, layout, record, resume, staging
from zeroband_ext._training.averages import Averages
from zeroband_ext._training.bystanders import Bystanders
from zeroband_ext._training.changes import Bases, Changes, Load
from zeroband_ext._training.constants import Constants
from zeroband_ext._training.coverage import Coverage, size_of
from zeroband_ext._training.ending import Ending
from zeroband_ext._training.flight import LINEAGE_FIELDS, Flight, record_of, sent_values, tally_of
from zeroband_ext._training.holdings import Holding, Piece, local_of
from zeroband_ext._training.journal import Journal
from zeroband_ext._training.layout import Slot
from zeroband_ext._training.notes import notes_of
from zeroband_ext._training.record import Entry, Record
from zeroband_ext._training.revision import GENERATION, Revisions
from zeroband_ext._training.sameness import Sameness
from zeroband_ext._training.schedule import Tally
from zeroband_ext._training.selection import MOMENT
from zeroband_ext._training.structure import BARE_MARK, Structure

MAX_BAD_ROUNDS = 3
SAMPLED_ROUNDS = 2
# Bare tensors with at least this part of the moving weights' values are taken for their masters.
MASTERS_AT_LEAST = 0.1
RETRY_SECONDS = 1

# For a slot, by key of the state: a local tensor, and the piece of it to start from.
Source = Callable[[Slot], Mapping[str, tuple[Tensor, Piece]]]


class Trainer(abc.ABC):
    """Trains one model in the run. `optimized` lists the tensors that the script may train."""

    structure: Structure

    def __init__(
        self, island: Island, settings: Settings, optimized: Callable[[], list[Tensor]]
    ) -> None:
        self.island = island
        self.settings = settings
        self.optimized = optimized
        self.scope: Collection[Tensor] | None = None  # If set, no other tensor is ever shared.
        self.tally = Tally([0] * settings.fragments)
        self.lineage: Json = {
            **dict.fromkeys((*LINEAGE_FIELDS, "model", "revision", "end"), 0),
            **{"first": island.name, "revising": False},
        }
        self.holdings: dict[Tensor, Holding] = {}
        self.joined = self.resumed = False
        self.version = 0  # Rises whenever the structure or the shared tensors change.
        self.generation = 1  # A script may train several models in turn.
        self.moving_on = False  # It waits for the other islands to reach this model.
        self.rounds = 0
        self.hidden: set[Tensor] = set()  # Modules' weights that bare tensors seem to stand for.
        self.ending = Ending(settings)
        self.changes = Changes()
        self.coverage = Coverage()
        self.bystanders = Bystanders()
        self.revisions = Revisions(self)
        self.journal = Journal(island)
        self._averages = Averages(island)
        self._flight: Flight | None = None
        self._slots: list[Slot] = []
        self._sameness: Sameness | None = None
        self._adaptable = True
        self._rounds_sent = 0
        self._bad_rounds = 0
        self._latest_islands = self._most_islands = 0  # In its rounds.
        self._resumed_islands = 0
        self._origin = 0  # The id of the state from which the offered one was made.
        self._state_note: Json = {}

    @property
    def global_step(self) -> int:
        if self.ending.finished:
            return max(int(self.lineage["step"]), self.ending.total)
        flying = self._flight.steps if self._flight else 0
        return int(self.lineage["step"]) + flying + self.tally.steps - self.tally.round_at

    @property
    def model(self) -> list[Json]:
        return list(self._merged["model"])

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
    def _conditions(self, holdings: Sequence[Holding]) -> list[str]:
        """What islands must have in common besides the model."""

    @abc.abstractmethod
    def _fill(self, source: Source) -> Iterable[tuple[Piece, Tensor]]:
        """Sets up the new state. Returns the values that identify it."""

    @abc.abstractmethod
    def _arrays(self, slot: Slot) -> dict[str, Tensor]:
        """The slot's share of the state, by its key in a checkpoint."""

    @abc.abstractmethod
    def _take_state(self, ticket: _core.Ticket, outcome: Json) -> None:
        """After a round that moved nothing, in which the island may have taken the run's state."""

    def start_again(self, load: Load, agreed: bool) -> Bases | None:
        """Acts on weights that the script has loaded. Returns them if they are the new anchor."""
        return None

    def use_structure(self, structure: Structure) -> None:
        self.structure = structure
        self.version += 1
        self.coverage.watch(structure, self.holdings, set(layout.shapes_in(self.model)))
        self._averages.watch(structure, self.holdings)

    def _lay_out(
        self, structure: Structure, holdings: Sequence[Holding], start: Callable[[Holding], Tensor]
    ) -> None:
        """Makes an empty state. `start` gives the values that true replicas have in common."""
        settings, ranks = self.settings, self.island.ranks
        conditions = self._conditions(holdings)
        conditions += [GENERATION.format(self.generation)] if self.generation > 1 else []
        self._merged = ranks.agree(
            MOMENT,
            lambda: [piece for each in holdings for piece in layout.describe(each, start(each))],
            lambda described: layout.merge(described, settings.fragments, conditions),
        )
        self.holdings = {holding.parameter: holding for holding in holdings}
        self._slots = layout.slots_of(self._merged, holdings, ranks.rank)
        self._slots_of: dict[Tensor, list[int]] = defaultdict(list)
        for index, slot in enumerate(self._slots):
            self._slots_of[slot.holding.parameter].append(index)
        self.use_structure(structure)
        self._averages.agree_on_buffers(any(layout.PAIRED_MARK in p["name"] for p in self.model))
        self._traits = fingerprints.traits(ranks, MOMENT, self._frozen, self._device)
        self._state = self._empty_state()

    @property
    def _frozen(self) -> list[Holding]:
        own = {p for root in self.structure.roots if not root.suspected for p in root.parameters}
        return [each for each in self.coverage.others if each.parameter in own]

    @property
    def _device(self) -> torch.device:
        return next((each.device for each in self.structure.parameters), torch.device("cpu"))

    def _empty_state(self) -> _core.OuterState:
        settings = self.settings
        offer = {key: self._merged[key] for key in ("model", "layout")}
        return _core.OuterState(
            json.dumps({**offer, "traits": self._traits, "adaptable": False}),
            self.island.ranks.rank,
            settings.mode == "diloco",
            getattr(_core.Codec, settings.codec),
            settings.outer_lr,
            settings.outer_momentum,
            settings.fragments,
        )

    def _identify(self, values: Iterable[tuple[Piece, Tensor]]) -> None:
        digest = fingerprints.of_values(self.island.ranks, MOMENT, values)
        self.lineage["id"] = fingerprints.identify(self._origin, digest)

    def prepare(
        self,
        structure: Structure,
        holdings: Sequence[Holding],
        saved: Mapping[Tensor, Entry],
        check_weights: bool = True,
    ) -> None:
        """Takes stock of the tensors to share and of their loaded state, within the island."""
        ranks, mode = self.island.ranks, self.settings.mode
        resumed, whole = resume.settle(ranks, holdings, saved, mode, check_weights)
        saved = {
            p: each for p, each in saved.items() if resumed and record.decode(each[record.HEADER])
        }

        def arrays(holding: Holding) -> dict[str, Tensor]:
            entry = saved.get(holding.parameter, {})
            if record.ANCHOR not in entry or not holding.pieces:
                return {record.ANCHOR: holding.local()}
            return {
                k: record.local_array(entry, k, holding) for k in (record.ANCHOR, record.MOMENTUM)
            }

        self._lay_out(structure, holdings, lambda each: arrays(each)[record.ANCHOR])
        values = self._fill(lambda s: {k: (v, s.piece) for k, v in arrays(s.holding).items()})
        self._restore(resumed, saved)
        self._constants = Constants(structure, self.coverage.trained)
        self.bystanders.find(structure)
        self._origin = self.lineage["id"]
        if not (whole and mode == "diloco"):
            self._identify(values)

    def rebuild(
        self,
        structure: Structure,
        holdings: Sequence[Holding],
        bases: Bases,
        fresh: Collection[Tensor],
    ) -> None:
        """Shares other tensors. Those that were shared keep their state, unless `fresh`."""
        kept: dict[Tensor, dict[int, dict[str, Tensor]]] = defaultdict(dict)
        for slot in self._slots:
            if slot.holding.parameter not in fresh and not slot.holding.resized:
                kept[slot.holding.parameter][slot.piece.start] = self._arrays(slot)

        def base(holding: Holding) -> Tensor:
            saved, local = bases.get(holding.parameter), holding.local()
            return saved if saved is not None and saved.shape == local.shape else local

        def start(holding: Holding) -> Tensor:
            first = next(iter(kept[holding.parameter].values()), {})
            return first[record.ANCHOR] if first else base(holding)

        def source(slot: Slot) -> dict[str, tuple[Tensor, Piece]]:
            if arrays := kept[slot.holding.parameter].get(slot.piece.start):
                return {key: (values, slot.piece.alone()) for key, values in arrays.items()}
            return {record.ANCHOR: (base(slot.holding), slot.piece)}

        if (flight := self._flight) is not None:  # From a checkpoint, and of the old tensors.
            self.tally.take_back(self._fragment, flight.weight, flight.steps)
            self._flight = None
        self._lay_out(structure, holdings, start)
        if self.joined:
            self._origin = self.lineage["id"]
        self._identify(self._fill(source))
        self.journal.forget_norms()

    def succeed(self, previous: "Trainer", steps: int) -> None:
        """Takes the place of the script's previous model, in the same run. It has taken `steps`."""
        self.generation, self.moving_on = previous.generation + 1, True
        self.journal = previous.journal
        self.ending.earlier_steps = previous.steps_in_all - (steps if self.joined else 0)

    def continue_lineage(self, previous: "Trainer", steps: int) -> None:
        """Once it is prepared. `steps` were taken before it was seen to be the next model."""
        carried = ("history", "round", "work", "islands")
        self.lineage.update({key: previous.lineage[key] for key in carried}, end=0)
        self.lineage["first"] = self.island.name
        self.lineage["revision"] = previous.lineage["revision"] + 1
        self.lineage["id"] = fingerprints.identify(self.lineage["id"], self.generation)
        if steps:
            self.lineage["step"] += steps
            self.tally.steps = self.tally.round_at = self.tally.steps + steps
            self.tally.forget_progress()

    @property
    def steps_in_all(self) -> int:
        return self.ending.earlier_steps + self.tally.steps

    def _restore(self, resumed: Record | None, saved: Mapping[Tensor, Entry]) -> None:
        self.lineage.update({key: getattr(resumed, key, 0) for key in LINEAGE_FIELDS})
        self.resumed = resumed is not None
        self._resumed_islands = self.lineage["islands"]
        self._flight = None
        if resumed is None:
            self.tally = Tally([0] * self.settings.fragments)
            return
        self.tally, resends = tally_of(resumed, self.settings)
        if resends:
            hosts = [
                sent_values(slot, saved, self._arrays(slot).get(record.ANCHOR))
                if slot.fragment == self._fragment
                else None
                for slot in self._slots
            ]
            self._flight = Flight(hosts, resumed.flight_weight, resumed.flight_steps, copied=True)

    @property
    def _fragment(self) -> int:
        return int(self.lineage["round"]) % self.settings.fragments

    def entry(self, parameter: Tensor) -> Entry:
        """A copy of the parameter's outer state, for a checkpoint. It never communicates."""
        holding, tally, flight = self.holdings[parameter], self.tally, self._flight
        if not (self.joined or self.resumed) or holding.resized:
            return record.template(parameter, self.settings)
        saved = record_of(self.settings.mode, self.lineage, self.island.index, tally, flight)
        count = holding.own().numel()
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

    def conform(self, outcome: Json) -> None:
        """The run has another model. An island that cannot take it is refused at its next offer."""
        self._adaptable = self.revisions.conform(outcome)

    def _enter(self) -> tuple[_core.Ticket, Json]:
        """Offers the prepared state to the run, and waits for a place in it."""
        island, first, ending = self.island, not self.joined, self.ending
        if first:
            self.journal.model(self.model, sum(map(size_of, self._frozen)), self.holdings)
        if self.resumed and first and not self._unshared_steps and not self.moving_on:
            at_end = ending.reached(self.tally.steps, self.global_step)
            self.lineage["end"] = ending.total if at_end and self.settings.total_steps else 0
        deadline = time.monotonic() + self.settings.round_timeout
        while True:
            island.core.attach(self._state, json.dumps(self.lineage), self._adaptable)
            ticket = island.begin(kind="join", total=ending.total, revises=self.moving_on)
            with torch.profiler.record_function("zeroband::join"):
                outcome = island.wait(ticket, self._snapshot)
            if outcome["model"] is None:
                break
            self.conform(outcome)
            # A run that has gone on to a later model may come back, as from a probe.
            late = self.generation > 1 and not self.moving_on and not self._adaptable
            if late and island.ranks.agree(MOMENT, lambda: time.monotonic() < deadline, all):
                self._adaptable = True
                time.sleep(RETRY_SECONDS)
        self.joined, self.moving_on = True, False
        self.lineage = outcome["state"]
        island.mark("started")
        if first:
            self._greet(ticket, outcome)
        return ticket, outcome

    def _greet(self, ticket: _core.Ticket, outcome: Json) -> None:
        island, adopted = self.island, ticket.adopted() is not None
        if self.journal.rounds == 0:
            self.journal.restart_clock()
        places = json.loads(ticket.places())
        fingerprints.compare_traits(places, island.id, self.settings.vary_data, self._device)
        if island.ranks.rank == 0:
            self._sameness = Sameness(self.structure.modules)
        self.journal.arrival(self.lineage, self.tally.steps, adopted, self.resumed)
        if not outcome["ballot"]:
            self._take_buffers(adopted)

    def _take_buffers(self, adopted: bool) -> None:
        """For an island that has joined without going through a round: at the next one."""
        fresh = self.lineage["step"] == 0 and not self.resumed
        self._averages.newcomer = self.lineage["first"] != self.island.name if fresh else adopted

    def _snapshot(self) -> bytes:
        raise NotImplementedError("only modes without an outer step send snapshots")

    def _count_steps(self, count: int = 1) -> None:
        self.tally.steps += count
        if self._sameness:
            self._sameness.count_step()

    def _behind_masters(self, moving: Sequence[Holding]) -> list[Holding]:
        """Of weights that train outside the rounds, those whose masters may be shared unmatched."""
        bare = sum(math.prod(p["shape"]) for p in self.model if p["name"].startswith(BARE_MARK))
        modules = [each for each in moving if not each.name.startswith(BARE_MARK)]
        return modules if bare >= MASTERS_AT_LEAST * sum(map(size_of, modules)) else []

    def _look_around(self, levelled: Sequence[Holding] = ()) -> tuple[Json, bool]:
        """Before a round. Returns this rank's note, and whether it asks for a revision.

        The islands will take the mean of the `levelled` tensors after the round.
        """
        if self.structure.changed():
            self.revisions.resurvey()
        by_hand = [] if self.scope else self.bystanders.look(self.structure, self.coverage.trained)
        if by_hand:
            self.changes.bases |= dict.fromkeys(by_hand)
            self.revisions.resurvey()
        found = self.coverage.look()
        moving = [each for each in found.trained if each.parameter not in self.changes.bases]
        moving = [each for each in moving if not each.names <= self.changes.local]
        if self.scope is not None:
            moving = [each for each in (*moving, *found.rewritten) if each.parameter in self.scope]
            found.rewritten = []
        elif hidden := self._behind_masters(moving):
            self.hidden |= {each.parameter for each in hidden}
            moving = [each for each in moving if each.parameter not in self.hidden]
        proposal = self.revisions.proposal(moving)
        self._state_note = self._averages.note(found.rewritten, levelled)
        self._state_note |= self._constants.note(self.structure)
        return {**proposal, **self._state_note}, bool(proposal)

    def _launch(
        self, flight: Flight, note: Json, digest: int = 0, revises: bool = False, last: bool = False
    ) -> None:
        if self._sameness:
            self._rounds_sent += 1
            early = self._rounds_sent <= SAMPLED_ROUNDS and flight.weight > 0
            sent = zip(self._slots if early else (), flight.hosts, strict=False)
            pairs = [(h, self._arrays(s).get(record.ANCHOR)) for s, h in sent if h is not None]
            note = {**note, **self._sameness.note(pairs)}
        self._flight = flight
        flight.ticket = self.island.begin(
            staging.arrays_of(flight.hosts),
            digest,
            kind="round",
            weight=flight.weight,
            steps=flight.steps,
            note=json.dumps({**note, "steps": True} if flight.weight else note),
            revises=revises,
            total=self.ending.total,
            last=last,
        )

    def _land(self, flight: Flight) -> tuple[_core.Ticket, Json]:
        assert flight.ticket is not None
        outcome = self.island.wait(flight.ticket, self._snapshot)
        self._flight = None
        if outcome["model"] is None:
            self.lineage = outcome["state"]
        return flight.ticket, outcome

    def poll(self, note: Json) -> Json:
        """Within a revision: a round that only carries notes."""
        flight = Flight([], 0, 0, copied=False)
        flight.ticket = self.island.begin(
            kind="round", note=json.dumps(note), revises=True, total=self.ending.total
        )
        ticket, outcome = self._land(flight)
        if outcome["model"] is None:
            self._take_state(ticket, outcome)
        return outcome

    def _own_part(self, outcome: Json) -> Json | None:
        return next(
            (each for each in outcome["contributors"] if each["id"] == self.island.id), None
        )

    def _share_state(self, outcome: Json) -> bool:
        """After a round, or a join that went through one. True if it has written to weights."""
        if outcome["ballot"]:
            self._latest_islands = len(outcome["contributors"])
            self._most_islands = max(self._most_islands, self._latest_islands)
            written = {each.parameter for each in self._averages.after_round(outcome)}
            self.coverage.resample([h for h in self.coverage.others if h.parameter in written])
            return bool(written)
        return False

    def _learn_of_end(self) -> bool:
        """True if the run has ended just now."""
        ending, before = self.ending, self.ending.finished
        ending.learn(self.lineage["end"])
        if not ending.finished or before:
            return False
        self._averages.keep_final()
        if self._averages.newcomer and self.settings.buffers == "shared":
            log.warning("this island came after the last round, so its buffers are its own")
        if self.resumed and self._resumed_islands > 1 and self._most_islands == 1:
            log.warning(
                "this island resumed a run of %d islands, and has met none of them. If they "
                "finished before it came back, their final model is not this one",
                self._resumed_islands,
            )
        return True

    def _review(self, outcome: Json, flight: Flight) -> None:
        """Logs a round that has been applied, and stops an island that keeps spoiling them."""
        own = self._own_part(outcome)
        if own is None:
            return
        self.rounds += 1
        self._constants.compare(outcome, self.island)
        self.journal.round(outcome, self.tally.steps, time.monotonic() - flight.began)
        if self._sameness:
            notes = {each["name"]: notes_of(each)[0] for each in outcome["contributors"]}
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

    def review_saves(self) -> None:
        """Once the script is done with the model."""
        if self._sameness:
            self._sameness.stop()

    def close(self) -> None:
        if self.joined:
            self.journal.summary(self.steps_in_all)
        short = self.ending.total > self.steps_in_all and not self.ending.finished
        if short and self._latest_islands < self._most_islands:
            log.warning(
                "this island stops at step %d of %d, and others had left before its last round, so "
                "the run has no final model. One turn of each optimizer counts as one step",
                *(self.tally.steps, self.ending.total),
            )
        self.review_saves()
