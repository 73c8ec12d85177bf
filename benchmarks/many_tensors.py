"""One rank of a run with many small tensors: an island of 4 ranks, and an island of 1."""

import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import zeroband_ext
from benchmarks import simulated_ranks

ROUNDS = 2
ROWS, COLUMNS = 8, 4


def train(tensors: int, coordinator: str, port: int, rank: int, size: int) -> dict[str, float]:
    """An island's gradient is its size, so a round moves every value by the mean of 1 and 4."""
    settings = {"coordinator": coordinator, "min_islands": 2, "sync_every": 1, "codec": "fp32"}
    settings |= {"outer_lr": 1, "outer_momentum": 0, "heartbeat_timeout": 60, "log": "error"}
    os.environ.update({f"ZEROBAND_{name.upper()}": str(v) for name, v in settings.items()})
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = dist.TCPStore("127.0.0.1", port, is_master=rank == 0, wait_for_workers=False)
    dist.init_process_group("zeroband", store=store, rank=rank, world_size=size)
    mesh = init_device_mesh("cpu", (size,))
    whole = torch.arange(float(tensors * ROWS * COLUMNS)).view(tensors, ROWS, COLUMNS)
    first = whole.chunk(size, 1)[rank]
    local = first.clone(memory_format=torch.contiguous_format)

    def spread(values: torch.Tensor) -> torch.Tensor:
        return DTensor.from_local(values, mesh, [Shard(0)]) if size > 1 else values

    model = torch.nn.ParameterList(spread(each) for each in local)
    gradient = spread(torch.full_like(local[0], size))
    for parameter in model:
        parameter.grad = gradient
    optimizer = torch.optim.SGD(model.parameters(), lr=1, foreach=False)
    with simulated_ranks.measured() as costs:
        for _ in range(ROUNDS):
            optimizer.step()
    if zeroband_ext.status().round != ROUNDS or not local.equal(first - 2.5 * ROUNDS):
        raise ArithmeticError("the rounds have not taken the islands' mean")
    return costs
