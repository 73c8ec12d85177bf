"""Stock FSDP2 with tensor parallelism and Distributed Checkpoint:

zeroband run --nproc-per-island 4 examples/fsdp_tp.py --out 'runs/{island}'
"""

from typing import Any

import bytelm
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

parser = bytelm.add_checkpoint_flags(bytelm.parser(__doc__))
parser.add_argument("--tp", type=int, default=2, help="ranks that share each layer")
arguments = parser.parse_args()
training, validation = bytelm.read_windows(arguments.data)
dist.init_process_group(backend="zeroband")
device = bytelm.device_of_this_rank()
if dist.get_world_size() % arguments.tp != 0:
    raise SystemExit(f"--tp {arguments.tp} must divide the {dist.get_world_size()} ranks")
shape = (dist.get_world_size() // arguments.tp, arguments.tp)
mesh = init_device_mesh(device.type, shape, mesh_dim_names=("dp", "tp"))

torch.manual_seed(arguments.seed)
model = bytelm.Transformer().to(device)
for block in model.blocks:
    plan = {name: ColwiseParallel() for name in ("query", "key", "value", "up")}
    plan |= {name: RowwiseParallel() for name in ("mix", "down")}
    parallelize_module(block, mesh["tp"], plan)
    fully_shard(block, mesh=mesh["dp"])
# What tensor parallelism left alone is sharded by FSDP on each of the mesh's columns.
fully_shard(model, mesh=mesh["dp"])
optimizer = torch.optim.AdamW(model.parameters(), foreach=False)


def state(step: int) -> dict[str, Any]:
    """The step is also each rank's position in its data."""
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments, "step": torch.tensor(step)}


def save(step: int) -> None:
    dcp.save(state(step), checkpoint_id=arguments.out / f"step{step:08}")


done = 0
if arguments.out and (finished := sorted(arguments.out.glob("step*/.metadata"))):
    dcp.load(saved := state(0), checkpoint_id=finished[-1].parent)
    set_state_dict(
        model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
    )
    done = int(saved["step"])

replica = mesh["dp"].get_local_rank()
batches = bytelm.Batches(training, arguments.batch, replica, shape[0], arguments.seed)
bytelm.train(model, optimizer, batches, arguments, device, done, save if arguments.out else None)
bytelm.validate(model, validation, device)
dist.destroy_process_group()
