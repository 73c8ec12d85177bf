"""Takes a round's values from the script to lasting host memory, and its result back.

Sharers have that memory in common. Each copies only its part to it, and reads the whole result.
The core starts no round until every rank has submitted it, so all parts are there by then.
"""

import threading
import zlib
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from zeroband_ext import _core
from zeroband_ext._core import Mark
from zeroband_ext._session.session import SIGNAL_PERIOD_SECONDS, Session
from zeroband_ext._torch.copies import can_queue_copies
from zeroband_ext._training import device, sharing, staging
from zeroband_ext._training.layout import Slot
from zeroband_ext._training.round_in_flight import Arrays, RoundInFlight

# Each slot that has an array, with its type.
Arrangement = tuple[tuple[int, torch.dtype], ...]


class _Area:
    """Memory that every round uses: fresh pages cost more than a copy, and pinning far more."""

    def __init__(self, sharers: _core.Sharers, size: int, devices: list[torch.device]) -> None:
        self.size, self.pinned = size, False
        in_place = not devices or device.can_pin_in_place(devices[0])
        if not in_place and sharers.size == 1:
            try:
                self.memory = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
                self.pinned = True
                return
            except RuntimeError:
                pass
        self.memory = torch.frombuffer(sharers.allocate(size), dtype=torch.uint8)
        if devices and in_place:
            self.pinned = device.pin(self.memory, devices, self)


class RoundBuffers:
    def __init__(self, session: Session, sharers: _core.Sharers, slots: Sequence[Slot]) -> None:
        self._session = session
        self._sharers = sharers
        self._slots = slots
        self._round = 0  # Counts those that have been staged.
        self._areas: dict[str, _Area] = {}
        self._arrays: dict[tuple[str, Arrangement], Arrays] = {}
        self._restaged: Arrays = []  # The core reads it, even if the round is abandoned.
        self._download: device.Download | None = None
        self._releaser: threading.Thread | None = None
        self._uploads: dict[torch.device, device.Upload] = {}
        self._devices: dict[int, torch.device] = {}  # Of the slots whose copies are queued.

    def _devices_in_use(self) -> list[torch.device]:
        return list(dict.fromkeys(self._devices.values()))

    def _room(self, use: str, arrangement: Arrangement, devices: list[torch.device]) -> Arrays:
        if (known := self._arrays.get((use, arrangement))) is not None:
            return known
        slots, arrays = self._slots, [None] * len(self._slots)
        sizes = [staging.aligned(slots[i].shard.count * dtype.itemsize) for i, dtype in arrangement]
        if not sizes:
            return [*arrays]
        with torch.inference_mode(False):
            if use not in self._areas or self._areas[use].size < sum(sizes):
                self._arrays.clear()
                self._areas.pop(use, None)
                self._areas[use] = _Area(self._sharers, self._reserve(arrangement, sizes), devices)
            rooms = self._areas[use].memory[: sum(sizes)].split_with_sizes(sizes)
            typed = {
                i: room.view(dtype)[: slots[i].shard.count]
                for (i, dtype), room in zip(arrangement, rooms, strict=True)
            }
        if devices and not self._areas[use].pinned:
            device.warn_of_blocking_copies(devices[0].type, "cannot pin host memory")
        made = self._arrays[use, arrangement] = [typed.get(i) for i in range(len(slots))]
        return made

    def _reserve(self, arrangement: Arrangement, sizes: Sequence[int]) -> int:
        """Enough for the largest fragment too, if it is of much the same types."""
        totals = dict.fromkeys((slot.fragment for slot in self._slots), 0)
        for slot in self._slots:
            totals[slot.fragment] += staging.aligned(slot.shard.count)
        own = sum(totals[each] for each in {self._slots[i].fragment for i, _ in arrangement})
        spare = staging.aligned(1) * len(self._slots) * torch.float32.itemsize
        return sum(sizes) * max(own, *totals.values()) // own + spare

    def _until_all(self, mark: Mark) -> bool:
        sharers, number = self._sharers, self._round
        attempt = lambda: sharers.wait_until(mark, number, SIGNAL_PERIOD_SECONDS)  # noqa: E731
        return sharing.Wait(self._session).until(attempt)

    def wait_until_free(self) -> None:
        """Before a round is staged."""
        if not self._until_all(Mark.written):
            raise self._session.loss_of_a_rank()

    def _arrange(self, locals_: Sequence[Tensor | None], overlapped: bool) -> Arrangement:
        sharers = self._sharers
        # A sharded optimizer has the masters of other tensors on each sharer.
        wide = sharers.size > 1 and any(s.local_parameter.master is not None for s in self._slots)
        arrangement = tuple(
            (index, torch.float32 if wide else staging.host_dtype(local))
            for index, local in enumerate(locals_)
            if local is not None and (overlapped or not staging.within_reach(local))
        )
        number = self._round + 1
        own = number << 32 | (zlib.crc32(repr(arrangement).encode()) if sharers.size > 1 else 0)
        sharers.show(Mark.arrangement, own)
        if any(each >> 32 == number and each != own for each in sharers.shown(Mark.arrangement)):
            self._session.close()
            raise self._session.failure(
                "the replicas of this island keep a parameter in different dtypes, memory formats "
                "or kinds of device, or only some of them have master weights"
            )
        self._devices = {
            i: local.device
            for i, local in enumerate(locals_)
            if local is not None and can_queue_copies(local)
        }
        return arrangement

    def stage(
        self, locals_: Sequence[Tensor | None], overlapped: bool, beside: bool = False
    ) -> RoundInFlight:
        """`beside`: the script's stream is not to wait until its values have left the device."""
        arrangement, devices = self._arrange(locals_, overlapped), self._devices_in_use()
        staged = self._room("sent", arrangement, devices)
        indices = [index for index, _ in arrangement]
        counts = [self._slots[index].shard.count for index in indices]
        queued = []
        for position, part in sharing.own_parts(counts, self._sharers.position, self._sharers.size):
            host, local = staged[index := indices[position]], locals_[index]
            assert host is not None and local is not None
            copy = device.Copy(host, local, self._slots[index].shard, part)
            if index in self._devices:
                queued.append(copy)
                continue
            host[part].copy_(copy.source())
            if not local.is_cpu:
                device.warn_of_blocking_copies(local.device.type, "has no events")
        self._download = None
        if devices:
            pinned = beside and self._areas["sent"].pinned
            self._download = device.Download(queued, devices, pinned)
        sent = [
            staging.values_of(local, slot.shard) if host is None and local is not None else host
            for host, local, slot in zip(staged, locals_, self._slots, strict=True)
        ]
        shared = self._sharers.size > 1
        if overlapped:
            received = self._room("received", arrangement, devices)
        else:  # A rank steps only its own chunks, which are of no use in its own weights alone.
            received = staged if shared else sent
        self._round += 1
        if not overlapped:
            self._finish_download()
        return RoundInFlight(sent, received, overlapped, staged=shared and bool(arrangement))

    def restage(self, flight: RoundInFlight, locals_: Sequence[Tensor | None]) -> None:
        """For a checkpoint's round in flight, whose values are on the host already."""
        arrangement = self._arrange(locals_, overlapped=True)
        flight.received = self._room("received", arrangement, self._devices_in_use())
        self._restaged = flight.sent
        self._download = None
        self._round += 1

    def _finish_download(self) -> None:
        if self._download is not None:
            self._download.wait()
        self._sharers.show(Mark.staged, self._round)

    def release(self, flight: RoundInFlight, mode: _core.Mode, after_writes: bool = False) -> None:
        """Lets an overlapped round start, once its values are on the host.

        `after_writes`: also once the last result, which its own replaces, has left the host.
        """
        core, work, number = self._session.core, flight.work, self._round
        assert work is not None
        given, out = staging.arrays_of(flight.sent), staging.arrays_of(flight.received)
        if after_writes and self._download is not None:
            self._download = device.Download((), self._devices_in_use(), beside=False)

        def release() -> None:
            try:
                self._finish_download()
            except BaseException:
                core.close()  # The round must fail, and neither wait nor send what is there.
                raise
            core.release(work, mode, given, out, number)

        if self._download is None:
            release()
        else:
            self._releaser = threading.Thread(target=release, name="zeroband-copy", daemon=True)
            self._releaser.start()

    def wait_until_staged(self, flight: RoundInFlight) -> bool:
        """For a checkpoint. False if a sharer's part will never come."""
        if flight.staged or (self._download and not self._session.in_this_process):
            return self._until_all(Mark.staged)
        if self._download is not None:
            self._download.wait()
        return True

    def is_previewed(self) -> bool:
        return self._sharers.wait_until(Mark.previewed, self._round, 0)

    def wait_until_previewed(self) -> None:
        if not self._until_all(Mark.previewed):
            raise self._session.loss_of_a_rank()
        self._restaged = []

    def prefetch(self, flight: RoundInFlight, order: Callable[[], Iterator[int]]) -> None:
        """Begins to upload the change, if it is ready. It will be added to slots in that order."""
        if self._uploads or not self._devices or not self.is_previewed():
            return
        for each in self._devices_in_use():
            arrays = [
                (index, host)
                for index in order()
                if self._devices.get(index) == each and (host := flight.received[index]) is not None
            ]
            self._uploads[each] = device.Upload(arrays, each, self._areas["received"].pinned)

    def add_change(self, flight: RoundInFlight, index: int, local: Tensor) -> None:
        """After `prefetch`."""
        change, values = flight.received[index], staging.values_of(local, self._slots[index].shard)
        assert change is not None
        if self._devices.get(index) == local.device:
            self._uploads[local.device].add_to(values, index)
        else:
            values.add_(change.to(local.device))
        if not local.is_contiguous():
            local.copy_(values.view(local.shape))

    def wait_for_writes(self) -> None:
        """Those from the staged arrays, which the next round overwrites."""
        device.synchronize(self._devices_in_use())

    def end_round(self) -> None:
        self.join()
        for upload in self._uploads.values():
            upload.close()
        self._uploads = {}
        self._sharers.show(Mark.written, self._round)

    def join(self) -> None:
        if self._releaser is not None:
            self._releaser.join(self._session.settings.heartbeat_timeout)
            self._releaser = None
