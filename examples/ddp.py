"""Stock DDP with torch.save:  zeroband run examples/ddp.py --out 'runs/{island}'"""

import bytelm
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

arguments = bytelm.add_checkpoint_flags(bytelm.parser(__doc__)).parse_args()
training, validation = bytelm.read_windows(arguments.data)
dist.init_process_group(backend="zeroband")
device = bytelm.device_of_this_rank()
rank, ranks = dist.get_rank(), dist.get_world_size()

torch.manual_seed(arguments.seed)
model = DistributedDataParallel(bytelm.Transformer().to(device))
optimizer = torch.optim.AdamW(model.parameters(), fused=True)

path = arguments.out and arguments.out / "checkpoint.pt"
done = 0
if path and path.exists():
    saved = torch.load(path, map_location="cpu")
    model.module.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    done = saved["step"]


def save(step: int) -> None:
    """The step is also each rank's position in its data."""
    if rank == 0:
        state = {"model": model.module.state_dict(), "optimizer": optimizer.state_dict()}
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save({**state, "step": step}, path.with_suffix(".partial"))
        path.with_suffix(".partial").replace(path)


batches = bytelm.Batches(training, arguments.batch, rank, ranks, arguments.seed)
bytelm.train(model, optimizer, batches, arguments, device, done, save if path else None)
bytelm.validate(model.module, validation, device)
dist.destroy_process_group()
