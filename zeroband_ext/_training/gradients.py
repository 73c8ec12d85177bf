"""ddp and dpu: islands average their gradients at every step, and so stay bit-identical."""

from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from zeroband_ext import _core
from zeroband_ext._model.local_parameters import LocalParameter, Shard, is_dtensor, local_of
from zeroband_ext._session.session import Json, Session
from zeroband_ext._training import snapshot, staging
from zeroband_ext._training.fingerprints import identify
from zeroband_ext._training.layout import Slot
from zeroband_ext._training.notes import said_in
from zeroband_ext._training.round_in_flight import RoundInFlight
from zeroband_ext._training.trainer import Source, Trainer

# Comparing weights reads all of them, so it is not done at every step.
ROUNDS_PER_DIGEST = 32

Mean = list[Tensor | None] | None


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_plain(each) for each in value]
    return float(value) if isinstance(value, Tensor) else value


def _rates_of(group: Mapping[str, Any]) -> Json:
    """The learning rate, and whatever else a schedule may change."""
    names = ("lr", "momentum", "betas", "weight_decay")
    return {name: _plain(group[name]) for name in names if name in group}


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
    def __init__(
        self,
        session: Session,
        optimized: Callable[[], list[Tensor]],
        optimizers: Callable[[], Sequence[Optimizer]],
    ) -> None:
        super().__init__(session, session.settings, optimized)
        self._all_optimizers = optimizers
        self._entered = False
        self._rates: list[list[Json]] = []
        self._unlike_frozen = False
        self._final: list[tuple[LocalParameter, Tensor]] = []

    def _optimizers(self, tensors: Container[Tensor] | None = None) -> list[Optimizer]:
        """Those of the shared tensors. One island may have others, as for a probe."""
        shared = self.local_parameters if tensors is None else tensors

        def is_ours(optimizer: Optimizer) -> bool:
            held = [each for group in optimizer.param_groups for each in group["params"]]
            return not held or any(each in shared for each in held)

        return list(filter(is_ours, self._all_optimizers()))

    def _conditions(self, local_parameters: Sequence[LocalParameter]) -> list[str]:
        local = [local_parameter.local() for local_parameter in local_parameters]
        kinds = ", ".join(sorted({f"{each.dtype} on {each.device.type}" for each in local}))
        optimizers = self._optimizers(
            {local_parameter.parameter for local_parameter in local_parameters}
        )
        names = ", ".join(type(each).__name__ for each in optimizers)
        values = sum(
            shard.count for local_parameter in local_parameters for shard in local_parameter.shards
        )
        return [
            f"{self.session.ranks.size} ranks with {values} values on the first, {kinds}, and "
            f"{names} (in {self.settings.mode} mode islands need one shape and device type)"
        ]

    def _arrays(self, slot: Slot) -> dict[str, Tensor]:
        return {}

    def _fill(self, source: Source) -> Iterable[tuple[Shard, Tensor]]:
        self._entered = False
        return self._weights()

    def _weights(self) -> Iterable[tuple[Shard, Tensor]]:
        return ((s.shard, staging.on_host(s.local_parameter.local(), s.shard)) for s in self._slots)

    def _snapshot(self) -> bytes:
        return snapshot.pack(self.local_parameters, self._optimizers())

    def sync(self) -> None:
        """Islands are equal after every step already."""

    def land(self) -> None:
        if self._flight and self._flight.work:
            self._receive(self._flight)

    def average(self, overflowed: bool, opens_step: bool) -> None:
        """Puts the mean that this turn applies in place of the island's own gradients.

        An iteration with several backward passes holds several rounds; the first opens its step.
        """
        with torch.profiler.record_function("zeroband::round"):
            self.structure.reshard()
            self._stale, delayed = overflowed, self.settings.mode == "dpu"
            landed, mean, counted = False, None, False
            while not self.ending.finished:
                if not self._entered:
                    landed, mean = self._join()
                    if not landed and self._learn_of_end():
                        return
                if self._entered and self._flight:  # In ddp mode, an interrupt cut its wait short.
                    landed, mean = True, self._receive(self._flight)
                    if delayed and self._entered and self._learn_of_end():
                        return
                if not self._entered:
                    continue
                if opens_step and not counted:
                    counted = True
                    self._count_steps()
                if delayed:
                    self._send(comparable=mean is not None, steps=int(opens_step))
                elif not landed:
                    mean = self._receive(self._send(comparable=True, steps=int(opens_step)))
                if self._entered:
                    self.tally.send(0)
                    self._install(mean)
                    return

    def step(self, count: int = 1) -> None:
        """Follows each iteration."""
        ending = self.ending
        if ending.finished:
            ending.count_idle_step()
            self.restore(self.local_parameters)
            self._averages.restore_final()
        else:
            if ending.total and ending.reached(self.tally.steps, self.global_step):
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

    def _join(self) -> tuple[bool, Mean]:
        work, outcome = self._enter()
        self._entered = True
        if work.adopted() is None:
            if self._flight is not None:
                self._launch(self._flight, self._note())
            return False, None
        self._flight = None
        # A newcomer to a live run has been through a round, and applies its mean with the rest.
        host_tensors: list[Tensor | None] = [
            staging.on_host(slot.local_parameter.local(), slot.shard, copy=True)
            for slot in (self._slots if outcome["ballot"] else ())
        ]
        mean = self._take(work, outcome, host_tensors)
        self._conclude(outcome)
        return bool(outcome["ballot"]), mean

    def _note(self) -> Json:
        return {"rates": [list(map(_rates_of, each.param_groups)) for each in self._optimizers()]}

    def _send(self, comparable: bool, steps: int) -> RoundInFlight:
        number, copy, changes = (
            self.state_version["round"],
            self.settings.mode == "dpu",
            self.changes,
        )
        checks = number % ROUNDS_PER_DIGEST == 1
        look = checks or changes.bases or changes.extras or self.settings.buffers == "shared"
        resized = any(each.resized for each in self.local_parameters.values())
        note, revises = self._inspect_model() if look or resized else ({}, False)
        host_tensors: list[Tensor | None] = [
            None
            if resized
            else staging.on_host(_gradient_of(slot.local_parameter), slot.shard, copy)
            for slot in self._slots
        ]
        weight = 0 if self._stale else 1
        digest = 0
        if comparable and checks and not resized:
            digest = sum(staging.digest(values, shard) for shard, values in self._weights()) % 2**64
        last = bool(self.ending.total) and self.ending.reached(self.tally.steps, self.global_step)
        if self.session.ranks.rank == 0:
            frozen = sorted(h.name for h in self.local_parameters.values() if not _is_trained(h))
            note = {**note, **self._note(), "frozen": identify(frozen)}
        flight = RoundInFlight(host_tensors, weight, weight * steps, copy)
        self._launch(flight, note, digest, revises, last)
        return flight

    def _receive(self, flight: RoundInFlight) -> Mean:
        work, outcome = self._land(flight)
        if outcome["model"] is not None:
            self._entered = False
            self.conform(outcome)
            return None
        mean = self._take(work, outcome, flight.host_tensors)
        if not self.state_version["revising"]:
            self._review(outcome, flight)
        self._conclude(outcome)
        return mean

    def _conclude(self, outcome: Json) -> None:
        if self.state_version["revising"]:
            self._entered = False
            self.revisions.carry_out(outcome)
        else:
            self._share_state(outcome)

    def _take_state(self, work: _core.Ticket, outcome: Json) -> None:
        self._take(work, outcome, [])

    def _take(self, work: _core.Ticket, outcome: Json, host_tensors: list[Tensor | None]) -> Mean:
        if (adopted := work.adopted()) is not None:
            self._state = adopted
            self._stale = True
            if (packed := work.snapshot()) is not None:
                snapshot.unpack(memoryview(packed), self.local_parameters, self._optimizers())
        self._state.apply(work, staging.arrays_of(host_tensors))
        notes = said_in(outcome, "rates")
        self._rates = next(notes, [])
        self._unlike_frozen = len(set(said_in(outcome, "frozen"))) > 1
        return host_tensors if any(each["weight"] for each in outcome["contributors"]) else None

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
        """Gives the optimizer the longest-serving island's rates. Returns how to undo that."""
        own = [(group, dict(group)) for group in optimizer.param_groups]
        position = self._optimizers().index(optimizer)
        theirs = self._rates[position] if position < len(self._rates) else []
        changed = []
        for (group, before), rates in zip(own, theirs, strict=False):
            for name, value in _rates_of(before).items():
                new: Any = rates.get(name, value)
                if new != value:
                    changed.append((group, name, before[name]))
                    if isinstance(before[name], Tensor):
                        new = torch.full_like(before[name], new)
                    group[name] = tuple(new) if isinstance(new, list) else new

        def undo() -> None:
            for group, name, value in changed:
                group[name] = value

        return undo
