"""What torchtitan 0.4 needs of torch 2.15, for a torch before that. Import it first.

torchtitan hands FSDP plain tensors with spmd_types annotations, and computes on plain tensors.
FSDP stores them as DTensors either way, so an optimizer sees the same parameters on both.
"""

import spmd_types as spmd
import torch.distributed as dist
from spmd_types.runtime import get_partition_spec
from spmd_types.types import partition_spec_to_shard_types
from torch import nn
from torch.distributed import fsdp, pipelining
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.distributed.tensor import DTensor, Replicate


def _policy(*args, param_dtype_override_fn=None, own=fsdp.MixedPrecisionPolicy.__init__, **kwargs):
    own(*args, **kwargs)  # Llama overrides no dtype.


def _store(self, param, device, placement_fn, mesh_info, own=FSDPParam._init_sharded_param):
    mesh, types = mesh_info.spmd_mesh, dict(spmd.get_local_type(param))
    if (spec := get_partition_spec(param)) is not None:
        types.update(partition_spec_to_shard_types(spec))
    placements, self.partial_in = [Replicate()] * mesh.ndim, None
    if "tp" in mesh.mesh_dim_names:
        kind = types[spmd.MeshAxis.of(mesh.get_group("tp"))]
        placements[mesh.mesh_dim_names.index("tp")] = spmd.spmd_type_to_dtensor_placement(kind)
        self.partial_in = mesh.get_group("tp") if kind is spmd.R else None
    stored = nn.Parameter(DTensor.from_local(param.data, mesh, placements), param.requires_grad)
    own(self, stored, device, placement_fn and (lambda _: placement_fn(param)), mesh_info)
    self._unsharded_dtensor_spec = None  # So that the gathered parameter is plain.


def _gradient(self, gradient):
    if self.partial_in is not None:
        dist.all_reduce(gradient, group=self.partial_in)
    return gradient


# Imported for mixtures of experts only.
for _name in ("PipelineStageInfo", "analyze_pipeline_activation_liveness"):
    vars(pipelining).setdefault(_name, type(_name, (), {}))
vars(dist).setdefault("set_timeout", dist.distributed_c10d._set_pg_timeout)
fsdp.MixedPrecisionPolicy.__init__ = _policy
FSDPParam._init_sharded_param = _store
FSDPParam._get_grad_inner_tensor = _gradient
