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
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from . import stand_in_memory as memory
from . import stand_in_streams as streams
from .stand_in_memory import registered_bytes
from .stand_in_streams import NAME, ORDERS, Counts, set_order

__all__ = ["NAME", "ORDERS", "Counts", "counting", "install", "registered_bytes", "set_order"]

aten = torch.ops.aten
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


def _for_the_host(arguments, tensor_to_host):
    arguments = tree_map_only(torch.device, lambda _: torch.device("cpu"), arguments)
    return tree_map_only(torch.Tensor, tensor_to_host, arguments)


def _at_launch(tensor):
    return memory.values_of(tensor) if memory.on_device(tensor) else tensor.clone()


def _zeros_like(tensor):
    if not memory.on_device(tensor):
        return tensor.clone()
    zeros = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")
    zeros.untyped_storage().fill_(0)
    return zeros


@functools.cache
def _written_by(operator):
    arguments = enumerate(operator._schema.arguments)
    return [(at, each.name) for at, each in arguments if each.alias_info and each.is_write]


def _written(operator, args, kwargs):
    given = (args[at] if at < len(args) else kwargs.get(name) for at, name in _written_by(operator))
    return [each for each in tree_leaves(list(given)) if each is not None]


def _tensors_in(values):
    return [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]


def _run(operator, *args, **kwargs):
    """Queues the CPU's kernel on the current stream, and returns tensors for its results."""
    stream, written = streams.current_stream(), _written(operator, args, kwargs)
    on_host = [each for each in _tensors_in((args, kwargs)) if not memory.on_device(each)]
    indexed = any(each.ndim for each in on_host)
    if indexed and operator._schema.name in TAKE_HOST_INDICES and memory.on_device(args[0]):
        indices = [None if each is None else each.to(args[0].device) for each in args[1]]
        if not any(each.ndim and each.is_cpu for each in _tensors_in(args[2:])):
            return _run(operator, args[0], indices, *args[2:], **kwargs)
    if indexed or not all(map(memory.on_device, written)):
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but found {NAME}:0 and cpu "
            f"({operator})"
        )
    returns = operator._schema.returns
    fresh = any(each.alias_info is None for each in returns)
    result = None
    if fresh or not all(each.numel() for each in written):
        # A trial run gives the results' shapes.
        gives_numbers = any("Tensor" not in str(each.type) for each in returns)
        if waits := gives_numbers or _is_shaped_by_values(operator, args):
            stream.synchronize()
        trial = (lambda each: _at_launch(each).clone()) if waits else _zeros_like
        trial_args, trial_kwargs = _for_the_host((args, kwargs), trial)
        result = operator(*trial_args, **trial_kwargs)
        if gives_numbers:
            return result
        for tensor, sized in zip(
            written, _written(operator, trial_args, trial_kwargs), strict=True
        ):
            if tensor.shape != sized.shape:
                memory.give_memory(tensor, sized.shape, sized.stride())
    if fresh:
        result = tree_map_only(
            torch.Tensor,
            lambda each: memory.allocate(each.shape, each.stride(), each.dtype),
            result,
        )
    targets = [memory.values_of(each) for each in _tensors_in(result)] if fresh else []
    host_args, host_kwargs = _for_the_host((args, kwargs), _at_launch)

    def work():
        made = operator(*host_args, **host_kwargs)
        for target, values in zip(targets, _tensors_in(made) if fresh else (), strict=True):
            target.copy_(values)

    stream.submit(work)
    if fresh or not returns:
        return result
    return written[0] if len(returns) == 1 else tuple(written)


def _is_shaped_by_values(operator, args):
    if operator._schema.name == "aten::index":
        return any(each is not None and each.dtype == torch.bool for each in args[1])
    return not SHAPED_BY_VALUES.isdisjoint(operator.tags)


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

    host_args, host_kwargs = _for_the_host((args, kwargs), to_host)
    result = operator(*host_args, **host_kwargs)
    torch.distributed.Work.unbox(tree_leaves(result)[-1]).wait()
    return tree_map_only(torch.Tensor, lambda host: given[id(host)], result)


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
        memory_allocated=memory.allocated,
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
    for name in ("current_stream", "set_stream", "synchronize", "memory_allocated"):
        setattr(torch.accelerator, name, getattr(getattr(torch, NAME), name))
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
