"""Finds the outer state among a checkpoint's tensors, and tests it against its checksums."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from zeroband_ext import _core
from zeroband_ext._export.saved_files import Key, Saved
from zeroband_ext._training import record
from zeroband_ext._training.checksums import fingerprint_of

MODULUS = 2**64


@dataclass(eq=False)
class Entry:
    """The outer state of one parameter."""

    label: str  # Its name, or its number in the optimizer.
    header: Tensor
    arrays: Mapping[str, Saved]

    @property
    def is_named(self) -> bool:
        return not self.label.lstrip("#").isdecimal()

    @property
    def seal(self) -> int:
        """A checksum of the weights that it was saved with; 0 for a shard."""
        return int(self.header[record.SEAL_POSITION])

    @property
    def anchor(self) -> Saved | None:
        return self.arrays.get(record.ANCHOR)

    def __str__(self) -> str:
        return self.label if self.is_named else f"the optimizer's parameter {self.label}"


def _damage(what: str) -> ValueError:
    return ValueError(f"the checkpoint is damaged: {what}")


def find(tensors: Mapping[Key, Saved]) -> tuple[list[Entry], record.Record | None]:
    """A flattened state dict has the parameter's name and our key in one."""
    found: dict[Key, dict[str, Saved]] = defaultdict(dict)
    for key, saved in tensors.items():
        name, _, last = key[-1].rpartition(".")
        if last.startswith(record.PREFIX):
            found[(*key[:-1], name.removeprefix("state.")) if name else key[:-1]][last] = saved
    entries, records = [], set()
    for key, arrays in found.items():
        if record.HEADER not in arrays:
            raise _damage(f"{key[-1]} lacks its {record.HEADER}")
        headers = arrays.pop(record.HEADER).load_parts()  # Each rank's file may have one.
        entry = Entry(key[-1], headers[0], arrays)
        try:
            decoded, *others = map(record.decode, headers)
        except record.DamageError as error:
            raise _damage(str(error)) from None
        except record.StaleError as error:
            raise ValueError(f"the checkpoint's outer state is of no use: {error}") from None
        if decoded is None:
            continue
        if record.MODES[decoded.mode] == "diloco" and {record.ANCHOR, record.MOMENTUM} - {*arrays}:
            raise _damage(f"the anchor or momentum of {entry} is missing")
        entries.append(entry)
        records.update([decoded, *filter(None, others)])
    if len(records) > 1:
        raise ValueError("it holds the states of several steps or islands; name one checkpoint")
    return entries, next(iter(records), None)


def _checksum(entry: Entry, saved: record.Record) -> int:
    anchor, momentum = (entry.arrays[k].load().float() for k in (record.ANCHOR, record.MOMENTUM))
    if anchor.shape != momentum.shape or not anchor.isfinite().all():
        raise _damage(
            f"the anchor of {entry} is not finite, or has another shape than its momentum"
        )
    checksum = _core.state_checksum(anchor.data_ptr(), momentum.data_ptr(), anchor.numel())
    own, unsealed = record.checksums_in(entry.header).own, record.unsealed_arrays(saved)
    if own and entry.arrays.keys() >= {*unsealed}:
        rest = record.checksum_of({key: entry.arrays[key].load() for key in unsealed}, unsealed)
        if (checksum + rest) % MODULUS != own:
            raise _damage(f"the outer state of {entry} does not match its checksum")
    return checksum


def check(
    entries: Sequence[Entry], saved: record.Record, shapes: Mapping[Saved, tuple[int, ...]]
) -> bool:
    """False if the entries are known to be of only some of the parameters that the run trains.

    `shapes` has that of each anchor's parameter.
    """
    sums = [
        (shapes[e.anchor] or (1,), _checksum(e, saved)) for e in entries if e.anchor is not None
    ]
    total, fingerprint, _ = record.checksums_in(entries[0].header)
    for counted in (sums, set(sums)):  # A tied parameter may be there under each of its names.
        if fingerprint_of([shape for shape, _ in counted]) == fingerprint:
            if total not in (0, sum(checksum for _, checksum in counted) % MODULUS):
                raise _damage("the anchor and momentum do not match their checksum")
            return True
    return not fingerprint  # Formats 1 and 2 do not say.
