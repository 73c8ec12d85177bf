"""What an island offers to the run: a layout and a state, made from weights or a checkpoint."""

import abc
import json
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from zeroband_ext import _core
from zeroband_ext._config.settings import Settings
from zeroband_ext._model import loads
from zeroband_ext._model.local_parameters import LocalParameter, Shard
from zeroband_ext._session.session import Json, Session, listed
from zeroband_ext._training import (
    fingerprints,
    host_memory,
    layout,
    record,
    resume,
    saved_state,
    signals,
)
from zeroband_ext._training.attendance import Attendance
from zeroband_ext._training.averages import Averages
from zeroband_ext._training.changes import Bases
from zeroband_ext._training.checksums import StateChecksums
from zeroband_ext._training.coverage import Coverage, size_of
from zeroband_ext._training.layout import Slot
from zeroband_ext._training.outer_steps import CHANGED_AFTER_FORK, OuterSteps
from zeroband_ext._training.policy import policy_of
from zeroband_ext._training.record import Entry
from zeroband_ext._training.round_buffers import RoundBuffers
from zeroband_ext._training.round_in_flight import RoundInFlight
from zeroband_ext._training.selection import MOMENT
from zeroband_ext._training.structure import Structure

# For a slot, by key of the state: a local tensor, and the shard of it to start from.
Source = Callable[[Slot], Mapping[str, tuple[Tensor, Shard]]]


class TrainingState(abc.ABC):
    """One rank's part of it. Nothing here waits for another island: that is for `Trainer`."""

    structure: Structure

    def __init__(
        self,
        session: Session,
        settings: Settings,
        schedule: Callable[[str, int, str], _core.Schedule],
    ) -> None:
        self.session = session
        self.settings = settings  # With what `zeroband set` has changed.
        self._own_settings = settings
        self.schedule = schedule(json.dumps(policy_of(settings)), session.id, session.name)
        self.local_parameters: dict[Tensor, LocalParameter] = {}
        self.joined = self.resumed = False
        self.structure_serial = 0  # Rises whenever the structure or the shared tensors change.
        self.generation = 1  # A script may train several models in turn.
        self.checksums = StateChecksums(session)
        self.coverage = Coverage()
        self._averages = Averages(session, settings, self.schedule)
        self._attendance = Attendance()
        self._outer_steps = OuterSteps(session)
        self._flight: RoundInFlight | None = None
        self._slots: list[Slot] = []
        self._loaded = loads.Evidence()
        self._other_run = False  # The checkpoint was saved under another ZEROBAND_RUN.
        self._was_amended = False  # The checkpoint's run had other settings than its islands.
        self._damaged = False  # It has no state of its own to offer.
        self._origin = 0  # The id of the state from which the offered one was made.

    @property
    def model(self) -> Json:
        model: Json = self._merged["model"]
        return model

    @property
    def slots(self) -> list[Slot]:
        """A new list whenever the model is laid out."""
        return self._slots

    @abc.abstractmethod
    def shared_values(self, slot: Slot) -> Tensor:
        """As all islands have them. For another thread, which has pinned the session's gate."""

    @abc.abstractmethod
    def _make_mode(self, offer: Json) -> _core.Mode:
        """An empty state, for this offer with what the mode adds to it."""

    @abc.abstractmethod
    def _fill(self, source: Source, with_residual: bool) -> Iterable[tuple[Shard, Tensor]]:
        """Sets up the new state. Returns the values that identify it."""

    @property
    def _has_residual(self) -> bool:
        return False

    @abc.abstractmethod
    def _arrays(self, slot: Slot) -> dict[str, Tensor]:
        """The slot's share of the state, by its key in a checkpoint."""

    @abc.abstractmethod
    def _find_damage(self, saved: Mapping[Tensor, Entry]) -> str:
        """In the state that has just been filled from these entries."""

    @abc.abstractmethod
    def _on_prepared(self) -> None: ...

    @abc.abstractmethod
    def _on_rebuilt(self) -> None: ...

    def use_structure(self, structure: Structure) -> None:
        self.structure = structure
        self.structure_serial += 1
        self.coverage.watch(structure, self.local_parameters, set(layout.shapes_in(self.model)))
        self._averages.watch(structure, self.local_parameters)

    def _lay_out(
        self,
        structure: Structure,
        local_parameters: Sequence[LocalParameter],
        start: Callable[[LocalParameter], Tensor],
    ) -> None:
        """Makes an empty state. `start` gives the values that true replicas have in common."""
        settings, ranks = self.settings, self.session.ranks
        policy = json.loads(self.schedule.policy)
        self._outer_steps.settle()
        self._merged = layout.agree(
            ranks,
            local_parameters,
            start,
            policy["fragments"],
            self.generation,
            policy["tuned"] and not policy["given"]["fragments"],
        )
        self.local_parameters = {
            local_parameter.parameter: local_parameter for local_parameter in local_parameters
        }
        self.use_structure(structure)
        self._averages.agree_on_buffers(any(each["paired"] for each in self.model["parameters"]))
        self._mode = self._make_mode(
            {
                **self._merged,
                "policy": policy,
                "settings": listed(self._own_settings),
                "traits": fingerprints.traits(ranks, MOMENT, self._frozen, self._device),
                "loaded": self._loaded.score,
                "other_run": self._other_run,
                "frozen_values": sum(map(size_of, self._frozen)),
            }
        )
        self._slots = layout.slots_of(self._merged, self._mode, local_parameters)
        host_memory.check(self.session, settings, self._slots, self._mode.sharers().size)
        self.buffers = RoundBuffers(self.session, self._mode.sharers(), self._slots)
        self.checksums.lay_out(self.model, self._slots)
        self._slots_of: dict[Tensor, list[int]] = defaultdict(list)
        for index, slot in enumerate(self._slots):
            self._slots_of[slot.local_parameter.parameter].append(index)

    @property
    def _frozen(self) -> list[LocalParameter]:
        own = {p for root in self.structure.roots if not root.suspected for p in root.parameters}
        return [each for each in self.coverage.others if each.parameter in own]

    @property
    def _device(self) -> torch.device:
        return next((each.device for each in self.structure.parameters), torch.device("cpu"))

    def _identify(self, values: Iterable[tuple[Shard, Tensor]]) -> None:
        digest = fingerprints.of_values(self.session.ranks, MOMENT, values)
        self._name_state(self._origin, digest)

    def _name_state(self, *parts: int) -> None:
        self.schedule.set_state_id(0 if self._damaged else fingerprints.identify(*parts))
        self._note_checksums()

    def _note_checksums(self) -> None:
        self.checksums.note(self._mode, self.schedule.version.id)

    def prepare(
        self,
        structure: Structure,
        local_parameters: Sequence[LocalParameter],
        saved: Mapping[Tensor, Entry],
        check_weights: bool = True,
    ) -> None:
        """Takes stock of the tensors to share and of their loaded state, within the island."""
        ranks, mode = self.session.ranks, self.settings.mode
        evidence = ranks.agree(MOMENT, lambda: loads.on_this_rank(local_parameters), loads.combine)
        self._loaded = loads.Evidence(*evidence)
        loaded = bool(self._loaded.models or self._loaded.read_a_file)
        verdict = resume.settle(ranks, local_parameters, saved, mode, check_weights, loaded)
        if verdict.damage and not saved:
            self._loaded = loads.Evidence()  # So that another island's copy of them founds the run.
        values = self._start_from(structure, local_parameters, verdict)
        if verdict.usable:  # The checksums can be tested only on the state that has been made.
            verdict = verdict.after_checksums(self._find_damage(verdict.entries))
            if not verdict.usable:
                values = self._start_from(structure, local_parameters, verdict)
        self._restore(verdict)
        self._on_prepared()
        self._origin = self.schedule.version.id
        if verdict.whole and mode == "diloco":
            self._note_checksums()
        else:
            self._identify(values)

    def _start_from(
        self,
        structure: Structure,
        local_parameters: Sequence[LocalParameter],
        verdict: resume.Verdict,
    ) -> Iterable[tuple[Shard, Tensor]]:
        """Makes the state from the loaded entries, and from the weights where there is none."""
        self._other_run = verdict.is_of_another_run(self.settings.run)

        keys = [record.ANCHOR, record.MOMENTUM]
        saved_residual = verdict.usable and record.flags_of(verdict.record) & record.HAS_RESIDUAL
        if with_residual := bool(
            saved_residual and record.RESIDUAL in record.arrays_for(self.settings)
        ):
            keys.append(record.RESIDUAL)

        def arrays(local_parameter: LocalParameter) -> dict[str, Tensor]:
            entry = verdict.entries.get(local_parameter.parameter, {})
            if record.ANCHOR not in entry or not local_parameter.shards:
                return {record.ANCHOR: local_parameter.local()}
            return {k: record.local_array(entry, k, local_parameter) for k in keys if k in entry}

        self._lay_out(structure, local_parameters, lambda each: arrays(each)[record.ANCHOR])
        return self._fill(
            lambda s: {k: (v, s.shard) for k, v in arrays(s.local_parameter).items()}, with_residual
        )

    def rebuild(
        self,
        structure: Structure,
        local_parameters: Sequence[LocalParameter],
        bases: Bases,
        fresh: Collection[Tensor],
    ) -> None:
        """Shares other tensors. Those that were shared keep their state, unless `fresh`."""
        kept: dict[Tensor, dict[int, dict[str, Tensor]]] = defaultdict(dict)
        for slot in self._slots:
            if slot.local_parameter.parameter not in fresh and not slot.local_parameter.resized:
                kept[slot.local_parameter.parameter][slot.shard.start] = self._arrays(slot)

        def base(local_parameter: LocalParameter) -> Tensor:
            saved, local = bases.get(local_parameter.parameter), local_parameter.local()
            return saved if saved is not None and saved.shape == local.shape else local

        def start(local_parameter: LocalParameter) -> Tensor:
            first = next(iter(kept[local_parameter.parameter].values()), {})
            return first[record.ANCHOR] if first else base(local_parameter)

        def source(slot: Slot) -> dict[str, tuple[Tensor, Shard]]:
            if arrays := kept[slot.local_parameter.parameter].get(slot.shard.start):
                return {key: (values, slot.shard.alone()) for key, values in arrays.items()}
            return {record.ANCHOR: (base(slot.local_parameter), slot.shard)}

        with_residual = self._has_residual
        with self.session.gate.changing(), signals.deferred():
            self._take_back_round()  # From a checkpoint, and of the old tensors.
            self._lay_out(structure, local_parameters, start)
            if self.joined:
                self._origin = self.schedule.version.id
            self._identify(self._fill(source, with_residual))
        self._on_rebuilt()

    def _restore(self, verdict: resume.Verdict) -> None:
        resumed, saved, self._damaged = verdict.record, verdict.entries, bool(verdict.damage)
        restore = saved_state.restore_damaged if self._damaged else saved_state.restore
        restore(self.schedule, resumed)
        self._was_amended = bool(record.flags_of(resumed) & record.AMENDED)
        self.resumed = resumed is not None or self._damaged
        self._attendance.in_checkpoint = self.schedule.version.islands if resumed else 0
        self._flight = None
        if self.schedule.in_flight:
            host_tensors = [
                saved_state.sent_values(slot, saved, self._arrays(slot).get(record.ANCHOR))
                if slot.fragment in range(*self.schedule.fragments)
                else None
                for slot in self._slots
            ]
            self._flight = RoundInFlight(host_tensors, overlapped=True)

    def entry(self, parameter: Tensor) -> Entry:
        """A copy of the parameter's outer state, for a checkpoint. It never communicates."""
        local_parameter = self.local_parameters[parameter]
        sound = (self.joined or self.resumed) and not self._damaged and self._outer_steps.is_whole()
        if not sound or local_parameter.resized:
            return record.template(parameter, self.settings)
        flight = None if self.settings.tuned else self._flight  # Its steps go into the next.
        if flight is not None and not self.buffers.wait_until_staged(flight):
            self._take_back_round()
            flight = None

        def arrays(index: int) -> dict[str, Tensor]:
            sent = flight.sent[index] if flight else None
            return self._arrays(self._slots[index]) | ({} if sent is None else {record.SENT: sent})

        header = saved_state.record_of(
            self.schedule, self.settings, self.session.index, self._has_residual
        )
        shards = ((self._slots[each].shard, arrays(each)) for each in self._slots_of[parameter])
        checksums = self.checksums.of(local_parameter, self._slots_of[parameter])
        entry = saved_state.entry_of(local_parameter, header, shards, self.settings, checksums)
        if not (self.session.in_this_process or self._mode.sharers().is_as_at_fork()):
            raise RuntimeError(CHANGED_AFTER_FORK)
        return entry

    def _take_back_round(self) -> None:
        """Its steps go into the next."""
        self.schedule.take_back_round()
        self._flight = None
