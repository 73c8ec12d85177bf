"""Moves values between a script's tensors and the contiguous host arrays that the core works on."""

import functools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from zeroband_ext import _core
from zeroband_ext._model.local_parameters import Shard, has_memory, is_wrapper

CHUNK_VALUES = 1 << 22
CACHE_LINE = 64
NATIVE = {
    torch.float32: _core.DType.float32,
    torch.bfloat16: _core.DType.bfloat16,
    torch.float16: _core.DType.float16,
}


@functools.cache
def _pinned() -> Tensor:
    return torch.empty(CHUNK_VALUES * 8, dtype=torch.uint8, device="cpu", pin_memory=True)


def _chunks(count: int) -> Iterator[slice]:
    return (slice(start, start + CHUNK_VALUES) for start in range(0, count, CHUNK_VALUES))


def _copy(target: Tensor, source: Tensor) -> None:
    """Between flat tensors. A device copy runs on the current stream, after the step's kernels."""
    device = target if target.is_cuda else source
    if not device.is_cuda:
        target.copy_(source)
        return
    for chunk in _chunks(len(source)):
        pinned = _pinned().view(device.dtype)[: len(source[chunk])]
        target[chunk].copy_(pinned.copy_(source[chunk]))


def values_of(local: Tensor, shard: Shard) -> Tensor:
    """A view if `local` is contiguous. If it is not, the shard is all of it."""
    if shard.start + shard.count > local.numel() or not has_memory(local):
        raise RuntimeError(f"zeroband: the memory of {shard.name} has been freed or replaced")
    return local.reshape(-1)[shard.start : shard.start + shard.count]


def floats_of(buffer: _core.Buffer) -> Tensor:
    if memoryview(buffer).nbytes == 0:
        return torch.empty(0, dtype=torch.float32, device="cpu")
    return torch.frombuffer(buffer, dtype=torch.float32)


def read_into(host: Tensor, local: Tensor, shard: Shard) -> Tensor:
    _copy(host, values_of(local, shard))
    return host


def _within_reach(local: Tensor) -> bool:
    plain = local.is_cpu and not is_wrapper(local)
    return plain and local.is_contiguous() and local.dtype in NATIVE


def _host_dtype(local: Tensor) -> torch.dtype:
    return local.dtype if local.dtype in NATIVE else torch.float32


def on_host(local: Tensor, shard: Shard, copy: bool = False) -> Tensor:
    """The shard's own memory if the core can work on that and no copy is asked for."""
    if _within_reach(local) and not copy:
        return values_of(local, shard)
    host = torch.empty(shard.count, dtype=_host_dtype(local), device="cpu")
    return read_into(host, local, shard)


class Copier:
    """Copies shards into the same host memory each time: fresh pages cost more than the copy."""

    def __init__(self) -> None:
        self._memory = torch.empty(0, dtype=torch.uint8, device="cpu")

    def copy(self, sources: Sequence[tuple[Tensor, Shard]]) -> Iterator[Tensor]:
        """Overwrites the copies that it gave before."""
        sizes = [
            math.ceil(shard.count * _host_dtype(local).itemsize / CACHE_LINE) * CACHE_LINE
            for local, shard in sources
        ]
        if len(self._memory) < sum(sizes):
            self._memory = torch.empty(sum(sizes), dtype=torch.uint8, device="cpu")
        rooms = self._memory[: sum(sizes)].split_with_sizes(sizes)
        for (local, shard), room in zip(sources, rooms, strict=True):
            yield read_into(room.view(_host_dtype(local))[: shard.count], local, shard)


def write(local: Tensor, shard: Shard, host: Tensor) -> None:
    if not local.is_contiguous():
        local.copy_(host.view(local.shape))
    elif (target := values_of(local, shard)).data_ptr() != host.data_ptr():
        _copy(target, host)


def shift(local: Tensor, shard: Shard, anchor: Tensor, sent: Tensor) -> None:
    """Moves the weights by anchor - sent, which keeps the steps taken since they were sent."""
    weights = values_of(local, shard)
    if _within_reach(local) and sent.dtype == local.dtype:
        addresses = weights.data_ptr(), anchor.data_ptr(), sent.data_ptr()
        _core.shift(*addresses, NATIVE[local.dtype], shard.count)
        return
    for chunk in _chunks(shard.count):
        weights[chunk].add_((anchor[chunk] - sent[chunk]).to(weights.device))
    if not local.is_contiguous():
        local.copy_(weights.view(local.shape))


def digest(values: Tensor, shard: Shard) -> int:
    """Of flat host values. Those of shards that cover a tensor add up to one number."""
    floats = values.float()
    return _core.digest_box(floats.data_ptr(), [*shard.offset], [*shard.size], [*shard.shape])


def arrays_of(host_tensors: Sequence[Tensor | None]) -> list[tuple[int, _core.DType]]:
    return [
        (0, _core.DType.float32) if host is None else (host.data_ptr(), NATIVE[host.dtype])
        for host in host_tensors
    ]
