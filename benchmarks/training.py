"""Share of time spent training: 2 islands, 25 M parameters, 200 Mbit/s, 100 ms, H = 30.

A step sleeps 100 ms, as if on a GPU. Everything else counts as time lost.
"""

import contextlib
import statistics
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from benchmarks import harness, wan
from benchmarks.harness import Row

PERIOD = 30
STEP_SECONDS = 0.1
WARM_PERIODS = 2
PERIODS = 6
PORT = 29800
FIRST_HOST = wan.address_of(1)


def _model() -> tuple[nn.Sequential, torch.optim.Optimizer]:
    model = nn.Sequential(*(nn.Linear(1000, 1000) for _ in range(25)))
    return model, torch.optim.SGD(model.parameters(), lr=0.01)


def _share(model: nn.Sequential, optimizer: torch.optim.Optimizer) -> float:
    def train(periods: int) -> None:
        for _ in range(periods * PERIOD):
            time.sleep(STEP_SECONDS)
            # The inner update is the GPU's work too, so it is kept small.
            model[0].get_parameter("bias").grad = torch.randn(1000)
            optimizer.step()
            optimizer.zero_grad()

    train(WARM_PERIODS)
    began = time.perf_counter()
    train(PERIODS)
    return PERIODS * PERIOD * STEP_SECONDS / (time.perf_counter() - began)


def _zeroband(index: int, fragments: int, overlap: int, codec: str) -> float:
    settings = {"fragments": fragments, "overlap": overlap, "codec": codec, "sync_every": PERIOD}
    harness.join(coordinator=f"{FIRST_HOST}:{PORT}", token=harness.TOKEN, log="error", **settings)
    return _share(*_model())


def _torchft(index: int, fragments: int, overlap: int, codec: str) -> float:
    from torchft import Manager, ProcessGroupGloo
    from torchft.checkpointing.pg_transport import PGTransport
    from torchft.coordination import LighthouseServer
    from torchft.local_sgd import DiLoCo

    host, patience = wan.address_of(index + 1), timedelta(minutes=2)
    model, optimizer = _model()
    parts: list[nn.Module] = [model[first::fragments] for first in range(fragments)]
    outer: list[Any] = [torch.optim.SGD(p.parameters(), 0.7, 0.8, nesterov=True) for p in parts]
    store = dist.TCPStore(host, PORT + 1, is_master=True)
    group = ProcessGroupGloo(patience)
    with contextlib.ExitStack() as stack:
        if index == 0:
            stack.callback(LighthouseServer(f"[::]:{PORT}", min_replicas=2).shutdown)
            stack.callback(time.sleep, 5)  # The other island needs it to the end.
        manager = Manager(
            group,
            model.load_state_dict,
            model.state_dict,
            min_replica_size=2,
            use_async_quorum=False,
            timeout=patience,
            rank=0,
            world_size=1,
            store_addr=host,
            store_port=store.port,
            lighthouse_addr=f"http://{FIRST_HOST}:{PORT}",
            replica_id=str(index),
            hostname=host,
            checkpoint_transport=PGTransport(group, patience, torch.device("cpu")),
            init_sync=False,
        )
        stack.callback(manager.shutdown)
        tuning = {"pin_memory": False, "use_bucketization": True, "fragment_sync_delay": overlap}
        with DiLoCo(manager, parts, optimizer, outer, PERIOD, **tuning):
            share = _share(model, optimizer)
        if manager.current_step() != (WARM_PERIODS + PERIODS) * fragments:
            raise RuntimeError("torchft has failed to commit some rounds")
    return share


# System, fragments, overlap, codec and repeats. One stalled transfer moves the first run's figure,
# so it is repeated. torchft's quantisation needs a GPU.
RUNS: list[tuple[Callable[..., float], int, int, str, int]] = [
    (_zeroband, 3, 9, "int8", 7),
    (_zeroband, 1, 0, "int8", 1),
    (_zeroband, 3, 9, "fp32", 1),
    (_zeroband, 1, 0, "fp32", 1),
    (_torchft, 3, 9, "fp32", 1),
    (_torchft, 1, 0, "fp32", 1),
]


def _percent(system: Callable[..., float], *settings: object) -> float:
    with wan.Wan() as internet:
        for number in (1, 2):
            internet.link(number, megabits=200, round_trip=0.1)
        hosts = [internet.host(1), internet.host(2)]
        return 100 * min(harness.on_each(hosts, system, *settings))


def measure() -> list[Row]:
    rows = []
    for system, fragments, overlap, codec, repeats in RUNS:
        shares = [_percent(system, fragments, overlap, codec) for _ in range(repeats)]
        rounds = f"{fragments} fragments, overlap {overlap}" if overlap else "blocking"
        rows.append(
            {
                "run": f"{system.__name__[1:]}, {codec}, {rounds}",
                "training, %": statistics.median(shares),
                "each repeat": ", ".join(f"{share:.1f}" for share in shares),
            }
        )
    return rows
