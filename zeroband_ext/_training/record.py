"""The outer state's format in a checkpoint: a few tensors beside each parameter's inner state.

The arrays are float32, on the host, in the parameter's own layout. The header is the same on
every rank, and always has the same length, so that any release's template can receive it.
"""

import contextlib
import dataclasses
import struct
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zeroband_ext import _core
from zeroband_ext._config.settings import Settings
from zeroband_ext._model.local_parameters import (
    LocalParameter,
    checksum,
    is_dtensor,
    is_wrapper,
    local_of,
)
from zeroband_ext._torch import private

PREFIX = "zeroband_"
HEADER, ANCHOR, MOMENTUM, SENT = (PREFIX + key for key in ("header", "anchor", "momentum", "sent"))
RESIDUAL = PREFIX + "residual"
ARRAYS = (ANCHOR, MOMENTUM, SENT, RESIDUAL)
FORMAT_VERSION = 4
OLDEST_FORMAT_VERSION = 1
HEADER_LENGTH = 96
# A plain optimizer casts what it loads to floating point, which this number does not survive.
CANARY = 0x5A45524F42414E45
SEAL_POSITION = 2
# Since format 2.
PLAN_POSITION = 82
PLAN_LAYOUT = struct.Struct("<IIqdqqqdd")
PLAN_NUMBERS = struct.Struct("<8q")
# Since format 3. A checksum of 0 means that there is none.
TOTAL_POSITION, SHAPES_POSITION = 90, 91
RUN_POSITION = 92
RUN_LAYOUT = struct.Struct("<dII")
RUN_NUMBERS = struct.Struct("<2q")
OWN_POSITION, HEADER_CHECKSUM_POSITION = 94, 95
# Since format 4, the plan's flags: the tuner leaves the run alone; the residual has been saved.
PINNED, HAS_RESIDUAL = 1, 2
AMENDED = 4  # By `zeroband set`. The flag only serves a warning.
# The only numbers that differ between the parameters of one checkpoint.
PARAMETER_POSITIONS = (SEAL_POSITION, OWN_POSITION)
MODES = ("", "diloco", "ddp", "dpu")

Entry = dict[str, Tensor]


class StaleError(Exception):
    """The outer state does not belong to the weights beside it."""


class DamageError(StaleError):
    """The outer state is not as it was saved."""


class Checksums(NamedTuple):
    """Of the anchor and momentum."""

    total: int = 0  # Over all parameters,
    shapes: int = 0  # which have these shapes.
    own: int = 0  # Of this parameter alone, with its unsealed arrays, if it was saved whole.


@dataclass(frozen=True)
class Record:
    mode: int  # In MODES; 0 marks a template, which holds no state.
    id: int
    history: int
    round: int
    work: int
    step: int
    islands: int
    index: int
    steps: int
    round_at: int
    gap: int
    flying: int  # 1 if a round was in flight, with the following weight and steps.
    flight_weight: int
    flight_steps: int
    sent_at: tuple[int, ...]


NUMBERS = len(dataclasses.fields(Record)) - 1


@dataclass(frozen=True)
class Plan:
    """The `RoundPlan` of the next round, with its codecs as numbers."""

    fragment: int
    flags: int
    gap: int
    seconds: float
    overlap: int
    codec_up: int
    codec_down: int
    lr: float
    momentum: float


@dataclass(frozen=True)
class RecordWithPlan(Record):
    plan: Plan
    peak: float = 0  # These two are `StateVersion`'s.
    loaded: int = 0
    run: int = 0  # From `run_number`; 0 if it is not known.


def run_number(name: str) -> int:
    return zlib.crc32(name.encode()) or 1


def flags_of(record: Record | None) -> int:
    """Format 1 has no plan, and is from before there was a tuner."""
    if isinstance(record, RecordWithPlan):
        return record.plan.flags
    return 0 if record is None else PINNED


def arrays_for(settings: Settings) -> list[str]:
    """Those that a load may need. A save leaves out a residual that has never been used."""
    if settings.mode == "diloco":
        sent = [SENT] if settings.overlap and not settings.tuned else []
        coarse = settings.tuned or settings.codec == "int2"
        return [ANCHOR, MOMENTUM, *sent, *([RESIDUAL] if coarse else [])]
    return [SENT] if settings.mode == "dpu" else []


def _checksum_of_header(numbers: list[int]) -> int:
    covered = numbers[:HEADER_CHECKSUM_POSITION]
    for position in PARAMETER_POSITIONS:
        covered[position] = 0
    return 1 + zlib.crc32(struct.pack(f"<{len(covered)}q", *covered))


def encode(record: Record | None, seal: int = 0, checksums: Checksums | None = None) -> Tensor:
    numbers = [FORMAT_VERSION, CANARY, seal]
    if record is not None:
        numbers += [*[*vars(record).values()][:NUMBERS], len(record.sent_at), *record.sent_at]
    if isinstance(record, RecordWithPlan):
        total, shapes, own = checksums or Checksums()
        numbers += [0] * (PLAN_POSITION - len(numbers))
        numbers += PLAN_NUMBERS.unpack(PLAN_LAYOUT.pack(*vars(record.plan).values()))
        run = RUN_NUMBERS.unpack(RUN_LAYOUT.pack(record.peak, record.loaded, record.run))
        numbers += [total, shapes, *run, own]
    signed = [(number + 2**63) % 2**64 - 2**63 for number in numbers]
    padded = signed + [0] * (HEADER_LENGTH - len(signed))
    if record is not None:
        padded[HEADER_CHECKSUM_POSITION] = _checksum_of_header(padded)
    return torch.tensor(padded, dtype=torch.int64, device="cpu")


def checksums_in(header: Tensor) -> Checksums:
    positions = (TOTAL_POSITION, SHAPES_POSITION, OWN_POSITION)
    return Checksums(*(int(header[position]) % 2**64 for position in positions))


def _is_intact(numbers: list[int]) -> bool:
    """Templates and earlier formats have no checksum. Zeros elsewhere are no excuse for that."""
    if numbers[HEADER_CHECKSUM_POSITION]:
        return numbers[HEADER_CHECKSUM_POSITION] == _checksum_of_header(numbers)
    is_template = not any(numbers[SEAL_POSITION:])
    return numbers[1] == CANARY and (is_template or OLDEST_FORMAT_VERSION <= numbers[0] < 3)


def _was_cast(numbers: list[int]) -> bool:
    """A cast changes more than the canary, and leaves neither it nor the version at zero."""
    if numbers[1] in (0, CANARY) or numbers[0] < OLDEST_FORMAT_VERSION:
        return False
    repaired = [numbers[0], CANARY, *numbers[2:]]
    return numbers[HEADER_CHECKSUM_POSITION] != _checksum_of_header(repaired)


def decode(header: Any) -> Record | None:
    numbers = header.tolist() if isinstance(header, Tensor) and header.ndim == 1 else []
    if numbers and numbers[0] > FORMAT_VERSION:
        raise ValueError(
            f"the checkpoint's outer state has format version {numbers[0]}, and this zeroband "
            f"reads version {OLDEST_FORMAT_VERSION} up to version {FORMAT_VERSION}; "
            "upgrade zeroband-ext, unless the file is damaged"
        )
    if len(numbers) != HEADER_LENGTH:
        raise ValueError(f"the checkpoint's {HEADER} is damaged")
    if header.is_floating_point() or _was_cast(numbers):
        raise StaleError("it was saved again by an optimizer that ran without zeroband")
    if not _is_intact(numbers):
        raise DamageError(f"a {HEADER} does not match its checksum")
    count, *rest = numbers[3 + NUMBERS :]
    fields: list[Any] = [number % 2**64 for number in numbers[3 : 3 + NUMBERS]]
    fields.append(tuple(rest[:count]))
    if not fields[0]:
        return None
    plan = PLAN_NUMBERS.pack(*numbers[PLAN_POSITION:][:8])
    if not any(plan):
        return Record(*fields)
    fields.append(Plan(*PLAN_LAYOUT.unpack(plan)))
    fields += RUN_LAYOUT.unpack(RUN_NUMBERS.pack(*numbers[RUN_POSITION:][:2]))
    return RecordWithPlan(*fields)


def _is_unsharded(local_parameter: LocalParameter) -> bool:
    """Only then may its header have checksums of its own: ranks cannot consult during a save."""
    return local_parameter.whole and not is_dtensor(local_parameter.parameter)


def seal_of(local_parameter: LocalParameter, dtype: torch.dtype | None = None) -> int:
    """A checksum of the weights; 0 for a shard.

    It is taken in the module's dtype: a resume may rebuild master weights from the module's.
    """
    if not _is_unsharded(local_parameter):
        return 0
    return checksum(local_parameter.own().to(dtype or local_parameter.model_dtype))


def is_saved_whole(local_parameter: LocalParameter) -> bool:
    """A flat master tensor may hold several whole parameters."""
    return _is_unsharded(local_parameter) and len(local_parameter.shards) == 1


def unsealed_arrays(record: Record) -> list[str]:
    """Those of a checkpoint that the core's seals do not cover."""
    return [SENT] * record.flying + [RESIDUAL] * bool(flags_of(record) & HAS_RESIDUAL)


def checksum_of(entry: Entry, keys: Iterable[str]) -> int:
    return sum(checksum(local_of(entry[key])) for key in keys if key in entry)


def blank_like(parameter: Tensor, count: int | None = None) -> Tensor:
    """`count` is the number of local values, which FSDP1 hides while it has gathered weights."""
    if count is not None and count != local_of(parameter).numel():
        return torch.zeros(count, dtype=torch.float32, device="cpu")
    if is_dtensor(parameter) and is_wrapper(private.local_tensor(parameter)):
        return _sharded_like(parameter)
    if not is_dtensor(parameter):
        return torch.zeros(parameter.shape, dtype=torch.float32, device="cpu")
    return torch.zeros_like(
        parameter.detach(), dtype=torch.float32, device="cpu", memory_format=torch.contiguous_format
    )


def _sharded_like(parameter: Any) -> Tensor:
    """`zeros_like` would give the parameter's wrapper subclass, which a checkpoint cannot hold."""
    local = local_of(parameter)
    plain: Tensor = type(parameter).from_local(
        torch.zeros(local.shape, device=local.device),
        parameter.device_mesh,
        parameter.placements,
        shape=parameter.shape,
        stride=parameter.stride(),
    )
    return plain.cpu()


def template(parameter: Tensor, settings: Settings) -> Entry:
    entry = {key: blank_like(parameter) for key in arrays_for(settings)}
    if RESIDUAL in entry:
        release_zeros(entry[RESIDUAL])
    return {HEADER: encode(None), **entry}


def release_zeros(blank: Tensor) -> None:
    """It then takes memory only where it is written."""
    local = local_of(blank)
    _core.release_zeros(local.data_ptr(), local.nbytes)


def local_array(entry: Entry, key: str, local_parameter: LocalParameter) -> Tensor:
    """This rank's part of a saved array, which may also be the whole of a sharded parameter."""
    array, count = local_of(entry[key]), local_parameter.own().numel()
    if array.numel() != count and is_dtensor(local_parameter.parameter) and local_parameter.shards:
        shard = local_parameter.shards[0]
        if array.shape == shard.shape:
            spans = zip(shard.offset, shard.size, strict=True)
            array = array[tuple(slice(start, start + size) for start, size in spans)]
    if array.numel() != count:
        raise ValueError(
            f"the checkpoint's {key} for {local_parameter.name} has {array.numel()} values on "
            f"this rank, and the parameter has {count}"
        )
    return array


def index_in(entries: Iterable[Entry]) -> int | None:
    """The index of the island that saved these. Refuses an unknown format version."""
    index = None
    for entry in entries:
        with contextlib.suppress(StaleError):
            if (saved := decode(entry.get(HEADER))) is not None:
                index = saved.index
    return index
