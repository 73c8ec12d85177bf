"""Host memory of a DDP island of 4 ranks and 50 M parameters, beyond the script's own.

It is the peak of the ranks' proportional set sizes together, in bytes for each parameter.
"""

import os
import re
import tempfile
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import zeroband_ext
from benchmarks import harness
from benchmarks.harness import Row

RANKS = 4
MILLIONS = 50
PERIOD = 30
PERIODS = 4


def _resident(pids: list[int]) -> int:
    texts = (Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids)
    return 1024 * sum(int(re.findall(r"^Pss:\s*(\d+)", text, re.MULTILINE)[0]) for text in texts)


def _rank(index: int, coordinator: str, store: str) -> float:
    """The last process is another island, of one rank."""
    size, rank = (RANKS, index) if index < RANKS else (1, 0)
    os.environ.update(ZEROBAND_COORDINATOR=coordinator, ZEROBAND_LOG="error")
    files = dist.FileStore(f"{store}/{size}", size)
    dist.init_process_group("zeroband", store=files, rank=rank, world_size=size)
    torch.manual_seed(0)
    layers = [torch.nn.Linear(1000, 1000, bias=False) for _ in range(MILLIONS)]
    model = DistributedDataParallel(torch.nn.Sequential(*layers))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    layers[0].weight.grad = torch.randn(1000, 1000)
    pids = [0] * size
    dist.all_gather_object(pids, os.getpid())
    before = peak = _resident(pids)
    dist.barrier()
    zeroband_ext.sync()
    done = threading.Event()

    def watch() -> None:
        nonlocal peak
        while index == 0 and not done.wait(0.05):
            peak = max(peak, _resident(pids))

    watcher = threading.Thread(target=watch)
    watcher.start()
    for _ in range(PERIODS * PERIOD):
        optimizer.step()
    time.sleep(0.5)
    done.set()
    watcher.join()
    dist.barrier()
    return (peak - before) / MILLIONS / 1e6


def measure() -> list[Row]:
    with tempfile.TemporaryDirectory() as store:
        coordinator = f"127.0.0.1:{harness.free_port()}"
        peak = harness.on_each([None] * (RANKS + 1), _rank, coordinator, store)[0]
    return [{"island": f"{RANKS} DDP ranks, {MILLIONS} M", "bytes a parameter": peak}]
