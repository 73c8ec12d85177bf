"""Reads and reshards FSDP's modules. FSDP1 has no public interface for either."""

import sys
from typing import Any, NamedTuple

from torch import Tensor, nn


class Original(NamedTuple):
    """One of the parameters that FSDP1 has flattened together, and this rank's part of it."""

    name: str  # Within the unit.
    shape: tuple[int, ...]
    parameter: Tensor | None  # None without `use_orig_params`.
    begin: int  # Of this rank's values in the flattened parameter.
    numel: int
    start: int  # Of those values in this rank's shard of the flat parameter.


def _is_a(module: nn.Module, kind: str) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return isinstance(module, getattr(fsdp, kind, ()))


def is_fsdp1_unit(module: Any) -> bool:
    return _is_a(module, "FullyShardedDataParallel") and module._handle is not None


def is_sharded(module: nn.Module) -> bool:
    return _is_a(module, "FSDPModule") or is_fsdp1_unit(module)


def reshard(module: Any) -> None:
    """After a forward with no backward, FSDP keeps gathered weights and would miss a write."""
    if _is_a(module, "FSDPModule"):
        module.reshard()
        return
    handle = module._handle
    lazily_begun = hasattr(handle.flat_param, "_local_shard")
    if lazily_begun and handle.uses_sharded_strategy and not handle.needs_unshard():
        handle.reshard(True)
        handle.post_reshard()
        handle._prefetched = False


def flat_parameter(unit: Any) -> Tensor:
    flat: Tensor = unit._handle.flat_param
    return flat


def local_shard(flat: Tensor) -> Tensor:
    """This rank's values, even while the flat parameter's data is a gathered copy."""
    return getattr(flat, "_local_shard", flat)


def groups_of(unit: Any) -> list[Any]:
    """The group that shards it and, under hybrid sharding, the one that replicates it."""
    return list(filter(None, (unit.process_group, getattr(unit, "_inter_node_pg", None))))


def originals_of(unit: Any) -> list[Original]:
    flat = unit._handle.flat_param
    return [
        Original(
            name=flat._fqns[index],
            shape=tuple(flat._shapes[index]),
            parameter=None if flat._params is None else flat._params[index],
            begin=info.intra_param_start_idx if info.in_shard else 0,
            numel=info.numel_in_shard if info.in_shard else 0,
            start=info.offset_in_shard or 0,
        )
        for index, info in enumerate(flat._shard_param_infos)
    ]


def tied_names(unit: Any) -> list[tuple[str, str]]:
    """Within the unit: each further name of a parameter, with its name in `originals_of`."""
    return [
        (f"{each.module_name}.{each.param_name}", f"{each.prim_module_name}.{each.prim_param_name}")
        for each in unit._handle.flat_param._shared_param_infos
    ]


def tensor_parallel_places(unit: Any) -> dict[str, tuple[tuple[int, ...], tuple[int, ...]]]:
    """Of the originals that are this rank's parts of DTensors: the whole shape, and the offset."""
    flat, places = unit._handle.flat_param, {}
    for name, spec in zip(flat._fqns, flat._param_extensions, strict=True):
        if hasattr(spec, "placements"):
            utilities = sys.modules["torch.distributed.tensor._utils"]
            box = utilities.compute_local_shape_and_global_offset(
                spec.shape, spec.mesh, spec.placements
            )
            places[name] = tuple(spec.shape), tuple(box[1])
    return places
