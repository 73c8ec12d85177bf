"""Megatron-Core's DDP and distributed optimizer in bf16, saved as Megatron-LM's "torch" format.

The "sharded" variants only build a sharded state, and do not write it.
"""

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
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch.utils.data import DataLoader, DistributedSampler

variant, out = sys.argv[1:]
distributed = variant != "sharded_plain"
dist.init_process_group("gloo")
parallel_state.initialize_model_parallel()
torch.manual_seed(0)
module = tiny.Model().bfloat16()
module.config = TransformerConfig(num_layers=1, hidden_size=16, num_attention_heads=1, bf16=True)
model = DistributedDataParallel(
    module.config,
    DistributedDataParallelConfig(use_distributed_optimizer=distributed, grad_reduce_in_fp32=True),
    module,
)
optimizer = get_megatron_optimizer(
    OptimizerConfig(
        lr=1e-2, bf16=True, params_dtype=torch.bfloat16, use_distributed_optimizer=distributed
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
    if step % tiny.SAVE_EVERY == 0 and variant.startswith("sharded"):
        weights = make_sharded_tensors_for_checkpoint(module.state_dict(keep_vars=True), "")
        metadata = {"distrib_optim_sharding_type": "dp_reshardable"}
        optimizer.sharded_state_dict(weights, metadata=metadata)
    elif step % tiny.SAVE_EVERY == 0:
        optimizer.save_parameter_state(f"{out}/distrib_optim.pt")
        if dist.get_rank() == 0:
            state = {"model": module.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save({"iteration": step, **state}, f"{out}/model.pt")
dist.destroy_process_group()
