"""A stock DDP script for launchers to start. It prints what it saw as one line of JSON."""

import argparse
import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

parser = argparse.ArgumentParser()
parser.add_argument("--backend")
parser.add_argument("--label")
parser.add_argument("--steps", type=int, default=6)
parser.add_argument("--die-at", type=int, help="island1 does, in its first life")
parser.add_argument("--until", type=Path, help="train until this file exists")
parser.add_argument("--in-pieces", action="store_true", help="ranks print their lines in turns")
arguments = parser.parse_args()

dist.init_process_group(arguments.backend)
side = dist.new_group(backend="gloo")
torch.manual_seed(os.getpid())
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
restarts = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
doomed = os.environ.get("ZEROBAND_ISLAND") == "island1" and restarts == 0

step = 0
while not arguments.until.exists() if arguments.until else step < arguments.steps:
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    step += 1
    if doomed and step == arguments.die_at:
        os._exit(3)
    time.sleep(0.02)

ranks = torch.ones(1)
dist.all_reduce(ranks, group=side)
report = {
    "label": arguments.label,
    "place": [int(os.environ["LOCAL_RANK"]), dist.get_rank(), int(ranks)],
    "gpus": os.environ.get("CUDA_VISIBLE_DEVICES"),
    "weights": model.module.weight.tolist(),
}
if arguments.in_pieces:
    for piece in ("report ", json.dumps(report), "\n"):
        print(piece, end="")
        dist.barrier()
else:
    sys.stdout.write(f"report {json.dumps(report)}\n")
dist.destroy_process_group()
