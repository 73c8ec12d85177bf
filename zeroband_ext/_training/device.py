"""Copies between accelerators and the host that the training thread queues and does not wait for.

Each device has a side stream for them. Events order it with the stream that the script is using.
A side stream touches only a bounded buffer of its own, never the weights: a script may write to
those at any time and unseen, as when it swaps in an average through `.data`.
"""

import contextlib
import functools
import os
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zeroband_ext._config.log import rank_log
from zeroband_ext._model.local_parameters import Shard
from zeroband_ext._training import staging

# A download or an upload has at most this many blocks on a device at once.
BLOCKS = 4
BLOCK_BYTES = 32 << 20
FOR_EVERY_DEVICE = 1  # cudaHostRegisterPortable


@functools.cache
def side_stream(device: torch.device) -> torch.Stream:
    return torch.Stream(device)


@contextlib.contextmanager
def _on(stream: torch.Stream) -> Iterator[None]:
    """By itself, a stream's exit would make a context on device 0 if the script has set none."""
    with torch.accelerator.device_index(stream.device.index), stream:
        yield


def _unregister(runtime: Any, memory: Tensor, devices: Sequence[torch.device], pid: int) -> None:
    if os.getpid() == pid:
        for device in devices:
            side_stream(device).synchronize()
        synchronize(devices)
        runtime.cudaHostUnregister(memory.data_ptr())


def can_pin_in_place(device: torch.device) -> bool:
    """`torch.accelerator` can only allocate pinned memory, which other ranks cannot share."""
    return hasattr(torch.get_device_module(device), "cudart")


def pin(memory: Tensor, devices: Sequence[torch.device], owner: object) -> bool:
    """Locks the pages for as long as `owner` lives. Without that, each copy blocks."""
    runtime = torch.get_device_module(devices[0]).cudart()
    with torch.accelerator.device_index(devices[0].index):
        failed = int(runtime.cudaHostRegister(memory.data_ptr(), memory.nbytes, FOR_EVERY_DEVICE))
    if failed:
        with contextlib.suppress(RuntimeError):  # CUDA reports it again at the next kernel.
            torch.ones(1, device=devices[0])
    else:
        weakref.finalize(owner, _unregister, runtime, memory, devices, os.getpid()).atexit = False
    return not failed


@functools.cache
def warn_of_blocking_copies(device_type: str, cause: str) -> None:
    rank_log.warning(
        "the %s device %s, so training waits for each round's copies", device_type, cause
    )


def synchronize(devices: Iterable[torch.device]) -> None:
    for device in devices:
        torch.accelerator.current_stream(device).synchronize()


class Copy(NamedTuple):
    """Of a range of a shard's values, to the same range of `host`."""

    host: Tensor
    local: Tensor
    shard: Shard
    part: slice

    def source(self) -> Tensor:
        return staging.values_of(self.local, self.shard)[self.part]


class _Part(NamedTuple):
    key: int
    span: slice
    values: Tensor


def _blocks_of(arrays: Iterable[tuple[int, Tensor]]) -> Iterator[list[_Part]]:
    block: list[_Part] = []
    room = BLOCK_BYTES
    for key, host in arrays:
        start = 0
        while start < len(host):
            if room <= 0:
                yield block
                block, room = [], BLOCK_BYTES
            span = slice(start, start := min(len(host), start + room // host.itemsize))
            block.append(_Part(key, span, host[span]))
            room -= staging.aligned(block[-1].values.nbytes)
    if block:
        yield block


def _buffers_for(blocks: Sequence[list[_Part]], device: torch.device) -> list[Tensor]:
    sizes = [sum(staging.aligned(part.values.nbytes) for part in block) for block in blocks]
    with torch.inference_mode(False):
        return [torch.empty(max(sizes), dtype=torch.uint8, device=device) for _ in sizes[:BLOCKS]]


def _rooms_in(buffer: Tensor, block: list[_Part]) -> Iterator[tuple[Tensor, _Part]]:
    start = 0
    for part in block:
        yield buffer[start : start + part.values.nbytes].view(part.values.dtype), part
        start += staging.aligned(part.values.nbytes)


def _download_beside(copies: Sequence[Copy], device: torch.device) -> torch.Event:
    """The script's stream fills the buffer, and waits only where it must fill a block again."""
    main, side = torch.accelerator.current_stream(device), side_stream(device)
    blocks = list(_blocks_of(enumerate(copy.host[copy.part] for copy in copies)))
    buffers = _buffers_for(blocks, device)
    for buffer in buffers:
        buffer.record_stream(side)
    emptied: list[torch.Event] = []
    for number, block in enumerate(blocks):
        if number >= BLOCKS:
            main.wait_event(emptied[number - BLOCKS])
        rooms = list(_rooms_in(buffers[number % BLOCKS], block))
        for room, part in rooms:
            room.copy_(copies[part.key].source()[part.span])
        side.wait_stream(main)
        with _on(side):
            for room, part in rooms:
                part.values.copy_(room, non_blocking=True)
        emptied.append(side.record_event())
    return emptied[-1]


class Download:
    """Copies to the host, of the values as they are at this point of the script's stream.

    `beside`: the end of them runs beside the script's next kernels, not ahead of them.
    """

    def __init__(
        self, copies: Sequence[Copy], devices: Iterable[torch.device], beside: bool
    ) -> None:
        self._events: dict[torch.device, torch.Event] = {}
        for device in devices:
            own = [each for each in copies if each.local.device == device]
            if beside and own:
                self._events[device] = _download_beside(own, device)
                continue
            for copy in own:
                copy.host[copy.part].copy_(copy.source(), non_blocking=True)
            self._events[device] = torch.accelerator.current_stream(device).record_event()

    def wait(self) -> None:
        for device, event in self._events.items():
            with torch.accelerator.device_index(device.index):  # A new thread has device 0.
                event.synchronize()


class Upload:
    """Brings host arrays to one device, in order, through a bounded buffer. It begins at once."""

    def __init__(
        self, arrays: Iterable[tuple[int, Tensor]], device: torch.device, beside: bool
    ) -> None:
        self._device, self._beside = device, beside
        self._waiting = deque(_blocks_of(arrays))
        self._sent: deque[tuple[Tensor, torch.Event, list[_Part]]] = deque()
        with _on(self._stream()):
            for buffer in _buffers_for(self._waiting, device):
                self._send(buffer)
        self._parts = self._receive()

    def _stream(self) -> torch.Stream:
        current = torch.accelerator.current_stream
        return side_stream(self._device) if self._beside else current(self._device)

    def _send(self, buffer: Tensor) -> None:
        parts = [
            part._replace(values=room.copy_(part.values, non_blocking=True))
            for room, part in _rooms_in(buffer, self._waiting.popleft())
        ]
        self._sent.append((buffer, self._stream().record_event(), parts))

    def _receive(self) -> Iterator[_Part]:
        """Each part must be used before the next is asked for."""
        while self._sent:
            buffer, arrived, parts = self._sent.popleft()
            main = torch.accelerator.current_stream(self._device)
            main.wait_event(arrived)
            if self._beside:
                buffer.record_stream(main)
            yield from parts
            if self._waiting:
                stream = self._stream()
                stream.wait_event(main.record_event())
                with _on(stream):
                    self._send(buffer)

    def add_to(self, values: Tensor, key: int) -> None:
        """Queues the addition of that array. Any before it that were not asked for are dropped."""
        for part in self._parts:
            if part.key == key:
                values[part.span].add_(part.values)
                if part.span.stop == len(values):
                    return
        raise RuntimeError("zeroband: the parts of a round's change are out of order")

    def close(self) -> None:
        """Lets go of the buffer."""
        self._sent.clear()
        self._parts = iter(())
