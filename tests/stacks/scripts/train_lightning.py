"""Lightning's DDP. Only a stateful loader lets it resume in the middle of an epoch."""

import os
import sys

import lightning
import tiny
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = tiny.Model()

    def training_step(self, batch):
        return self.model(batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(tiny.groups(self), lr=1e-2)

    def train_dataloader(self):
        rows = tiny.rows()
        return StatefulDataLoader(rows, tiny.BATCH, sampler=StatefulDistributedSampler(rows))


_, out = sys.argv[1:]
lightning.seed_everything(0)
trainer = lightning.Trainer(
    accelerator="cpu",
    strategy="ddp",
    devices=int(os.environ["WORLD_SIZE"]),
    max_steps=tiny.STEPS,
    callbacks=[ModelCheckpoint(out, every_n_train_steps=tiny.SAVE_EVERY, save_last=True)],
    logger=False,
    enable_progress_bar=False,
)
last = f"{out}/last.ckpt"
trainer.fit(Module(), ckpt_path=last if os.path.exists(last) else None)
