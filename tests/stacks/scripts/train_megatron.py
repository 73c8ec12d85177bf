"""Megatron-Core's DDP and distributed optimizer in bf16, saved as Megatron-LM's "torch" format."""

import itertools
import os
import sys

import tiny
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.transformer import TransformerConfig
from torch.utils.data import DataLoader, DistributedSampler

_, out = sys.argv[1:]
dist.init_process_group("gloo")
parallel_state.initialize_model_parallel()
torch.manual_seed(0)
module = tiny.Model().bfloat16()
module.config = TransformerConfig(num_layers=1, hidden_size=16, num_attention_heads=1, bf16=True)
model = DistributedDataParallel(
    module.config,
    DistributedDataParallelConfig(use_distributed_optimizer=True, grad_reduce_in_fp32=True),
    module,
)
optimizer = get_megatron_optimizer(
    OptimizerConfig(
        lr=1e-2, bf16=True, params_dtype=torch.bfloat16, use_distributed_optimizer=True
    ),
    [model],
)

done = 0
if os.path.exists(f"{out}/model.pt"):
    saved = torch.load(f"{out}/model.pt", weights_only=False)
    done = saved["iteration"]
    module.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    optimizer.load_parameter_state(f"{out}/distrib_optim.pt")

rows = tiny.rows()
loader = DataLoader(rows, tiny.BATCH, sampler=DistributedSampler(rows))
for step, batch in itertools.islice(enumerate(loader, 1), done, tiny.STEPS):
    model.zero_grad_buffer()
    optimizer.zero_grad()
    model(batch).backward()
    model.finish_grad_sync()
    optimizer.step()
    if step % tiny.SAVE_EVERY == 0:
        optimizer.save_parameter_state(f"{out}/distrib_optim.pt")
        if dist.get_rank() == 0:
            state = {"model": module.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save({"iteration": step, **state}, f"{out}/model.pt")
dist.destroy_process_group()
