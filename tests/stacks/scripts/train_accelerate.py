"""A plain loop under Accelerate, with a shuffling loader."""

import os
import sys

import tiny
import torch
from accelerate import Accelerator
from accelerate.utils import DataLoaderConfiguration, InitProcessGroupKwargs, set_seed
from torch.utils.data import DataLoader

_, out = sys.argv[1:]
accelerator = Accelerator(
    cpu=True,
    kwargs_handlers=[InitProcessGroupKwargs(backend="gloo")],
    dataloader_config=DataLoaderConfiguration(use_seedable_sampler=True),
)
set_seed(0)
model = tiny.Model()
optimizer = torch.optim.AdamW(tiny.groups(model), lr=1e-2)
loader = DataLoader(tiny.rows(), tiny.BATCH, shuffle=True)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

done = max(map(int, os.listdir(out)), default=0)
if done:
    accelerator.load_state(f"{out}/{done}")
batches = accelerator.skip_first_batches(loader, done)
for step, batch in zip(range(done + 1, tiny.STEPS + 1), batches, strict=False):
    accelerator.backward(model(batch))
    optimizer.step()
    optimizer.zero_grad()
    if step % tiny.SAVE_EVERY == 0:
        accelerator.save_state(f"{out}/{step}")
accelerator.end_training()
