"""Finds the modules that own some parameters, and from them names that every island agrees on."""

import gc
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from zeroband_ext._log import log
from zeroband_ext._training.holdings import Holding, flat_holdings, holding_of, is_dtensor

WRAPPERS = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")

T = TypeVar("T")


def live_instances(kind: type[T]) -> list[T]:
    gc.collect()  # Ranks must not differ by when their garbage was last collected.
    return [each for each in gc.get_objects() if issubclass(type(each), kind)]


def _is_fsdp(module: nn.Module, kind: str) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, getattr(fsdp, kind))


def _is_fsdp1_unit(module: Any) -> bool:
    return _is_fsdp(module, "FullyShardedDataParallel") and module._handle is not None


def _join(*parts: str) -> str:
    return ".".join(
        word for part in parts for word in part.split(".") if word not in (*WRAPPERS, "")
    )


def _walk(module: nn.Module, prefix: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """Like named_modules, without the names that wrappers add."""
    if id(module) in seen:
        return
    seen.add(id(module))
    yield prefix, module
    wraps = isinstance(module, DistributedDataParallel | DataParallel)
    for name, child in vars(module).get("_modules", {}).items():
        if child is not None:
            yield from _walk(child, _join(prefix, "" if wraps and name == "module" else name), seen)


def _names_in(root: nn.Module) -> dict[Tensor, str]:
    names: dict[Tensor, str] = {}
    for prefix, module in _walk(root, "", set()):
        for name, parameter in vars(module).get("_parameters", {}).items():
            if parameter is not None:
                names.setdefault(parameter, _join(prefix, name))
    return names


class Models:
    def __init__(self, parameters: Sequence[Tensor], given_names: Mapping[Tensor, str]) -> None:
        modules = live_instances(nn.Module)
        self._sharded: list[Any] = [
            each for each in modules if _is_fsdp(each, "FSDPModule") or _is_fsdp1_unit(each)
        ]
        self.reshard()  # While FSDP has gathered weights, modules do not show the optimizer's.
        self.roots: list[nn.Module] = []
        holdings: dict[Tensor, Holding] = {}
        for root in self._cover(modules, parameters):
            self._take_in(root, holdings)
        unowned = [parameter for parameter in parameters if parameter not in holdings]
        for position, parameter in enumerate(unowned):
            holdings[parameter] = holding_of(parameter, given_names.get(parameter, f"#{position}"))
        if unnamed := sum(parameter not in given_names for parameter in unowned):
            log.warning(
                "%d parameters belong to no module, so islands match them by position; their "
                "order must be the same everywhere",
                unnamed,
            )
        own = {id(module) for root in self.roots for _, module in _walk(root, "", set())}
        self._sharded = [module for module in self._sharded if id(module) in own]
        self._note_replicas(modules, holdings)
        self._note_tensor_parallelism(list(holdings.values()))
        self.trained = [holdings.pop(parameter) for parameter in parameters]
        self.frozen = list(holdings.values())

    def _cover(self, modules: list[nn.Module], parameters: Sequence[Tensor]) -> Iterator[nn.Module]:
        """Outermost modules that hold all the parameters between them, the largest first."""
        inner = {id(child) for each in modules for child in vars(each).get("_modules", {}).values()}
        roots = [
            (each, _names_in(each))
            for each in modules
            # `replicate` keeps a DDP of its own, over a mere list of the parameters.
            if id(each) not in inner
            and not isinstance(vars(each).get("_modules", {}).get("module"), nn.ParameterList)
        ]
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

    def _take_in(self, root: nn.Module, holdings: dict[Tensor, Holding]) -> None:
        names = _names_in(root)
        taken = {holding.name for holding in holdings.values()}
        outer = f"model{len(self.roots)}" if taken & set(names.values()) else ""
        self.roots.append(root)
        for prefix, module in _walk(root, outer, set()):
            if _is_fsdp1_unit(module):
                originals = [_join(prefix, name) for name in module._handle.flat_param._fqns]
                for holding in flat_holdings(module, originals):
                    holdings.setdefault(holding.parameter, holding)
        for parameter, name in names.items():
            if parameter not in holdings and not nn.parameter.is_lazy(parameter):
                holdings[parameter] = holding_of(parameter, _join(outer, name))

    @staticmethod
    def _note_replicas(modules: list[nn.Module], holdings: dict[Tensor, Holding]) -> None:
        for ddp in modules:
            if isinstance(ddp, DistributedDataParallel) and "reducer" in vars(ddp):
                if ddp.process_group not in dist.distributed_c10d._world.pg_group_ranks:
                    continue  # Left over from a process group that has been destroyed.
                first = min(dist.get_process_group_ranks(ddp.process_group))
                for parameter in ddp._module_parameters:
                    if parameter in holdings:
                        holdings[parameter].partners = [*holdings[parameter].partners, first]

    def _note_tensor_parallelism(self, holdings: list[Holding]) -> None:
        """What a plan leaves alone is repeated along the mesh on which the rest is split."""
        meshes: dict[Holding, Any] = {
            each: each.parameter.device_mesh  # type: ignore[attr-defined]
            for each in holdings
            if is_dtensor(each.parameter)
        }
        if not meshes:
            return
        widest = max(meshes.values(), key=lambda mesh: mesh.size())
        for holding in holdings:
            # Beside FSDP, a plain tensor is one that it was told to ignore, such as an expert.
            if meshes[holding].size() < widest.size() if holding in meshes else not self._sharded:
                holding.likely_partners = [int(widest.mesh.min())]

    def reshard(self) -> None:
        """After a forward with no backward, FSDP keeps gathered weights and would miss a write."""
        for module in self._sharded:
            if _is_fsdp(module, "FSDPModule"):
                module.reshard()
                continue
            handle = module._handle
            lazily_begun = hasattr(handle.flat_param, "_local_shard")
            if lazily_begun and handle.uses_sharded_strategy and not handle.needs_unshard():
                handle.reshard(True)
                handle.post_reshard()
                handle._prefetched = False
