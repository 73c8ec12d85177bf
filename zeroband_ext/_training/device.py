"""Copies between accelerators and the host that the training thread queues and does not wait for.

Each device has a side stream for them. Events order it with the stream that the script is using.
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

# An upload has at most this many blocks on a device at once.
BLOCKS = 4
BLOCK_BYTES = 32 << 20
PROBED_TENSORS = 8
PROBED_VALUES = 16
FOR_EVERY_DEVICE = 1  # cudaHostRegisterPortable


@functools.cache
def side_stream(device: torch.device) -> torch.Stream:
    return torch.Stream(device)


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
    with side_stream(devices[0]):  # Or it would make a context on device 0.
        failed = int(runtime.cudaHostRegister(memory.data_ptr(), memory.nbytes, FOR_EVERY_DEVICE))
    if failed:
        with contextlib.suppress(RuntimeError):  # CUDA reports it again at the next kernel.
            torch.ones(1, device=devices[0])
    else:
        weakref.finalize(owner, _unregister, runtime, memory, devices, os.getpid()).atexit = False
    return not failed


@functools.cache
def warn_of_pageable_memory(device_type: str) -> None:
    rank_log.warning(
        "host memory cannot be pinned for the %s device, so training waits for each round's copies",
        device_type,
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


class Download:
    """Copies to the host. `beside`: they run beside the script's kernels, not ahead of them."""

    def __init__(
        self, copies: Sequence[Copy], devices: Iterable[torch.device], beside: bool
    ) -> None:
        self._events: dict[torch.device, torch.Event] = {}
        self._probes = self._probe(copies) if beside else []
        for device in devices:
            stream = main = torch.accelerator.current_stream(device)
            if beside:
                stream = side_stream(device)
                stream.wait_stream(main)
            with stream:
                for copy in (each for each in copies if each.local.device == device):
                    copy.host[copy.part].copy_(copy.source(), non_blocking=True)
                    if beside:
                        copy.local.record_stream(stream)
            self._events[device] = stream.record_event()

    @staticmethod
    def _probe(copies: Sequence[Copy]) -> list[tuple[Tensor, Tensor]]:
        """A few values, read in the script's own order. The last copies are the longest at risk."""
        plain = [each for each in reversed(copies) if each.local.is_contiguous()]
        probes = []
        for copy in plain[:: len(plain) // PROBED_TENSORS + 1]:
            source = copy.source()
            every = slice(None, None, len(source) // PROBED_VALUES + 1)
            values = source[every].contiguous().to("cpu", non_blocking=True)
            probes.append((copy.host[copy.part][every], values))
        return probes

    def precede_writes(self) -> None:
        """What is queued on the current streams from now on may change the sources."""
        for device, event in self._events.items():
            torch.accelerator.current_stream(device).wait_event(event)

    def wait(self) -> None:
        for event in self._events.values():
            event.synchronize()

    def was_disturbed(self) -> bool:
        """After `wait`: the script wrote to the sources before they had been read."""
        return not all(
            torch.allclose(copied, probed.to(copied.dtype), 0, 0, equal_nan=True)
            for copied, probed in self._probes
        )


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


class Upload:
    """Brings host arrays to one device, in order, through a bounded buffer. It begins at once."""

    def __init__(
        self, arrays: Iterable[tuple[int, Tensor]], device: torch.device, beside: bool
    ) -> None:
        self._device, self._beside = device, beside
        self._waiting = deque(_blocks_of(arrays))
        self._sent: deque[tuple[Tensor, torch.Event, list[_Part]]] = deque()
        sizes = (sum(staging.aligned(p.values.nbytes) for p in block) for block in self._waiting)
        size = max(sizes, default=0)
        with self._stream(), torch.inference_mode(False):
            for _ in range(min(BLOCKS, len(self._waiting))):
                self._send(torch.empty(size, dtype=torch.uint8, device=device))
        self._parts = self._receive()

    def _stream(self) -> torch.Stream:
        current = torch.accelerator.current_stream
        return side_stream(self._device) if self._beside else current(self._device)

    def _send(self, buffer: Tensor) -> None:
        parts, start = [], 0
        for key, span, host in self._waiting.popleft():
            room = buffer[start : start + host.nbytes].view(host.dtype)
            parts.append(_Part(key, span, room.copy_(host, non_blocking=True)))
            start += staging.aligned(host.nbytes)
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
                with stream:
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
