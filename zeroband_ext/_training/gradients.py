"""ddp and dpu: islands average their gradients at every step, and so stay bit-identical."""

import json
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from zeroband_ext import _core
from zeroband_ext._core import Effect, StepAction
from zeroband_ext._model.local_parameters import LocalParameter, Shard, is_dtensor, local_of
from zeroband_ext._session.session import Json, Session
from zeroband_ext._training import damage, signals, snapshot, staging
from zeroband_ext._training.fingerprints import identify
from zeroband_ext._training.layout import Slot
from zeroband_ext._training.notes import said_in
from zeroband_ext._training.rates import Rates
from zeroband_ext._training.record import Entry
from zeroband_ext._training.round_in_flight import RoundInFlight
from zeroband_ext._training.selection import MOMENT
from zeroband_ext._training.trainer import Source, Trainer

Mean = list[Tensor | None] | None


def _is_trained(local_parameter: LocalParameter) -> bool:
    return local_parameter.parameter.requires_grad or not isinstance(
        local_parameter.parameter, torch.nn.Parameter
    )


def _gradient_of(local_parameter: LocalParameter) -> Tensor:
    parameter: Any = local_parameter.parameter
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    if parameter.grad.layout != torch.strided:
        raise TypeError(
            f"the gradient of {local_parameter.name} is sparse; use ZEROBAND_MODE=diloco"
        )
    if is_dtensor(parameter) and parameter.grad.placements != parameter.placements:
        parameter.grad = parameter.grad.redistribute(placements=parameter.placements)
    return local_of(parameter.grad)


class GradientTrainer(Trainer):
    schedule: _core.GradientSchedule

    def __init__(
        self,
        session: Session,
        optimized: Callable[[], list[Tensor]],
        optimizers: Callable[[], Sequence[Optimizer]],
    ) -> None:
        super().__init__(session, session.settings, optimized, _core.GradientSchedule)
        self._all_optimizers = optimizers
        self._mean: Mean = None  # The latest, until the turn applies it.
        self._rates = Rates()
        self._unlike_frozen = False
        self._final: list[tuple[LocalParameter, Tensor]] = []

    def _optimizers(self) -> list[Optimizer]:
        """Those of the shared tensors. One island may have others, as for a probe."""

        def is_ours(optimizer: Optimizer) -> bool:
            held = [each for group in optimizer.param_groups for each in group["params"]]
            return not held or any(each in self.local_parameters for each in held)

        return list(filter(is_ours, self._all_optimizers()))

    def _make_mode(self, offer: Json) -> _core.Mode:
        shared = self.local_parameters.values()
        local = [each.local() for each in shared]
        kinds = ", ".join(sorted({f"{each.dtype} on {each.device.type}" for each in local}))
        names = ", ".join(type(each).__name__ for each in self._optimizers())
        values = sum(shard.count for each in shared for shard in each.shards)
        ranks = self.session.ranks
        twins = ranks.agree(MOMENT, self._snapshot_key, lambda keys: list(map(keys.index, keys)))
        copies = f" and {len(set(twins))} distinct states" if len(set(twins)) < ranks.size else ""
        own = (
            f"{ranks.size} ranks with {values} values on the first{copies}, {kinds}, and {names} "
            f"(in {self.settings.mode} mode islands need one shape and device type)"
        )
        offer = {**offer, "hardware": own, "pause_for_joins": True, "twins": twins}
        return _core.GradientMean(json.dumps(offer), ranks.rank)

    def _snapshot_key(self) -> int:
        """Equal on ranks whose snapshots are. Only torch's own optimizers are known to be alike."""
        rank, layout, optimizers = (
            self.session.ranks.rank,
            self._merged["layout"],
            self._optimizers(),
        )
        stock = all(type(each).__module__.startswith("torch.optim.") for each in optimizers)
        names = {p: each.name for p, each in self.local_parameters.items()}
        held = [
            [names.get(p) for g in each.param_groups for p in g["params"]] for each in optimizers
        ]
        groups = [rank in group for group in layout["groups"]]
        return identify(groups, sorted(names.values()), held, stock or str(rank))

    def _arrays(self, slot: Slot) -> dict[str, Tensor]:
        return {}

    def _fill(self, source: Source) -> Iterable[tuple[Shard, Tensor]]:
        return self._weights()

    def _find_damage(self, saved: Mapping[Tensor, Entry]) -> str:
        return damage.find_damaged_gradient(self.session, self.local_parameters.values(), saved)

    def _weights(self) -> Iterable[tuple[Shard, Tensor]]:
        return ((s.shard, staging.on_host(s.local_parameter.local(), s.shard)) for s in self._slots)

    def _snapshot(self) -> _core.Buffer:
        return snapshot.pack(self.local_parameters, self._optimizers())

    def sync(self) -> None:
        """Islands are equal after every step already."""

    def land(self) -> None:
        if self._flight and self._flight.work:
            self._with_others(self._receive)
            self._mean = None  # No turn is open to apply it.

    def average(self, overflowed: bool, opens_step: bool) -> None:
        """Puts the mean that this turn applies in place of the island's own gradients.

        An iteration with several backward passes holds several rounds; the first opens its step.
        """
        with torch.profiler.record_function("zeroband::round"):
            self._with_others(self._average, overflowed, opens_step)

    def _average(self, overflowed: bool, opens_step: bool) -> None:
        self.structure.reshard()
        schedule = self.schedule
        schedule.open_turn(opens_step, overflowed)
        while not schedule.finished:
            action = schedule.next()
            if action == StepAction.join:
                self._conclude(self._enter())
                if not schedule.landed and self._learn_of_end():
                    break
            elif action == StepAction.finish:
                self._receive()
                if schedule.delayed and schedule.joined and self._learn_of_end():
                    break
            else:
                if schedule.count_step():
                    self._on_step()
                if action == StepAction.none:
                    schedule.close_turn()
                    self._install(self._mean)
                    break
                self._send(copy=action == StepAction.begin_overlapped)
        self._mean = None

    def _abandon(self) -> None:
        """The island's own gradients must not move the weights, which stay the run's."""
        super()._abandon()
        self._install(self._mean)
        self._mean = None

    def step(self, count: int = 1) -> None:
        """Follows each iteration."""
        ending = self.ending
        if ending.finished:
            ending.count_idle_step()
            self.restore(self.local_parameters)
            self._averages.restore_final()
        else:
            if ending.at_last_step():
                self.land()
            self._learn_of_end()
        ending.stop_the_stack()

    def keep_final_model(self) -> None:
        """Before a step after the end. There is no anchor to go back to."""
        if not self.ending.finished:
            self._final = []
        elif not self._final:
            self._final = [
                (h, h.local().to("cpu", copy=True)) for h in self.local_parameters.values()
            ]

    def restore(self, tensors: Collection[Tensor]) -> None:
        self.structure.reshard()
        for local_parameter, values in self._final:
            if local_parameter.parameter in tensors and not local_parameter.resized:
                local_parameter.publish(local_parameter.local().copy_(values))

    def _note(self) -> Json:
        return self._rates.note(self._optimizers(), self.schedule.steps)

    def _send(self, copy: bool) -> None:
        changes, checks = self.changes, self.schedule.compares_weights
        look = checks or changes.bases or changes.extras or self.settings.buffers == "shared"
        resized = any(each.resized for each in self.local_parameters.values())
        note, revises = self.inspection.look() if look or resized else ({}, False)
        host_tensors: list[Tensor | None] = [
            None
            if resized
            else staging.on_host(_gradient_of(slot.local_parameter), slot.shard, copy)
            for slot in self._slots
        ]
        digest = 0
        # In dpu, islands hold the same weights only if they are about to apply the same mean.
        if checks and not resized and (not copy or self._mean is not None):
            digest = sum(staging.digest(values, shard) for shard, values in self._weights()) % 2**64
        if self.session.ranks.rank == 0:
            frozen = sorted(h.name for h in self.local_parameters.values() if not _is_trained(h))
            note = {**note, **self._note(), "frozen": identify(frozen)}
        with signals.deferred():
            operation = self.schedule.begin(self.ending.at_last_step(), revises)
            self._launch(RoundInFlight(host_tensors, copy), operation, note, digest)

    def _receive(self) -> None:
        flight = self._flight
        assert flight is not None
        work, outcome = self._land(flight)
        with signals.deferred():
            effect = self.schedule.finish(work)
            self._flight = None
            if effect != Effect.conform:
                self._take(work, outcome, flight.host_tensors)
        if effect == Effect.conform:
            self.conform(outcome)
            return
        if not self.schedule.version.revising:
            self._review(outcome, flight)
        self._conclude(outcome)

    def _conclude(self, outcome: Json) -> None:
        if self.schedule.version.revising:
            self.revisions.carry_out(outcome)
        else:
            self._share_state(outcome)

    def _take_state(self, effect: Effect, work: _core.Work, outcome: Json) -> None:
        self._mean = None
        if effect == Effect.adopt:
            self._flight = None
            # A newcomer to a live run has been through a round, whose mean needs room.
            slots = self._slots if outcome["ballot"] else ()
            room = [staging.on_host(s.local_parameter.local(), s.shard, copy=True) for s in slots]
            self._take(work, outcome, [*room])
        elif effect == Effect.resend and self._flight is not None:
            self._launch(self._flight, self.schedule.resend(), self._note())

    def _take(self, work: _core.Work, outcome: Json, host_tensors: list[Tensor | None]) -> None:
        if (adopted := work.adopted()) is not None:
            self._mode = adopted
            if (packed := work.snapshot()) is not None:
                snapshot.unpack(memoryview(packed), self.local_parameters, self._optimizers())
        self._mode.apply(work, staging.arrays_of(host_tensors))
        self._rates.choose(outcome)
        self._unlike_frozen = len(set(said_in(outcome, "frozen"))) > 1
        weighty = any(each["weight"] for each in outcome["contributors"])
        self._mean = host_tensors if weighty else None

    def _install(self, mean: Mean) -> None:
        for slot, host in zip(self._slots, mean or (), strict=False):
            if host is not None:
                staging.write(_gradient_of(slot.local_parameter), slot.shard, host)
        for parameter, local_parameter in self.local_parameters.items():
            # What one island has frozen and another trains must move on both.
            if mean is None or not (self._unlike_frozen or _is_trained(local_parameter)):
                parameter.grad = None
            elif is_dtensor(parameter):
                _gradient_of(local_parameter)  # A rank with an empty shard steps it too.
        for parameter in self.changes.bases:  # It may not move before the islands share it.
            parameter.grad = None

    def impose_rates(self, optimizer: Optimizer) -> Callable[[], None]:
        """Gives the optimizer the run's rates. Returns how to undo that."""
        return self._rates.impose(optimizer, self._optimizers().index(optimizer))
