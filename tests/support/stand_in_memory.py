"""The stand-in accelerator's memory, page-locked host memory, and the copies between them.

A device tensor is a plain `torch.Tensor` whose address cannot be read. Its values lie in a block of
host memory that only queued work touches.
"""

import collections
import ctypes
import itertools
import weakref

import torch

from . import stand_in_streams as streams

POISON = 0xFF  # NaN in every floating-point type, and -1 in the signed integers.
INVALID_VALUE, ALREADY_REGISTERED, NOT_REGISTERED = 1, 712, 713  # CUDA's error codes.
CPU_KERNELS = torch.DispatchKeySet(torch.DispatchKey.CPU)

_empty = torch.empty
_addresses = itertools.count(1 << 60, 1 << 40)
_registered = {}  # Sizes, by address.
_allocated_pinned = weakref.WeakSet()


def _host_bytes(count):
    return _empty(count, dtype=torch.uint8, device="cpu").fill_(POISON)


class _Usage:
    def __init__(self):
        self._bytes = self.peak = 0
        self.freed = collections.deque()  # Finalisers add to it, and they may not take the lock.

    def add(self, count):
        with streams.lock:
            while self.freed:
                self._bytes -= self.freed.popleft()
            self._bytes += count
            self.peak = max(self.peak, self._bytes)
            return self._bytes


_usage = _Usage()


class Block:
    """As in CUDA's caching allocator, it belongs to the stream on which it was allocated.

    Work that is already queued there may still use it for an earlier tensor, and work that is
    queued after it is freed may use it for the next one. Both are played by writing poison.
    """

    def __init__(self, size):
        self.bytes = values = _host_bytes(size)
        self.stream, self.recorded = streams.current_stream(), set()
        self._spoil = lambda: values.fill_(POISON)
        self.stream.submit(self._spoil)
        _usage.add(size)

    def __del__(self):
        _usage.freed.append(self.bytes.nbytes)
        if self.recorded <= {self.stream}:
            self.stream.freed.append(self._spoil)


def allocated(device=None):
    return _usage.add(0)


def peak(device=None):
    return _usage.peak


def reset_peak(device=None):
    _usage.peak = allocated()


def record_stream(tensor, stream):
    tensor.untyped_storage().block.recorded.add(stream)


def in_place_of_cpu(operator, *args, **kwargs):
    """Runs a CPU kernel that looks only at sizes and strides."""
    return operator.redispatch(CPU_KERNELS, *args, **kwargs)


def _span(size, stride):
    return 0 if 0 in size else 1 + sum((n - 1) * s for n, s in zip(size, stride, strict=True))


def give_memory(tensor, size, stride):
    count = _span(size, stride) * tensor.itemsize
    storage = torch._C._construct_storage_from_data_pointer(next(_addresses), tensor.device, count)
    storage.block = Block(count)
    set_storage = torch.ops.aten.set_.source_Storage_storage_offset
    in_place_of_cpu(set_storage, tensor, storage, 0, size, stride)
    return tensor


def allocate(size, stride, dtype):
    blank = torch._C._acc.create_empty_tensor((0,), dtype or torch.get_default_dtype())
    return give_memory(blank, size, stride)


def _laid_out_like(tensor, storage, offset):
    blank = _empty(0, dtype=tensor.dtype, device="cpu")
    return blank.set_(storage, offset, tensor.shape, tensor.stride())


def values_of(tensor):
    """A host tensor on a device tensor's block. It does not keep the block from being freed."""
    block = tensor.untyped_storage().block
    return _laid_out_like(tensor, block.bytes.untyped_storage(), tensor.storage_offset())


class Runtime:
    """What `torch.cuda.cudart()` has for page-locking."""

    @staticmethod
    def cudaHostRegister(address, size, flags):
        with streams.lock:
            if not address or size <= 0:
                return INVALID_VALUE
            if any(at < address + size and address < at + n for at, n in _registered.items()):
                return ALREADY_REGISTERED
            _registered[address] = size
            return 0

    @staticmethod
    def cudaHostUnregister(address):
        return 0 if _registered.pop(address, None) else NOT_REGISTERED


def registered_bytes():
    return sum(_registered.copy().values())


def _end_of_registration(address):
    return next((at + n for at, n in _registered.copy().items() if at <= address < at + n), None)


def pin(tensor):
    """Makes a fresh host tensor one from torch's allocator of pinned memory."""
    storage = tensor.untyped_storage()
    storage.fill_(POISON)
    _allocated_pinned.add(storage)
    return tensor


def is_pinned(tensor, device=None):
    return tensor.is_cpu and (
        tensor.untyped_storage() in _allocated_pinned
        or _end_of_registration(tensor.data_ptr()) is not None
    )


def _when_it_runs(host):
    """Returns how a queued copy gets at pinned memory.

    torch keeps its own pinned memory until the copy has run. Nobody keeps registered memory.
    """
    if host.untyped_storage() in _allocated_pinned:
        kept = _laid_out_like(host, host.untyped_storage(), host.storage_offset())
        return lambda: kept
    address, size, like = host.data_ptr(), host.nbytes, (host.shape, host.stride())
    dtype = host.dtype
    if address + size > _end_of_registration(address):
        raise RuntimeError("invalid argument: a copy reaches beyond its page-locked range")

    def reach():
        if _end_of_registration(address) is None:
            raise RuntimeError("host memory was unregistered while a copy was queued on it")
        memory = (ctypes.c_char * size).from_address(address)
        return torch.frombuffer(memory, dtype=dtype).as_strided(*like)

    return reach


def _needs_no_host_temporary(host, device):
    """torch rearranges through pageable memory whatever one plain transfer cannot reach."""
    dense = _span(host.shape, host.stride()) == host.numel()
    alike = (host.stride(), host.dtype) == (device.stride(), device.dtype)
    return host.shape == device.shape and (host.is_contiguous() or (dense and alike))


def copy(target, source, non_blocking=False):
    stream = streams.current_stream()
    if not target.numel():
        return target
    if not (target.is_cpu or source.is_cpu):
        to, values = values_of(target), values_of(source)
        stream.submit(lambda: to.copy_(values))
        return target
    down, counts = target.is_cpu, streams.own_counts()
    host, device = (target, values_of(source)) if down else (source, values_of(target))
    # torch converts on the device if the copy is non-blocking, and on the host if it is not.
    size = target.numel() * (host if non_blocking else device).itemsize
    counts.bytes_down += size * down
    counts.bytes_up += size * (not down)
    if non_blocking and is_pinned(host) and _needs_no_host_temporary(host, device):
        reach = _when_it_runs(host)
        stream.submit(lambda: reach().copy_(device) if down else device.copy_(reach()))
    else:
        counts.blocking_copies += 1
        stream.synchronize()
        host.copy_(device) if down else device.copy_(host)
    return target
