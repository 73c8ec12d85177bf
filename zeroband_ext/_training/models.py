"""Finds the process's modules, and walks them under names that every island agrees on."""

import gc
import sys
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

WRAPPERS = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")

T = TypeVar("T")


def live_instances(kind: type[T], frozen_too: bool = False, collect: bool = True) -> list[T]:
    """`gc.freeze()` hides objects. Looking among them freezes all younger ones as well."""
    if collect:
        gc.collect()  # Ranks must not differ by when their garbage was last collected.
    thaw = frozen_too and gc.get_freeze_count() > 0
    if thaw:
        gc.unfreeze()
    found = [each for each in gc.get_objects() if issubclass(type(each), kind)]
    if thaw:
        gc.freeze()
    return found


def instances_of(path: str) -> list[Any]:
    """Of "module:Class", in a package that the script may not have imported."""
    module, _, name = path.partition(":")
    kind = getattr(sys.modules.get(module), name, None)
    return [] if kind is None else live_instances(kind, frozen_too=True)


def _is_fsdp(module: nn.Module, kind: str) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return isinstance(module, getattr(fsdp, kind, ()))


def is_fsdp1_unit(module: Any) -> bool:
    return _is_fsdp(module, "FullyShardedDataParallel") and module._handle is not None


def is_sharded(module: nn.Module) -> bool:
    return _is_fsdp(module, "FSDPModule") or is_fsdp1_unit(module)


def reshard(module: Any) -> None:
    """After a forward with no backward, FSDP keeps gathered weights and would miss a write."""
    if _is_fsdp(module, "FSDPModule"):
        module.reshard()
        return
    handle = module._handle
    lazily_begun = hasattr(handle.flat_param, "_local_shard")
    if lazily_begun and handle.uses_sharded_strategy and not handle.needs_unshard():
        handle.reshard(True)
        handle.post_reshard()
        handle._prefetched = False


def join(*parts: str) -> str:
    return ".".join(
        word for part in parts for word in part.split(".") if word not in (*WRAPPERS, "")
    )


def children(module: nn.Module) -> dict[str, Any]:
    """A module that is still being made, or failed to be, lacks its tables."""
    found: dict[str, Any] = vars(module).get("_modules", {})
    return found


def walk(module: nn.Module, prefix: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """Like named_modules, without the names that wrappers add."""
    if id(module) in seen:
        return
    seen.add(id(module))
    yield prefix, module
    wraps = isinstance(module, DistributedDataParallel | DataParallel)
    for name, child in children(module).items():
        if child is not None:
            yield from walk(child, join(prefix, "" if wraps and name == "module" else name), seen)


def names_in(root: nn.Module) -> dict[Tensor, str]:
    names: dict[Tensor, str] = {}
    for prefix, module in walk(root, "", set()):
        for name, parameter in vars(module).get("_parameters", {}).items():
            if parameter is not None:
                names.setdefault(parameter, join(prefix, name))
    return names


def parameters_in(roots: Sequence[nn.Module]) -> list[Tensor]:
    """With repeats and without names, which is several times faster."""
    found: list[Tensor] = []
    waiting: list[nn.Module | None] = list(roots)
    seen = set()
    while waiting:
        module = waiting.pop()
        if module is not None and id(module) not in seen:
            seen.add(id(module))
            found += [each for each in module._parameters.values() if each is not None]
            waiting += module._modules.values()
    return found


def count_buffers(root: nn.Module) -> int:
    return sum(len(module._buffers) for module in root.modules())


def outermost(modules: Sequence[nn.Module]) -> list[nn.Module]:
    inner = {id(child) for each in modules for child in children(each).values()}
    return [
        each
        for each in modules
        # `replicate` keeps a DDP of its own, over a mere list of the parameters.
        if id(each) not in inner and not isinstance(children(each).get("module"), nn.ParameterList)
    ]


def cover(
    roots: Sequence[tuple[nn.Module, dict[Tensor, str]]], parameters: Sequence[Tensor]
) -> Iterator[nn.Module]:
    """Those of the roots that hold all the parameters between them, the largest first."""
    missing = {parameter: position for position, parameter in enumerate(parameters)}

    def merit(root: tuple[nn.Module, dict[Tensor, str]]) -> tuple[int, int, str, int]:
        held = [parameter for parameter in root[1] if parameter in missing]
        letters = sum(len(root[1][parameter]) for parameter in held)
        first = min((missing[parameter] for parameter in held), default=0)
        return -len(held), letters, type(root[0]).__name__, first

    while roots and merit(best := min(roots, key=merit))[0] < 0:
        for parameter in best[1]:
            missing.pop(parameter, None)
        yield best[0]
