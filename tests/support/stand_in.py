"""A stand-in for a CUDA device, on which a missing wait gives wrong values.

It holds real values and runs the CPU's kernels, so its results are the CPU's, bit for bit. Like
CUDA it refuses to mix devices, queues work on streams, and blocks for pageable memory. It needs
only torch. `install()` changes the whole process for good, so only a rank's process may call it.

It has one device, and no graphs, generators or resizable storage, so FSDP does not run on it.
Backward passes run on the thread that asks for them. Collectives go through Gloo, and block.
"""

import contextlib
import dataclasses
import functools
import threading
import types
import warnings

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from . import stand_in_memory as memory
from . import stand_in_streams as streams
from .stand_in_memory import registered_bytes
from .stand_in_streams import NAME, ORDERS, Counts, set_order

__all__ = ["NAME", "ORDERS", "Counts", "counting", "install", "registered_bytes", "set_order"]

aten = torch.ops.aten
CPU = torch.device("cpu")
KEY = "PrivateUse1"
VIEWS = (
    *("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"),
    *("set_.source_Storage", "set_.source_Storage_storage_offset", "set_.source_Tensor"),
    "is_set_to",
)
# Other devices get a decomposition of these, which rounds differently or resizes its result.
AS_ON_THE_CPU = ("native_layer_norm", "native_group_norm", "mse_loss")
COLLECTIVES = ("allreduce_", "broadcast_", "allgather_", "_allgather_base_", "barrier")
TAKE_HOST_INDICES = ("aten::index", "aten::index_put_", "aten::_index_put_impl_")
SHAPED_BY_VALUES = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}

_trials = {}
_libraries = []  # A library's kernels last as long as it does.


def install(order="lazy"):
    """Returns the device. `order` is one of `ORDERS`, and `set_order` changes it later."""
    _install()
    set_order(order)
    return torch.device(NAME, 0)


@contextlib.contextmanager
def counting():
    """Yields two `Counts`, filled in at the end: the calling thread's, and all threads'."""

    def now():
        each = [dataclasses.astuple(counts) for counts in streams.counts.copy().values()]
        return dataclasses.astuple(streams.own_counts()), map(sum, zip(*each, strict=True))

    streams.own_counts()
    results, before = (Counts(), Counts()), now()
    yield results
    for result, start, end in zip(results, before, now(), strict=True):
        result.__init__(*(b - a for a, b in zip(start, end, strict=True)))


def _operator(namespace, name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(namespace, packet), overload or "default")


def _mapped(convert, value):
    """Converts each tensor. torch's pytrees would take most of a test's time."""
    if isinstance(value, torch.Tensor):
        return convert(value)
    if isinstance(value, list | tuple):
        return type(value)([_mapped(convert, each) for each in value])
    if isinstance(value, dict):
        return {key: _mapped(convert, each) for key, each in value.items()}
    return CPU if isinstance(value, torch.device) else value


def _tensors_in(value):
    found = []
    _mapped(found.append, value)
    return found


def _at_launch(tensor):
    return tensor.clone() if tensor.is_cpu else memory.values_of(tensor)


def _layout_of(tensor):
    return tuple(tensor.shape), tensor.stride(), tensor.dtype


def _zeros_like(tensor):
    zeros = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=CPU)
    zeros.untyped_storage().fill_(0)
    return zeros


class _Schema:
    def __init__(self, operator):
        schema = operator._schema
        self.name, self.results = schema.name, len(schema.returns)
        self.makes_results = any(each.alias_info is None for each in schema.returns)
        self.gives_numbers = any("Tensor" not in str(each.type) for each in schema.returns)
        self._reads_values = self.gives_numbers or not SHAPED_BY_VALUES.isdisjoint(operator.tags)
        arguments = enumerate(schema.arguments)
        self._written = [(at, each.name) for at, each in arguments if each.is_write]

    def written(self, args, kwargs):
        return _tensors_in(
            [args[at] if at < len(args) else kwargs.get(k) for at, k in self._written]
        )

    def makes_the_host_wait(self, args):
        if self.name == "aten::index":
            return any(each.dtype == torch.bool for each in _tensors_in(args[1]))
        return self._reads_values


_schema_of = functools.cache(_Schema)


def _trial(operator, args, kwargs):
    """Runs it on copies. Returns its results and what it writes, for their shapes."""
    schema = _schema_of(operator)
    if schema.makes_the_host_wait(args):
        streams.current_stream().synchronize()
        args, kwargs = _mapped(lambda each: _at_launch(each).clone(), (args, kwargs))
        return operator(*args, **kwargs), schema.written(args, kwargs)
    key = operator, repr(_mapped(_layout_of, (args, kwargs)))
    if key not in _trials:
        args, kwargs = _mapped(_zeros_like, (args, kwargs))
        made = operator(*args, **kwargs), schema.written(args, kwargs)
        _trials[key] = _mapped(_without_values, made)
    return _trials[key]


def _without_values(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _run(operator, *args, **kwargs):
    """Queues the CPU's kernel on the current stream, and returns tensors for its results."""
    schema = _schema_of(operator)
    if schema.name in TAKE_HOST_INDICES and not args[0].is_cpu:
        args = args[0], _mapped(lambda each: each.to(args[0].device), args[1]), *args[2:]
    written = schema.written(args, kwargs)
    read = (each for each in _tensors_in((args, kwargs)) if each.ndim)
    if any(each.is_cpu for each in (*read, *written)):
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but found {NAME}:0 and cpu "
            f"({operator})"
        )
    result = None
    if schema.makes_results or not all(each.numel() for each in written):
        result, resized = _trial(operator, args, kwargs)
        if schema.gives_numbers:
            return result
        for tensor, like in zip(written, resized, strict=True):
            if tensor.shape != like.shape:
                memory.give_memory(tensor, like.shape, like.stride())
    targets = []
    if schema.makes_results:
        result = _mapped(lambda like: memory.allocate(*_layout_of(like)), result)
        targets = [memory.values_of(each) for each in _tensors_in(result)]
    elif schema.results:
        result = written[0] if schema.results == 1 else tuple(written)
    host_args, host_kwargs = _mapped(_at_launch, (args, kwargs))

    def work():
        made = operator(*host_args, **host_kwargs)
        for target, values in zip(targets, _tensors_in(made) if targets else (), strict=True):
            target.copy_(values)

    streams.current_stream().submit(work)
    return result


def _empty(size, *, dtype=None, memory_format=None, **_):
    like = torch.empty(size, device="meta", memory_format=memory_format)
    return memory.allocate(size, like.stride(), dtype)


def _empty_strided(size, stride, *, dtype=None, **_):
    return memory.allocate(size, stride, dtype)


def _resize(tensor, size, *, memory_format=None):
    like = torch.empty(size, device="meta", memory_format=memory_format)
    if not tensor.numel():
        return memory.give_memory(tensor, size, like.stride())
    return memory.in_place_of_cpu(aten.resize_.default, tensor, size, memory_format=memory_format)


def _to(tensor, *, dtype=None, device=None, non_blocking=False, memory_format=None, **_):
    layout = memory_format or torch.preserve_format
    result = torch.empty_like(tensor, dtype=dtype, device=device, memory_format=layout)
    if result.is_meta:
        return result
    if non_blocking and result.is_cpu:
        memory.pin(result)
    return memory.copy(result, tensor, non_blocking)


def _collective(operator, *args, **kwargs):
    streams.current_stream().run_all()  # NCCL would queue it, so the host's wait is not counted.
    given = {}

    def to_host(tensor):
        host = memory.values_of(tensor)
        given[id(host)] = tensor
        return host

    host_args, host_kwargs = _mapped(to_host, (args, kwargs))
    result = operator(*host_args, **host_kwargs)
    torch.distributed.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()
    return _mapped(lambda host: given[id(host)], result)


def _register_kernels():
    fallback, ours, c10d = (torch.library.Library(each, "IMPL") for each in ("_", "aten", "c10d"))
    _libraries.extend((fallback, ours, c10d))
    fallback.fallback(_run, KEY)
    kernels = {
        "empty.memory_format": _empty,
        "empty_strided": _empty_strided,
        "resize_": _resize,
        "copy_": memory.copy,
        "_to_copy": _to,
        **{
            name: functools.partial(memory.in_place_of_cpu, _operator(aten, name)) for name in VIEWS
        },
        **{name: functools.partial(_run, _operator(aten, name)) for name in AS_ON_THE_CPU},
    }
    for name, kernel in kernels.items():
        ours.impl(name, kernel, KEY)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That these replace torch's.
        for name in COLLECTIVES:
            c10d.impl(name, functools.partial(_collective, _operator(torch.ops.c10d, name)), KEY)


def _device_module():
    module = types.ModuleType(f"torch.{NAME}")
    vars(module).update(
        Stream=streams.Stream,
        Event=streams.Event,
        current_stream=streams.current_stream,
        default_stream=streams.default_stream,
        set_stream=streams.set_stream,
        stream=lambda stream: stream or contextlib.nullcontext(),
        synchronize=streams.synchronize,
        cudart=lambda: memory.Runtime,
        is_available=lambda: True,
        is_initialized=lambda: True,
        is_current_stream_capturing=lambda: False,
        device_count=lambda: 1,
        current_device=lambda: 0,
        device=lambda device: contextlib.nullcontext(),
        set_device=lambda device: None,
        get_device_name=lambda device=None: "stand-in",
        get_amp_supported_dtype=lambda: [torch.bfloat16, torch.float16],
        manual_seed_all=lambda seed: None,
        _is_in_bad_fork=lambda: False,
    )
    return module


def _patch_torch():
    """torch's own streams, events and pinned memory need a backend in C++."""
    empty = torch.empty

    def empty_maybe_pinned(*args, pin_memory=False, **kwargs):
        made = empty(*args, **kwargs)
        return memory.pin(made) if pin_memory else made

    torch.empty = empty_maybe_pinned
    torch.Stream, torch.Event = streams.Stream, streams.Event
    vars(torch.accelerator).update(
        current_stream=streams.current_stream,
        set_stream=streams.set_stream,
        synchronize=streams.synchronize,
        memory_allocated=memory.allocated,
        max_memory_allocated=memory.peak,
        reset_peak_memory_stats=memory.reset_peak,
    )
    torch.Tensor.record_stream = memory.record_stream
    torch.Tensor.is_pinned = memory.is_pinned
    torch.Tensor.pin_memory = lambda self: memory.pin(torch.empty_like(self)).copy_(self)


def _restore_storage(storage, location):
    if location.startswith(NAME):
        return torch.empty(0, dtype=torch.uint8).set_(storage).to(location).untyped_storage()


@functools.cache
def _install():
    assert threading.current_thread() is threading.main_thread()
    _setup_privateuseone_for_python_backend(NAME, _device_module())
    streams.default_stream()
    _register_kernels()
    _patch_torch()
    torch.serialization.register_package(0, lambda storage: None, _restore_storage)
    # The engine's own thread would not know the caller's stream.
    torch.autograd.set_multithreading_enabled(False)
