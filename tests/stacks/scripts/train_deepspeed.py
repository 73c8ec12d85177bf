"""DeepSpeed's ZeRO in bf16, with two parameter groups."""

import itertools
import sys

import deepspeed
import tiny
import torch
from torch.utils.data import DataLoader, DistributedSampler

variant, out = sys.argv[1:]
deepspeed.init_distributed("gloo")
torch.manual_seed(0)
model = tiny.Model()
engine, *_ = deepspeed.initialize(
    model=model,
    optimizer=torch.optim.AdamW(tiny.groups(model), lr=1e-2),
    config={
        "train_micro_batch_size_per_gpu": tiny.BATCH,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": int(variant[-1]), "reduce_bucket_size": 10_000}
        | ({"stage3_param_persistence_threshold": 100} if variant[-1] == "3" else {}),
    },
)
engine.load_checkpoint(out)

rows = tiny.rows()
loader = DataLoader(rows, tiny.BATCH, sampler=DistributedSampler(rows))
for batch in itertools.islice(loader, engine.global_steps, tiny.STEPS):
    engine.backward(engine(batch))
    engine.step()
    if engine.global_steps % tiny.SAVE_EVERY == 0:
        engine.save_checkpoint(out)
