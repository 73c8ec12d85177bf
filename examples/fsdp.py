"""Stock FSDP2:  zeroband run --islands 2 --nproc-per-island 2 examples/fsdp.py"""

import bytelm
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

arguments = bytelm.parser(__doc__).parse_args()
training, validation = bytelm.read_windows(arguments.data)
dist.init_process_group(backend="zeroband")
device = bytelm.device_of_this_rank()

torch.manual_seed(arguments.seed)
model = bytelm.Transformer().to(device)
mesh = init_device_mesh(device.type, (dist.get_world_size(),))
for block in model.blocks:
    fully_shard(block, mesh=mesh, reshard_after_forward=False)
fully_shard(model, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), fused=True)

batches = bytelm.Batches(training, arguments.batch, dist.get_rank(), mesh.size(), arguments.seed)
bytelm.train(model, optimizer, batches, arguments, device)
bytelm.validate(model, validation, device)
dist.destroy_process_group()
