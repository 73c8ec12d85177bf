"""Finds the process's modules, and walks them under names that every island agrees on."""

import gc
import sys
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from zeroband_ext._torch.private import WRAPPER_ATTRIBUTES, children, own_buffers, own_parameters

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


def join(*parts: str) -> str:
    return ".".join(
        word for part in parts for word in part.split(".") if word not in (*WRAPPER_ATTRIBUTES, "")
    )


def named_children(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The module that DDP wraps has no name."""
    wraps = isinstance(module, DistributedDataParallel | DataParallel)
    for name, child in children(module).items():
        if child is not None:
            yield "" if wraps and name == "module" else name, child


def walk(module: nn.Module, prefix: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """Like named_modules, without the names that wrappers add."""
    if id(module) in seen:
        return
    seen.add(id(module))
    yield prefix, module
    for name, child in named_children(module):
        yield from walk(child, join(prefix, name), seen)


def names_in(root: nn.Module) -> dict[Tensor, str]:
    names: dict[Tensor, str] = {}
    for prefix, module in walk(root, "", set()):
        for name, parameter in own_parameters(module).items():
            if parameter is not None:
                names.setdefault(parameter, join(prefix, name))
    return names


def count_buffers(root: nn.Module) -> int:
    return sum(len(own_buffers(module)) for module in root.modules())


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
