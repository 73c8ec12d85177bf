"""A round that has begun, and how a checkpoint keeps it and the count of steps."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from zeroband_ext import _core
from zeroband_ext._config.settings import Settings
from zeroband_ext._session.session import Json
from zeroband_ext._training import record, staging
from zeroband_ext._training.layout import Slot
from zeroband_ext._training.record import Entry, Record
from zeroband_ext._training.schedule import Tally

STATE_VERSION_FIELDS = ("id", "history", "round", "work", "step", "islands")


@dataclass
class RoundInFlight:
    """The core reads `hosts`, one for each slot of the round's fragment, until it is done."""

    host_tensors: list[Tensor | None]
    weight: int
    steps: int
    copied: bool
    work: _core.Ticket | None = None
    began: float = field(default_factory=time.monotonic)


def record_of(
    mode: str, state_version: Json, index: int, tally: Tally, flight: RoundInFlight | None
) -> Record:
    return Record(
        mode=record.MODES.index(mode),
        **{key: state_version[key] for key in STATE_VERSION_FIELDS},
        index=index,
        steps=tally.steps,
        round_at=tally.round_at,
        gap=tally.gap,
        flying=int(flight is not None),
        flight_weight=flight.weight if flight else 0,
        flight_steps=flight.steps if flight else 0,
        sent_at=tuple(tally.sent_at),
    )


def tally_of(saved: Record, settings: Settings) -> tuple[Tally, bool]:
    """Also whether a round in flight can be sent again. If not, its steps go into the next."""
    tally = Tally([*saved.sent_at], saved.steps, saved.round_at, saved.gap)
    alike = len(saved.sent_at) == settings.fragments
    resends = bool(saved.flying) and alike and record.SENT in record.arrays_for(settings)
    if saved.flying and not resends:
        tally.take_back(saved.round % len(saved.sent_at), saved.flight_weight, saved.flight_steps)
    if not alike:
        tally.sent_at = [min(tally.sent_at)] * settings.fragments
    return tally, resends


def sent_values(slot: Slot, saved: Mapping[Tensor, Entry], anchor: Tensor | None) -> Tensor:
    entry = saved.get(slot.local_parameter.parameter, {})
    if record.SENT in entry:
        sent = record.local_array(entry, record.SENT, slot.local_parameter)
        return staging.on_host(sent, slot.shard, copy=True)
    # A parameter that was added since has not moved.
    return torch.zeros(slot.shard.count, device="cpu") if anchor is None else anchor.clone()
