"""ddp and dpu: islands average their gradients at every step, and so stay bit-identical."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from zeroband_ext import _core
from zeroband_ext._island import Island, Json
from zeroband_ext._training import snapshot, staging
from zeroband_ext._training.holdings import Holding, Piece, is_dtensor, local_of
from zeroband_ext._training.layout import Slot
from zeroband_ext._training.record import Entry
from zeroband_ext._training.trainer import Flight, Trainer, notes_of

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


def _gradient_of(holding: Holding) -> Tensor:
    parameter: Any = holding.parameter
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    if parameter.grad.layout != torch.strided:
        raise TypeError(f"the gradient of {holding.name} is sparse; use ZEROBAND_MODE=diloco")
    if is_dtensor(parameter) and parameter.grad.placements != parameter.placements:
        parameter.grad = parameter.grad.redistribute(placements=parameter.placements)
    return local_of(parameter.grad)


class GradientTrainer(Trainer):
    def __init__(self, island: Island, optimizers: Callable[[], Sequence[Optimizer]]) -> None:
        super().__init__(island, island.settings)
        self._optimizers = optimizers
        self._entered = False
        self._rates: list[list[Json]] = []

    def _conditions(self) -> list[str]:
        local = [holding.local() for holding in self.models.trained]
        kinds = ", ".join(sorted({f"{each.dtype} on {each.device.type}" for each in local}))
        optimizers = ", ".join(type(each).__name__ for each in self._optimizers())
        values = sum(piece.count for holding in self.models.trained for piece in holding.pieces)
        return [
            f"{self.island.ranks.size} ranks with {values} values on the first, {kinds}, and "
            f"{optimizers} (in {self.settings.mode} mode islands need one shape and device type)"
        ]

    def _arrays(self, slot: Slot) -> dict[str, Tensor]:
        return {}

    def _fill(self, saved: Mapping[Tensor, Entry]) -> Iterable[tuple[Piece, Tensor]]:
        self._entered = False
        return self._weights()

    def _weights(self) -> Iterable[tuple[Piece, Tensor]]:
        return ((s.piece, staging.on_host(s.holding.local(), s.piece)) for s in self._slots)

    def _snapshot(self) -> bytes:
        return snapshot.pack(self.holdings, self._optimizers())

    def extend(self, added: Sequence[Tensor]) -> None:
        if self._flight:  # The mean in flight was taken over fewer parameters, and is dropped.
            self._receive(self._flight)
        self._prepare_with(added)

    def sync(self) -> None:
        """Islands are equal after every step already."""

    def average(self, scale: Tensor | None, overflowed: bool) -> None:
        """Puts the mean that this step applies in place of the island's own gradients."""
        with torch.profiler.record_function("zeroband::round"):
            self.models.reshard()
            gradients = {
                h: _gradient_of(h)
                for h in self.holdings.values()
                if h.pieces or is_dtensor(h.parameter)
            }
            if scale is not None:
                for gradient in gradients.values():
                    gradient.div_(scale.to(gradient.device))
            self._stale = overflowed
            landed, mean = (False, None) if self._entered else self._join()
            delayed = self.settings.mode == "dpu"
            if self._flight:  # In ddp mode, an interrupt has cut the last step's wait short.
                landed, mean = True, self._receive(self._flight)
            self._count_step()
            if delayed:
                self._send(gradients, comparable=mean is not None)
            elif not landed:
                mean = self._receive(self._send(gradients, comparable=True))
            else:
                self.tally.send(0)
            self._install(mean, gradients)

    def _join(self) -> tuple[bool, Mean]:
        replay = self._flight
        ticket, outcome = self._enter()
        self._entered = True
        if ticket.adopted() is None:
            if replay is not None:
                self._launch(replay, self._note())
            return False, None
        self._flight = None
        # A newcomer to a live run has been through a round, and applies its mean with the rest.
        hosts: list[Tensor | None] = [
            staging.on_host(slot.holding.local(), slot.piece, copy=True)
            for slot in (self._slots if outcome["ballot"] else ())
        ]
        return bool(outcome["ballot"]), self._take(ticket, outcome, hosts)

    def _note(self) -> Json:
        return {"rates": [list(map(_rates_of, each.param_groups)) for each in self._optimizers()]}

    def _send(self, gradients: Mapping[Holding, Tensor], comparable: bool) -> Flight:
        copy = self.settings.mode == "dpu"
        hosts: list[Tensor | None] = [
            staging.on_host(gradients[slot.holding], slot.piece, copy) for slot in self._slots
        ]
        self.tally.send(0)
        weight = 0 if self._stale else 1
        digest = 0
        if comparable and self.lineage["round"] % ROUNDS_PER_DIGEST == 1:
            digest = sum(staging.digest(values, piece) for piece, values in self._weights()) % 2**64
        flight = Flight(hosts, weight, weight, copy)
        self._launch(flight, self._note(), digest)
        return flight

    def _receive(self, flight: Flight) -> Mean:
        ticket, outcome = self._land(flight)
        mean = self._take(ticket, outcome, flight.hosts)
        self._review(outcome, flight)
        return mean

    def _take(self, ticket: _core.Ticket, outcome: Json, hosts: list[Tensor | None]) -> Mean:
        if (adopted := ticket.adopted()) is not None:
            self._state = adopted
            self._stale = True
            if (packed := ticket.snapshot()) is not None:
                snapshot.unpack(memoryview(packed), self.holdings, self._optimizers())
        self._state.apply(ticket, staging.arrays_of(hosts))
        notes = (notes_of(each).get("rates") for each in outcome["contributors"])
        self._rates = next(filter(None, notes), [])
        return hosts if any(each["weight"] for each in outcome["contributors"]) else None

    def _install(self, mean: Mean, gradients: Mapping[Holding, Tensor]) -> None:
        for slot, host in zip(self._slots, mean or (), strict=False):
            if host is not None:
                staging.write(gradients[slot.holding], slot.piece, host)
        for parameter in self.holdings:
            if mean is None or not parameter.requires_grad:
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
