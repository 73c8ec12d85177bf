"""ddp and dpu: islands average their gradients at every step, and so stay bit-identical."""

import contextlib
import json
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from zeroband_ext import _core
from zeroband_ext._config.log import log, printable
from zeroband_ext._core import Effect, StepAction
from zeroband_ext._model.local_parameters import LocalParameter, Shard, is_dtensor, local_of
from zeroband_ext._session.session import Json, Session
from zeroband_ext._training import damage, signals, snapshot, staging
from zeroband_ext._training.copies import keeps_no_copy
from zeroband_ext._training.fingerprints import identify
from zeroband_ext._training.layout import Slot
from zeroband_ext._training.notes import said_in
from zeroband_ext._training.rates import Rates
from zeroband_ext._training.record import Entry
from zeroband_ext._training.round_in_flight import Arrays, RoundInFlight
from zeroband_ext._training.selection import MOMENT
from zeroband_ext._training.trainer import Trainer
from zeroband_ext._training.training_state import Source

Mean = Arrays | None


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
        self._unlike_frozen = self._unlike_arithmetic = False
        self._held: RoundInFlight | None = None  # Until the last mean has left its place.
        self._stepping = False  # From an iteration's first optimizer until its end.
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

    def shared_values(self, slot: Slot) -> Tensor:
        return staging.values_of(slot.local_parameter.local(), slot.shard)

    def _fill(self, source: Source, with_residual: bool) -> Iterable[tuple[Shard, Tensor]]:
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
            try:
                self._with_others(self._average, overflowed, opens_step)
            finally:
                self._release()

    def _release(self) -> None:
        with signals.deferred() if self._held else contextlib.nullcontext():
            if (flight := self._held) is not None:
                self._held = None
                self.buffers.release(flight, self._mode, after_writes=True)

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
        self.leave_step()
        self._heed_stop()
        ending.stop_the_stack()

    def leave_step(self) -> None:
        if self._stepping:
            self._stepping = False
            self.session.gate.end_change()

    def before_optimizer(self) -> None:
        """The weights are the run's state here, and there is no anchor to go back to at the end."""
        if not self._stepping:
            self.session.gate.begin_change()
            self._stepping = True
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

    def _arithmetic(self) -> str:
        """In words, what makes equal gradients give other bits in the weights."""
        optimizers, module = self._optimizers(), torch.get_device_module(self._device)
        groups = [group for each in optimizers for group in each.param_groups]
        kinds = {"fused" if group.get("fused") else "unfused" for group in groups}
        kinds |= {f"foreach={g['foreach']}" for g in groups if g.get("foreach") is not None}
        # Only sums and matrix products depend on the kind of GPU.
        reduces = any(
            type(each).__name__ in ("Muon", "Adafactor") or not keeps_no_copy(each)
            for each in optimizers
        )
        if reduces and hasattr(module, "get_device_name"):
            kinds.add(f"on {module.get_device_name(self._device)}")
        return " ".join(sorted(kinds))

    def _compare_arithmetic(self, outcome: Json) -> None:
        if len(kinds := set(said_in(outcome, "arithmetic"))) > 1 and not self._unlike_arithmetic:
            self._unlike_arithmetic = True
            log.warning(
                "the islands' optimizers compute in different ways (%s). If their weights drift "
                "apart, islands fetch the state again and again, or stop; make them alike, or use "
                "ZEROBAND_MODE=diloco",
                printable("; ".join(sorted(map(str, kinds)))),
            )

    def _send(self, copy: bool) -> None:
        changes, checks = self.changes, self.schedule.compares_weights
        look = checks or changes.bases or changes.extras or self.settings.buffers == "shared"
        resized = any(each.resized for each in self.local_parameters.values())
        note, revises = self.inspection.look() if look or resized else ({}, False)
        gradients = [None if resized else _gradient_of(s.local_parameter) for s in self._slots]
        digest = 0
        # In dpu, islands hold the same weights only if they are about to apply the same mean.
        if checks and not resized and (not copy or self._mean is not None):
            digest = sum(staging.digest(values, shard) for shard, values in self._weights()) % 2**64
        if self.session.ranks.rank == 0:
            frozen = sorted(h.name for h in self.local_parameters.values() if not _is_trained(h))
            note = {**note, **self._note(), "frozen": identify(frozen)}
            if self.rounds == 0 or checks:
                note["arithmetic"] = self._arithmetic()
        with signals.deferred():
            flight = self.buffers.stage(gradients, overlapped=copy)
            operation = self.schedule.begin(self.ending.at_last_step(), revises)
            self._launch(flight, gradients, operation, note, digest)
            self._held = flight if copy else None

    def _receive(self) -> None:
        flight = self._flight
        assert flight is not None
        self._release()
        work, outcome = self._land(flight)
        with self._taking(work, [] if flight.overlapped else flight.received):
            effect = self.schedule.finish(work)
            self._end_round()
            self._outer_steps.settle()
            if effect != Effect.conform:
                self._take(work, outcome, flight.received)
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

    def _room_for(self, work: _core.Work) -> Arrays:
        """A newcomer to a live run has been through a round, whose mean needs room."""
        if work.adopted() is None or not json.loads(work.outcome())["ballot"]:
            return []
        dtypes = (staging.host_dtype(slot.local_parameter.local()) for slot in self._slots)
        pairs = zip(self._slots, dtypes, strict=True)
        return [torch.empty(slot.shard.count, dtype=dtype, device="cpu") for slot, dtype in pairs]

    def _take_state(self, effect: Effect, work: _core.Work, outcome: Json, out: Arrays) -> None:
        self._mean = None
        self._outer_steps.settle()
        if effect == Effect.adopt:
            self._flight = None
            self._take(work, outcome, out)
        elif effect == Effect.resend and self._flight is not None:
            self._resend(self._flight, self._note())

    def _take(self, work: _core.Work, outcome: Json, mean: Arrays) -> None:
        if (adopted := work.adopted()) is not None:
            self._mode = adopted
            if (packed := work.snapshot()) is not None:
                snapshot.unpack(memoryview(packed), self.local_parameters, self._optimizers())
        self._compare_arithmetic(outcome)
        self._rates.choose(outcome)
        self._unlike_frozen = len(set(said_in(outcome, "frozen"))) > 1
        weighty = any(each["weight"] for each in outcome["contributors"])
        self._mean = mean if weighty else None

    def _install(self, mean: Mean) -> None:
        for slot, host in zip(self._slots, mean or (), strict=False):
            if host is not None:
                staging.write(
                    _gradient_of(slot.local_parameter), slot.shard, host, non_blocking=True
                )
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
