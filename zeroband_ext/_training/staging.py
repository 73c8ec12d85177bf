"""Moves values between a script's tensors and the contiguous host arrays that the core works on."""

from collections.abc import Sequence

import torch
from torch import Tensor

from zeroband_ext import _core
from zeroband_ext._model.local_parameters import Shard, has_memory, is_wrapper
from zeroband_ext._torch.copies import can_queue_copies

CACHE_LINE = 64
NATIVE = {
    torch.float32: _core.DType.float32,
    torch.bfloat16: _core.DType.bfloat16,
    torch.float16: _core.DType.float16,
}


def aligned(size: int) -> int:
    return -(-size // CACHE_LINE) * CACHE_LINE


def values_of(local: Tensor, shard: Shard) -> Tensor:
    """A view if `local` is contiguous. If it is not, the shard is all of it."""
    if shard.start + shard.count > local.numel() or not has_memory(local):
        raise RuntimeError(f"zeroband: the memory of {shard.name} has been freed or replaced")
    return local.reshape(-1)[shard.start : shard.start + shard.count]


def floats_of(buffer: _core.Buffer) -> Tensor:
    if memoryview(buffer).nbytes == 0:
        return torch.empty(0, dtype=torch.float32, device="cpu")
    return torch.frombuffer(buffer, dtype=torch.float32)


def within_reach(local: Tensor) -> bool:
    plain = local.is_cpu and not is_wrapper(local)
    if not (plain and local.is_contiguous() and local.dtype in NATIVE):
        return False
    # Weights that are mapped from a safetensors file may begin at any byte.
    return local.data_ptr() % local.element_size() == 0


def host_dtype(local: Tensor) -> torch.dtype:
    return local.dtype if local.dtype in NATIVE else torch.float32


def on_host(local: Tensor, shard: Shard, copy: bool = False) -> Tensor:
    """The shard's own memory if the core can work on that and no copy is asked for."""
    if within_reach(local) and not copy:
        return values_of(local, shard)
    host = torch.empty(shard.count, dtype=host_dtype(local), device="cpu")
    return host.copy_(values_of(local, shard))


def write(local: Tensor, shard: Shard, host: Tensor, non_blocking: bool = False) -> None:
    non_blocking = non_blocking and can_queue_copies(local)
    if not local.is_contiguous():
        local.copy_(host.view(local.shape), non_blocking=non_blocking)
    elif not (target := values_of(local, shard)).is_cpu or target.data_ptr() != host.data_ptr():
        target.copy_(host, non_blocking=non_blocking)


def digest(values: Tensor, shard: Shard) -> int:
    """Of flat host values. Those of shards that cover a tensor add up to one number."""
    floats = values.float()
    return _core.digest_box(floats.data_ptr(), [*shard.offset], [*shard.size], [*shard.shape])


def arrays_of(host_tensors: Sequence[Tensor | None]) -> list[tuple[int, _core.DType]]:
    return [
        (0, _core.DType.float32) if host is None else (host.data_ptr(), NATIVE[host.dtype])
        for host in host_tensors
    ]
