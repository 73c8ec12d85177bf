"""The model and data of the scripts that bring their own."""

import torch
from torch import nn

STEPS = 22  # The launcher sets another number for a longer run.
SAVE_EVERY = 6
BATCH = 4
VOCABULARY = 64
ASSETS = "../assets"


def rows():
    count = max(400, 4 * BATCH * STEPS)  # One epoch lasts to the end.
    return torch.randint(VOCABULARY, (count, 16), generator=torch.Generator().manual_seed(0))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 16)
        self.norm = nn.LayerNorm(16)
        self.up = nn.Linear(16, 32)
        self.down = nn.Linear(32, 16)
        self.head = nn.Linear(16, VOCABULARY)

    def forward(self, tokens):
        """Returns the loss."""
        hidden = self.embedding(tokens[:, :-1])
        hidden = hidden + self.down(self.up(self.norm(hidden)).tanh())
        logits = self.head(hidden).float()
        return nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def groups(model):
    """With and without weight decay."""
    return [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
