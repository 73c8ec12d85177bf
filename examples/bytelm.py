"""What the examples share: a byte-level transformer, its text, and a stock training loop."""

import argparse
import math
import os
import sysconfig
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DistributedSampler

BYTES = 256
CONTEXT = 32
WIDTH = 64
HEAD_WIDTH = 16
VALIDATION_WINDOWS = 2048


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.query, self.key, self.value, self.mix = (
            nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4)
        )
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.attention_norm(x)
        heads = (
            project(normed).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        attended = F.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(BYTES, WIDTH)
        self.positions = nn.Parameter(torch.zeros(CONTEXT, WIDTH))
        self.blocks = nn.Sequential(Block(), Block())
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, BYTES, bias=False)

    def forward(self, windows: Tensor) -> Tensor:
        """The loss of predicting each byte of the windows from those before it."""
        x = self.tokens(windows[:, :-1]) + self.positions
        logits = self.head(self.norm(self.blocks(x)))
        return F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def parser(description: str | None) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description)
    made.add_argument("--data", type=Path, help="any file (default: the standard library's source)")
    made.add_argument("--steps", type=int, default=600)
    made.add_argument("--batch", type=int, default=16, help="windows in each step of the job")
    made.add_argument("--lr", type=float, default=5e-3)
    made.add_argument("--seed", type=int, default=0)
    return made


def add_checkpoint_flags(to: argparse.ArgumentParser) -> argparse.ArgumentParser:
    to.add_argument("--out", type=Path, help="a folder to save to, and to resume from")
    to.add_argument("--save-every", type=int, default=100)
    to.add_argument("--stop-at", type=int, help="save and stop at this step, as if pre-empted")
    return to


def device_of_this_rank() -> torch.device:
    """A GPU if every rank of the job has one of its own, as NCCL needs; otherwise the CPU."""
    index, gpus = int(os.environ["LOCAL_RANK"]), torch.cuda.device_count()
    without = torch.tensor(int(index >= gpus))
    dist.all_reduce(without, group=dist.new_group(backend="gloo"))
    if without > 0:
        if gpus and dist.get_rank() == 0:
            print(f"training on the CPU, as {without} of the ranks would have no GPU", flush=True)
        return torch.device("cpu")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def read_windows(path: Path | None) -> tuple[Tensor, Tensor]:
    """Training and validation windows, which do not overlap."""
    files = [path] if path else sorted(Path(sysconfig.get_paths()["stdlib"]).glob("*.py"))
    try:
        text = bytearray().join(file.read_bytes() for file in files)
    except OSError as error:
        raise SystemExit(f"cannot read --data {path}: {error.strerror}") from None
    count = len(text) // (CONTEXT + 1)
    if count < 20:
        raise SystemExit(f"--data {path} has {len(text)} bytes, and needs {20 * (CONTEXT + 1)}")
    windows = torch.frombuffer(text, dtype=torch.uint8)[: count * (CONTEXT + 1)].view(count, -1)
    held_out = torch.arange(count) % max(10, count // VALIDATION_WINDOWS) == 0
    return windows[~held_out], windows[held_out]


class Batches:
    """One rank's batches. Its position is the number that it has given."""

    def __init__(self, windows: Tensor, batch: int, rank: int, ranks: int, seed: int) -> None:
        self._windows = windows
        self._sampler: DistributedSampler[int] = DistributedSampler(windows, ranks, rank, seed=seed)
        self._size = min(max(1, batch // ranks), len(self._sampler))

    def from_position(self, position: int) -> Iterator[Tensor]:
        per_epoch = len(self._sampler) // self._size
        epoch, skipped = divmod(position, per_epoch)
        while True:
            self._sampler.set_epoch(epoch)
            order = torch.tensor(list(self._sampler)).split(self._size)
            for indices in order[skipped:per_epoch]:
                yield self._windows[indices].long()
            epoch, skipped = epoch + 1, 0


def warm_up_and_decay(
    optimizer: torch.optim.Optimizer, lr: float, steps: int, done: int = 0
) -> LambdaLR:
    def factor(taken: int) -> float:
        return min(1, (taken + 1) / (0.05 * steps)) * (1 + math.cos(math.pi * taken / steps)) / 2

    for group in optimizer.param_groups:
        group["initial_lr"] = lr
    return LambdaLR(optimizer, factor, last_epoch=done - 1)


def train(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    batches: Batches,
    arguments: argparse.Namespace,
    device: torch.device,
    done: int = 0,
    save: Callable[[int], None] | None = None,
) -> None:
    last = min(arguments.steps, getattr(arguments, "stop_at", None) or arguments.steps)
    scheduler = warm_up_and_decay(optimizer, arguments.lr, arguments.steps, done)
    for step, batch in zip(range(done + 1, last + 1), batches.from_position(done), strict=False):
        loss = model(batch.to(device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        if step % 100 == 0 and dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.4f}", flush=True)
        if save is not None and (step % arguments.save_every == 0 or step == last):
            save(step)


@torch.no_grad()
def validate(model: nn.Module, windows: Tensor, device: torch.device) -> None:
    losses = [model(batch.long().to(device)) * len(batch) for batch in windows.split(256)]
    if dist.get_rank() == 0:
        print(f"validation loss {sum(losses).item() / len(windows):.6f}", flush=True)
