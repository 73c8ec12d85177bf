"""Composer with FSDP, and with tensor parallelism on top."""

import os
import sys

import composer
import tiny
import torch
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel
from torch.utils.data import DataLoader, DistributedSampler


class Model(composer.ComposerModel):
    def __init__(self):
        super().__init__()
        self.model = tiny.Model()

    def forward(self, batch):
        return self.model(batch)

    def loss(self, outputs, batch):
        return outputs


variant, out = sys.argv[1:]
degree = 2 if variant == "composer_tp" else 1
torch.manual_seed(0)
model, rows = Model(), tiny.rows()
replicas, replica = (int(os.environ[name]) // degree for name in ("WORLD_SIZE", "RANK"))
parallelism = {"fsdp": {"state_dict_type": "sharded", "mixed_precision": "FULL"}}
if degree > 1:
    plan = {"model.up": ColwiseParallel(), "model.down": RowwiseParallel()}
    parallelism["tp"] = {"tensor_parallel_degree": degree, "layer_plan": plan}
composer.Trainer(
    model=model,
    optimizers=torch.optim.AdamW(model.parameters(), lr=1e-2),
    train_dataloader=DataLoader(
        rows, tiny.BATCH, sampler=DistributedSampler(rows, replicas, replica)
    ),
    max_duration=f"{tiny.STEPS}ba",
    parallelism_config=parallelism,
    device="cpu",
    seed=0,
    run_name="run",
    save_folder=out,
    save_interval=f"{tiny.SAVE_EVERY}ba",
    save_overwrite=True,
    autoresume=True,
    progress_bar=False,
).fit()
