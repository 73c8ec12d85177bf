"""The one table of what is taken from torch beyond its public interface, and of all patches.

Code that reads a private name calls `require(feature)` first, once it knows that the script uses
the feature. Code that patches calls `install`. Neither imports a private name at its top.
So a torch that has changed a name breaks one feature, by name, and only for those who use it.
"""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from zeroband_ext._config.log import log
from zeroband_ext._session import process_state
from zeroband_ext._torch.names import Fields, Name, find, owner_of, shown
from zeroband_ext._torch.patching import Function, wrap

TESTED = ((2, 11), (2, 16))

C10D = "torch.distributed.distributed_c10d"
RENDEZVOUS = "torch.distributed.rendezvous"
OPTIMIZER = "torch.optim.optimizer:Optimizer"
JOIN = "torch.distributed.algorithms.join:Join"
DCP = "torch.distributed.checkpoint"
FSDP1 = "torch.distributed.fsdp.fully_sharded_data_parallel"
DRAWS = (
    *("uniform_", "normal_", "trunc_normal_", "orthogonal_"),
    *("xavier_uniform_", "xavier_normal_", "kaiming_uniform_", "kaiming_normal_"),
)


class Feature(NamedTuple):
    purpose: str  # Completes "zeroband cannot ...".
    names: list[Name | Fields]


def _sampler(name: str, fields: str) -> Feature:
    path = f"torch.utils.data:{name}"
    return Feature(
        f"give each island its own data from a {name}",
        [Name(f"{path}.__iter__", "self"), Name(f"{path}.__len__", "self"), Fields(path, fields)],
    )


FEATURES = {
    "groups": Feature(
        "make process groups",
        [
            Name(
                f"{C10D}:_new_process_group_helper",
                "group_size, group_rank, global_ranks_in_group, backend, store, *, "
                "backend_options, ...",
                called_by=f"{C10D}:init_process_group",
            ),
            Name(f"{C10D}:_update_default_pg", "pg", called_by=f"{C10D}:destroy_process_group"),
            Name(f"{C10D}:_get_default_timeout", "backend", f"{C10D}:init_process_group"),
            Name(f"{C10D}:_world.pg_map"),
            Name(f"{C10D}:_world.pg_group_ranks"),
            Name(f"{C10D}:ProcessGroup._set_default_backend"),
            Name("torch._C._distributed_c10d:Backend.Options"),
        ],
    ),
    "like_nccl": Feature(
        'make a group named "zeroband" act as one named "nccl" does',
        [
            Name(f"{C10D}:_get_pg_default_device", "group"),
            Name(f"{C10D}:ProcessGroup.barrier", called_by=f"{C10D}:barrier"),
            Name(f"{C10D}:get_backend", "group"),
            Name(f"{C10D}:split_group", "parent_pg, split_ranks, timeout, pg_options, group_desc"),
        ],
    ),
    "host_dtensors": Feature(
        "gather the outer state with full_tensor() over NCCL alone",
        [
            Name("torch.distributed.tensor:DTensor.redistribute", "self, ..."),
            Name(f"{C10D}:ProcessGroup._device_types"),
        ],
    ),
    "monitored_barrier": Feature(
        "hold a monitored_barrier",
        [Name(f"{C10D}:monitored_barrier", "group, timeout, wait_all_ranks")],
    ),
    "island_size": Feature(
        "cut a job by ZEROBAND_ISLAND_SIZE",
        [
            Name(f"{RENDEZVOUS}:_rendezvous_handlers", called_by=f"{RENDEZVOUS}:rendezvous"),
            Name(f"{RENDEZVOUS}:_create_c10d_store", "hostname, port, rank, world_size, timeout"),
        ],
    ),
    "global_group": Feature(
        "make global_group()",
        [
            Name(f"{C10D}:_register_process_group"),
            Name(f"{C10D}:_get_default_group", ""),
            Name(f"{C10D}:_get_default_store", ""),
            Name(f"{C10D}:ProcessGroup._set_group_name"),
            Name(f"{C10D}:_world.pg_names"),
            Name(f"{C10D}:_world.pg_backend_config"),
            Name(f"{C10D}:_world.pg_to_tag"),
        ],
    ),
    "steps": Feature(
        "follow an optimizer's steps",
        [
            Name(f"{OPTIMIZER}.__init__", "self, ..."),
            Name(f"{OPTIMIZER}.state_dict", "self"),
            Name(f"{OPTIMIZER}.load_state_dict", "self, state_dict"),
            Fields(f"{OPTIMIZER}.profile_hook_step", "_optimizer_step_post_hooks"),
            Name("torch:_disable_dynamo"),
            Name("torch:Tensor._version"),
            Name("torch.utils._pytree:tree_leaves", "tree"),
            Fields(
                "torch.nn:Module",
                "_modules, _parameters, _buffers, _non_persistent_buffers_set, "
                "_state_dict_hooks, _save_to_state_dict",
            ),
        ],
    ),
    "backward": Feature(
        "follow backward passes",
        [
            Name("torch.autograd:backward", "tensors, ...", called_by="torch:Tensor.backward"),
            Name("torch._C:_current_graph_task_id"),
            Name("torch.autograd:Variable._execution_engine.queue_callback"),
        ],
    ),
    "model_state": Feature(
        "see a model being saved or loaded",
        [
            Name("torch.nn:Module.state_dict"),
            Name("torch.nn:Module.load_state_dict", "self, state_dict, ..."),
        ],
    ),
    "weight_loads": Feature(
        "prefer weights that the script has loaded to fresh ones",
        [Name("torch.nn:Module.load_state_dict"), Name("torch:load")],
    ),
    "weight_draws": Feature(
        "tell fresh weights by their values", [Name(f"torch.nn.init:{name}") for name in DRAWS]
    ),
    "uneven_inputs": Feature(
        "train under DDP's join()",
        [
            Name(
                f"{JOIN}.notify_join_context",
                "joinable",
                "torch.nn.parallel:DistributedDataParallel",
            ),
            Name(f"{JOIN}.__exit__", "self, type, value, traceback"),
        ],
    ),
    "grad_scaler": Feature(
        "average the gradients of a fused optimizer under GradScaler",
        [Fields("torch.amp:GradScaler.step", "found_inf, grad_scale")],
    ),
    "ddp": Feature(
        "train a DistributedDataParallel model",
        [Fields("torch.nn.parallel:DistributedDataParallel", "reducer, _module_parameters")],
    ),
    "dtensor": Feature(
        "train DTensor parameters, as of FSDP2 and tensor parallelism",
        [
            Name("torch.distributed.tensor:DTensor._local_tensor"),
            Name("torch.distributed.tensor:DTensor.__create_chunk_list__", "self"),
        ],
    ),
    "fsdp1": Feature(
        "train an FSDP1 model",
        [
            Fields("torch.distributed.fsdp._init_utils", "_handle, _inter_node_pg"),
            Fields(
                "torch.distributed.fsdp._flat_param",
                "flat_param, _fqns, _shapes, _params, _shard_param_infos, _local_shard, "
                "in_shard, offset_in_shard, numel_in_shard, intra_param_start_idx, "
                "_shared_param_infos, prim_module_name, prim_param_name, _param_extensions",
            ),
            Name(
                "torch.distributed.tensor._utils:compute_local_shape_and_global_offset",
                "global_shape, mesh, placements",
            ),
            Fields(
                "torch.distributed.fsdp._flat_param:FlatParamHandle",
                "uses_sharded_strategy, needs_unshard, reshard, post_reshard, _prefetched",
            ),
            Fields(f"{FSDP1}:FullyShardedDataParallel", "_fsdp_wrapped_module"),
        ],
    ),
    "file_exports": Feature(
        "export the model from a file of torch.save",
        [
            Name("torch._weights_only_unpickler:_get_allowed_globals", ""),
            Name("torch._weights_only_unpickler:_get_user_allowed_globals", ""),
        ],
    ),
    "compiled_names": Feature(
        "name the parameters of a compiled module",
        [Fields("torch._dynamo.eval_frame:OptimizedModule", "_orig_mod")],
    ),
    "checkpointed_names": Feature(
        "name the parameters under activation checkpointing",
        [
            Fields(
                "torch.distributed.algorithms._checkpoint.checkpoint_wrapper",
                "_checkpoint_wrapped_module",
            )
        ],
    ),
    "RandomSampler": _sampler("RandomSampler", "data_source, generator, _num_samples"),
    "SubsetRandomSampler": _sampler("SubsetRandomSampler", "indices, generator"),
    "WeightedRandomSampler": _sampler("WeightedRandomSampler", "weights, num_samples, generator"),
    "DistributedSampler": _sampler("DistributedSampler", "dataset, seed, num_samples, total_size"),
    "loaders": Feature(
        "give each island its own data from a DataLoader's workers or stream",
        [
            Name("torch.utils.data.dataloader:_BaseDataLoaderIter.__init__", "self, loader"),
            Fields("torch.utils.data.dataloader:_BaseDataLoaderIter", "_base_seed"),
        ],
    ),
    "plain_checkpoints": Feature(
        "load a Distributed Checkpoint that has no outer state",
        [
            Name(
                f"{DCP}.default_planner:create_default_local_load_plan",
                "state_dict, metadata, ...",
                called_by=f"{DCP}:DefaultLoadPlanner",
            )
        ],
    ),
    "flattened_state": Feature(
        "load a flattened optimizer state",
        [
            Name(
                f"{DCP}.state_dict:_unflatten_optim_state_dict",
                "optim, state_dict, ...",
                called_by=f"{DCP}.state_dict:set_optimizer_state_dict",
            )
        ],
    ),
    "full_state": Feature(
        "load a full optimizer state onto an accelerator",
        [
            Name(
                f"{DCP}.state_dict:_load_optim_state_dict",
                called_by=f"{DCP}.state_dict:set_optimizer_state_dict",
            ),
            Name(
                f"{DCP}.state_dict:_get_optim_state_dict",
                called_by=f"{DCP}.state_dict:set_optimizer_state_dict",
            ),
            Name("torch.utils._pytree:tree_map_only"),
        ],
    ),
    "stager": Feature(
        "reuse a stager's pinned memory for the outer state",
        [
            Name(f"{DCP}._state_dict_stager:StateDictStager.stage", "self, state_dict, ..."),
            Fields(f"{DCP}._state_dict_stager:StateDictStager", "_cached_storage_mapping"),
        ],
    ),
    "folder_saves": Feature(
        "keep apart the Distributed Checkpoints of islands",
        [
            Name(
                f"{DCP}.state_dict_saver:_save_state_dict",
                "state_dict, storage_writer, ...",
                called_by=f"{DCP}:save",
            ),
            Name(f"{DCP}.filesystem:CURRENT_DCP_VERSION"),
            Name(f"{DCP}.filesystem:FileSystem.concat_path", "self, path, suffix"),
            Fields(
                f"{DCP}.filesystem",
                "fs, path, save_id, overwrite, use_collectives, storage_meta, storage_data, "
                "relative_path",
            ),
        ],
    ),
    "process_saves": Feature(
        "keep apart the checkpoints that async_save writes in another process",
        [
            Name(
                f"{DCP}._async_process_executor:_ProcessBasedAsyncCheckpointExecutor.execute_save",
                "self, *, checkpoint_id, storage_writer, ...",
                called_by=f"{DCP}:async_save",
            ),
            Name(f"{DCP}._storage_utils:_storage_setup", "storage, checkpoint_id"),
        ],
    ),
    "folder_loads": Feature(
        "find an island's Distributed Checkpoint in a shared folder",
        [
            Name(f"{DCP}:FileSystemReader.read_metadata", "self", f"{DCP}:load"),
            Name(f"{DCP}:FileSystemReader.prepare_local_plan", "self, plan"),
            Name(f"{DCP}:FileSystemReader.prepare_global_plan", "self, plans"),
            Name(f"{DCP}:FileSystemReader.read_data", "self, ..."),
            Fields(f"{DCP}:FileSystemReader", "fs, path"),
        ],
    ),
    "safetensors_loads": Feature(
        "find an island's safetensors checkpoint in a shared folder",
        [
            Name(f"{DCP}:HuggingFaceStorageReader.read_metadata", "self"),
            Name(f"{DCP}:HuggingFaceStorageReader.read_data", "self, ..."),
            Fields(f"{DCP}:HuggingFaceStorageWriter", "consolidated_output_path"),
        ],
    ),
    "file_saves": Feature(
        "notice islands that torch.save to one path",
        [
            Name("torch.serialization:_open_zipfile_writer_file", called_by="torch:save"),
            Name("torch.serialization:_open_zipfile_writer_file.__init__", "self, name"),
            Name("torch.serialization:_open_zipfile_writer_file.__exit__", "self"),
        ],
    ),
    "file_loads": Feature(
        "keep the outer state on the host under torch.load's map_location",
        [Name("torch:load", "f, map_location, *, mmap, ...")],
    ),
    "fsdp1_state": Feature(
        "save or load an FSDP1 optimizer's state",
        [
            Name(
                f"{FSDP1}:_optim_state_dict",
                "*, optim_state_dict, ...",
                called_by=f"{FSDP1}:FullyShardedDataParallel",
            ),
            Name(
                f"{FSDP1}:_flatten_optim_state_dict",
                "optim_state_dict, ...",
                called_by=f"{FSDP1}:FullyShardedDataParallel",
            ),
        ],
    ),
}

_installed: set[str] = set()


@functools.cache
def problems(feature: str) -> tuple[str, ...]:
    """How this torch differs from the table. The first call imports the modules concerned."""
    return tuple(filter(None, (name.problem() for name in FEATURES[feature].names)))


def tested() -> str:
    return " to ".join(".".join(map(str, version)) for version in TESTED)


def explain(feature: str) -> str:
    return (
        f"zeroband cannot {FEATURES[feature].purpose} with torch {find('torch').__version__}: "
        f"{'; '.join(problems(feature))}. Upgrade zeroband-ext, or use torch {tested()}"
    )


def require(feature: str) -> None:
    """Raises if this torch lacks something that the feature takes. Cheap after the first call."""
    if problems(feature):
        raise RuntimeError(explain(feature))


def install(
    feature: str,
    patches: Mapping[str, Function],
    guards: Mapping[str, Callable[..., bool] | None] | None = None,
) -> bool:
    """Applies all of a feature's patches, once, or none. Returns whether they are in place.

    `patches` maps the last word of a name in the table to `wrapper(original, *args, **kwargs)`.

    `guards` are for a torch that does not fit. Each is the path of a public method through which
    any use of the feature passes. It will raise as `require` does, in a process that is part of a
    run, if its test is None or returns True for the call's arguments. Choose methods: a script
    may have imported a function before it was replaced.
    """
    listed = {name.short: name for name in FEATURES[feature].names if isinstance(name, Name)}
    targets = [(listed[short].path, wrapper) for short, wrapper in patches.items()]
    if feature not in _installed:
        _installed.add(feature)
        if problems(feature):
            for path, test in (guards or {}).items():
                _guard(feature, path, test)
        else:
            for path, wrapper in targets:
                owner, name = owner_of(path)
                wrap(owner, name, wrapper)
                if path == f"{C10D}:{name}":
                    share(owner, name)
    return not problems(feature)


def share(c10d: Any, name: str) -> None:
    """Hands a patched function to the modules that took it while torch was being imported."""
    patched = getattr(c10d, name)
    for path in ("torch.distributed", "torch.distributed.device_mesh"):
        if getattr(sys.modules.get(path), name, None) is patched.__wrapped__:
            setattr(sys.modules[path], name, patched)


def _guard(feature: str, path: str, test: Callable[..., bool] | None) -> None:
    def refuse(original: Function, *args: Any, **kwargs: Any) -> Any:
        if process_state.current is not None and (test is None or test(*args, **kwargs)):
            require(feature)
        return original(*args, **kwargs)

    try:
        owner, name = owner_of(path)
    except (ImportError, AttributeError):
        return  # What has gone from torch cannot be used.
    if hasattr(owner, name):
        wrap(owner, name, refuse)
    else:
        log.warning("%s. No error will show it, as %s is gone too", explain(feature), shown(path))
