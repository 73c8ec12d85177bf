"""Ways in which a stock script spreads the toy model over its island.

Each returns the model, and this rank's share of the batch as (index, count).
"""

import functools

import torch
import torch.distributed as dist
from torch.distributed._composable.replicate import replicate as composable_replicate
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    CPUOffload,
    CPUOffloadPolicy,
    FullyShardedDataParallel,
    MixedPrecisionPolicy,
    ShardingStrategy,
    fully_shard,
)
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel

from tests.support import toy

WHOLE_BATCH = (0, 1)


def _by_rank():
    return dist.get_rank(), dist.get_world_size()


def _device(model):
    return next(model.parameters()).device


def _mesh(model, *names, **sizes):
    rest = dist.get_world_size() // functools.reduce(int.__mul__, sizes.values(), 1)
    shape = tuple(sizes.get(name, rest) for name in names)
    return init_device_mesh(_device(model).type, shape, mesh_dim_names=names)


def plain(model):
    return model, WHOLE_BATCH


def ddp(model):
    return DistributedDataParallel(model), _by_rank()


def replicate(model):
    return composable_replicate(model), _by_rank()


def compiled(model):
    return torch.compile(DistributedDataParallel(model), backend="aot_eager"), _by_rank()


def fsdp1(model, **options):
    policy = ModuleWrapPolicy([toy.Block])
    wrapped = FullyShardedDataParallel(
        model, auto_wrap_policy=policy, device_id=_device(model), **options
    )
    return wrapped, _by_rank()


def fsdp1_original(model):
    return fsdp1(model, use_orig_params=True)


def fsdp1_mesh(model, **options):
    """Without a mesh, torch cannot load a sharded state in which some rank has an empty shard."""
    return fsdp1(model, device_mesh=_mesh(model, "shard"), **options)


def fsdp1_hybrid(model):
    mesh = _mesh(model, "replica", "shard", shard=2)
    return fsdp1(model, device_mesh=mesh, sharding_strategy=ShardingStrategy.HYBRID_SHARD)


def fsdp1_offload(model):
    return fsdp1(model, cpu_offload=CPUOffload(True))


def fsdp2(model, mesh=None, **options):
    mesh = mesh or _mesh(model, "shard")
    for module in (model.first, model.second, model):
        fully_shard(module, mesh=mesh, **options)
    return model, _by_rank()


def fsdp2_offload(model):
    return fsdp2(model, offload_policy=CPUOffloadPolicy(pin_memory=False))


def fsdp2_mixed(model):
    return fsdp2(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))


def fsdp2_meta(model):
    mesh, weights = _mesh(model, "shard"), toy.weights_of(model)
    fsdp2(model.to("meta"), mesh)
    model.to_empty(device="cpu")
    for name, values in weights.items():  # As an initialiser does: a load would win at the start.
        model.get_parameter(name).detach().copy_(distribute_tensor(values, mesh, [Shard(0)]))
    return model, _by_rank()


def hsdp(model):
    return fsdp2(model, _mesh(model, "replica", "shard", shard=2))


def _split_layers(model, mesh):
    for block in (model.first, model.second):
        parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})


def tp(model):
    _split_layers(model, _mesh(model, "tp"))
    return model, WHOLE_BATCH


def sequence(model):
    mesh = _mesh(model, "tp")
    for block in (model.first, model.second):
        scatter = PrepareModuleInput(
            input_layouts=Replicate(), desired_input_layouts=Shard(1), use_local_output=True
        )
        parallelize_module(block, mesh, scatter)
        plan = {"norm": SequenceParallel(), "up": ColwiseParallel(input_layouts=Shard(1))}
        parallelize_module(block, mesh, {**plan, "down": RowwiseParallel()})
    return model, WHOLE_BATCH


def fsdp_tp(model):
    mesh = _mesh(model, "shard", "tp", tp=2)
    _split_layers(model, mesh["tp"])
    fsdp2(model, mesh["shard"])
    return model, (dist.get_rank() // 2, dist.get_world_size() // 2)


def hsdp_tp(model):
    mesh = _mesh(model, "replica", "shard", "tp", shard=2, tp=2)
    _split_layers(model, mesh["tp"])
    fsdp2(model, mesh["replica", "shard"])
    return model, (dist.get_rank() // 2, dist.get_world_size() // 2)
