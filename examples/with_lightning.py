"""Stock Lightning:  zeroband run examples/with_lightning.py"""

import os

import bytelm
import lightning
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor
from torch.utils.data import DataLoader

arguments = bytelm.parser(__doc__).parse_args()
training, validation = bytelm.read_windows(arguments.data)


class Module(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = bytelm.Transformer()

    def training_step(self, batch: Tensor) -> Tensor:
        return self.model(batch.long())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), arguments.lr)


lightning.seed_everything(arguments.seed)
trainer = lightning.Trainer(
    strategy=DDPStrategy(process_group_backend="zeroband"),
    devices=int(os.environ["LOCAL_WORLD_SIZE"]),
    max_steps=arguments.steps,
    barebones=True,
)
trainer.fit(module := Module(), DataLoader(training, arguments.batch, shuffle=True))
bytelm.validate(module.model, validation, module.device)
