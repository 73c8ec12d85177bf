"""Moves a trainer's schedule and arrays to and from checkpoint entries."""

import json
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from zeroband_ext import _core
from zeroband_ext._config.settings import Settings
from zeroband_ext._model.local_parameters import LocalParameter, Shard, local_of
from zeroband_ext._training import record, staging
from zeroband_ext._training.layout import Slot
from zeroband_ext._training.record import Entry, Plan, Record, RecordWithPlan

VERSION_FIELDS = ("id", "history", "round", "work", "step", "islands")
COUNT_FIELDS = ("steps", "round_at", "gap")
PLAN_FIELDS = ("fragment", "gap", "seconds", "overlap", "lr", "momentum")
CODEC_FIELDS = ("codec_up", "codec_down")


def record_of(
    schedule: _core.Schedule, settings: Settings, index: int, has_residual: bool
) -> Record:
    saved = json.loads(schedule.save())
    version, counts, flight = saved["version"], saved["counts"], saved["in_flight"]
    codecs = {key: getattr(_core.Codec, version["plan"][key]).value for key in CODEC_FIELDS}
    flags = record.PINNED * schedule.pinned | record.HAS_RESIDUAL * has_residual
    flags |= record.AMENDED * bool(schedule.amendment)
    return RecordWithPlan(
        mode=record.MODES.index(settings.mode),
        index=index,
        **{key: version[key] for key in VERSION_FIELDS},
        **{key: counts[key] for key in COUNT_FIELDS},
        flying=int(flight is not None),
        flight_weight=flight["weight"] if flight else 0,
        flight_steps=flight["steps"] if flight else 0,
        sent_at=tuple(counts["sent_at"]),
        plan=Plan(**{key: version["plan"][key] for key in PLAN_FIELDS}, **codecs, flags=flags),
        peak=version["peak"],
        loaded=version["loaded"],
        run=record.run_number(settings.run),
    )


def restore(schedule: _core.Schedule, saved: Record | None) -> None:
    if saved is None:
        schedule.restore(None)
        return
    version = {key: getattr(saved, key) for key in VERSION_FIELDS}
    version["tuning"] = {"pinned": bool(record.flags_of(saved) & record.PINNED)}
    if isinstance(saved, RecordWithPlan):
        codecs = {key: _core.Codec(getattr(saved.plan, key)).name for key in CODEC_FIELDS}
        version["plan"] = {**vars(saved.plan), **codecs}
        version |= {"peak": saved.peak, "loaded": saved.loaded}
    counts = {key: getattr(saved, key) for key in (*COUNT_FIELDS, "sent_at")}
    flight = {"weight": saved.flight_weight, "steps": saved.flight_steps} if saved.flying else None
    schedule.restore(json.dumps({"version": version, "counts": counts, "in_flight": flight}))


def restore_damaged(schedule: _core.Schedule, saved: Record | None) -> None:
    """A state with id 0 is none to offer. It only tells the run how much work there has been."""
    restore(schedule, saved)
    if saved is None:
        schedule.restore(json.dumps({"version": {"work": 1}, "counts": {"sent_at": [0]}}))
    schedule.take_back_round()
    schedule.set_state_id(0)


def entry_of(
    local_parameter: LocalParameter,
    header: Record,
    shards: Iterable[tuple[Shard, Mapping[str, Tensor]]],
    settings: Settings,
    checksums: record.Checksums,
) -> Entry:
    """A copy of each shard's arrays, which are given by their keys."""
    parameter, count = local_parameter.parameter, local_parameter.own().numel()
    unsealed = record.unsealed_arrays(header)
    keys = [key for key in record.arrays_for(settings) if key != record.RESIDUAL]
    keys += [record.RESIDUAL] * (record.RESIDUAL in unsealed)
    entry = {key: record.blank_like(parameter, count) for key in keys}
    if record.SENT in entry:  # Most of it stays zero: at most one fragment is in flight.
        record.release_zeros(entry[record.SENT])
    for shard, arrays in shards:
        for key in arrays.keys() & entry.keys():
            staging.write(local_of(entry[key]), shard, arrays[key])
    if unsealed and record.is_saved_whole(local_parameter):
        checksums = checksums._replace(own=checksums.own + record.checksum_of(entry, unsealed))
    seal = record.seal_of(local_parameter)
    return {record.HEADER: record.encode(header, seal, checksums), **entry}


def sent_values(slot: Slot, saved: Mapping[Tensor, Entry], anchor: Tensor | None) -> Tensor:
    entry = saved.get(slot.local_parameter.parameter, {})
    if record.SENT in entry:
        sent = record.local_array(entry, record.SENT, slot.local_parameter)
        return staging.on_host(sent, slot.shard, copy=True)
    # A parameter that was added since has not moved.
    return torch.zeros(slot.shard.count, device="cpu") if anchor is None else anchor.clone()
