"""What the doctor trains on GPUs, and the weights that must come of it.

The loss is linear, so each gradient is known beforehand. A parameter's rows are all equal, so the
reference needs only one. It uses torch alone, on the CPU.
"""

import zlib
from typing import NamedTuple

import torch
from torch import Tensor

ISLANDS = ("island0", "island1")
TENSORS = 4
# A prime, so that a chunk that lands in the wrong place does not meet equal values.
ROW = 1021
PERIOD, PERIODS, OVERLAP = 4, 5, 2
INNER_LR, OUTER_LR, OUTER_MOMENTUM = 1 / 64, 0.7, 0.8
# How far a weight may be off, as a part of the largest. A step that is missed moves it further.
TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 1 / 64}


class Case(NamedTuple):
    dtype: torch.dtype
    overlap: int

    @property
    def steps(self) -> int:
        return PERIOD * PERIODS + self.overlap

    def __str__(self) -> str:
        name = str(self.dtype).removeprefix("torch.")
        return f"{name}, {'with' if self.overlap else 'without'} overlap"


CASES = [Case(dtype, overlap) for dtype in TOLERANCE for overlap in (0, OVERLAP)]


def _rows(*key: object) -> Tensor:
    generator = torch.Generator().manual_seed(zlib.crc32(repr(key).encode()))
    return torch.randint(-4, 5, (TENSORS, ROW), generator=generator).float()


def start(island: str) -> Tensor:
    return _rows(island) / 16


def gradient(island: str, step: int) -> Tensor:
    return _rows(island, step)


def final_weights(case: Case) -> dict[str, Tensor]:
    """By island. All start from the first one's weights."""
    anchor, momentum = start(ISLANDS[0]), torch.zeros(TENSORS, ROW)
    weights = {island: anchor.to(case.dtype) for island in ISLANDS}
    sent: dict[str, Tensor] = {}
    for step in range(1, case.steps + 1):
        for island, own in weights.items():
            weights[island] = (own.float() - INNER_LR * gradient(island, step)).to(case.dtype)
        if step % PERIOD == 0:
            sent = {island: own.float() for island, own in weights.items()}
        if sent and step % PERIOD == case.overlap:
            update = anchor - torch.stack(list(sent.values())).mean(0)
            momentum = OUTER_MOMENTUM * momentum + update
            anchor = anchor - OUTER_LR * (update + OUTER_MOMENTUM * momentum)
            for island, own in weights.items():
                weights[island] = (anchor + (own.float() - sent[island])).to(case.dtype)
    return {island: own.float() for island, own in weights.items()}
