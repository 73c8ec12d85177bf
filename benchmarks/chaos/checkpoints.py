"""An island's checkpoints, and what may happen to them."""

import random
from dataclasses import dataclass
from pathlib import Path

import torch

from benchmarks.chaos import training

KEPT = 8


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    work: int
    damaged_digest: str = ""  # Of its anchor and momentum, if they are damaged.

    def __str__(self) -> str:
        return f"a {'damaged' if self.damaged_digest else 'sound'} checkpoint with work {self.work}"


def saved_in(folder: Path, history: int) -> list[Checkpoint]:
    """Those of one history, the oldest first. It deletes all but the first and the last few."""
    paths = sorted(folder.glob(f"*-{history}-*.pt"))
    for path in paths[1:-KEPT]:
        path.unlink()
    return [Checkpoint(path, int(path.stem.split("-")[2])) for path in paths if path.exists()]


def damaged_copy(sound: Checkpoint, path: Path, dice: random.Random) -> Checkpoint:
    """With one bit, or 64 bytes, of an anchor or a momentum changed."""
    checkpoint = torch.load(sound.path)
    arrays = training.outer_arrays(checkpoint)
    raw = dice.choice(arrays).view(-1).view(torch.uint8)
    first = dice.randrange(len(raw) - 64)
    if dice.random() < 0.5:
        raw[first] ^= 1 << dice.randrange(8)
    else:
        raw[first : first + 64] ^= torch.tensor([*dice.randbytes(64)], dtype=torch.uint8) | 1
    torch.save(checkpoint, path)
    return Checkpoint(path, sound.work, training.digest(arrays))
