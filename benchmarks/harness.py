"""Runs functions as islands of one rank, each in a process of its own, and prints tables."""

import contextlib
import multiprocessing
import os
import random
import socket
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

from benchmarks import wan

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    ["torch._dynamo", "zeroband_ext._api", "zeroband_ext.dropin.lifecycle"]
)
TOKEN = "a benchmark's token"

Row = dict[str, Any]


def free_port() -> int:
    """Below the ephemeral range, or Gloo's listener could take it meanwhile."""
    while True:
        port = random.SystemRandom().randrange(20000, 29000)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def join(**settings: Any) -> None:
    os.environ.update({f"ZEROBAND_{name.upper()}": str(v) for name, v in settings.items()})
    dist.init_process_group("zeroband", store=dist.HashStore(), rank=0, world_size=1)


def _as_island(function: Callable[..., Any], index: int, namespace: str | None, *args: Any) -> Any:
    if namespace:
        wan.enter(namespace)
    os.environ["GLOO_SOCKET_IFNAME"] = "eth0" if namespace else "lo"
    try:
        return function(index, *args)
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


def on_each(
    namespaces: Sequence[str | None], function: Callable[..., Any], *args: Any
) -> list[Any]:
    """Calls `function(index, *args)` on all hosts at once. None stands for this machine."""
    pools = [ProcessPoolExecutor(1, FORKS) for _ in namespaces]
    try:
        futures = [
            pool.submit(_as_island, function, index, namespace, *args)
            for index, (pool, namespace) in enumerate(zip(pools, namespaces, strict=True))
        ]
        return [future.result() for future in futures]
    finally:
        for pool in pools:
            pool.shutdown(wait=False)


def sleep_until(moment: float) -> None:
    time.sleep(max(0, moment - time.monotonic()))


def before_rounds(task: Callable[[], None]) -> None:
    """Runs it after each optimizer step, ahead of zeroband. Call this after `join`.

    An optimizer's own hook would come after the round, whose cost would then hide in a sleep there.
    """
    handle = register_optimizer_step_post_hook(lambda *_: task())
    handle.hooks_dict_ref().move_to_end(handle.id, last=False)


def fill_steps(optimizer: torch.optim.Optimizer, seconds: float, on_islands: bool = True) -> None:
    """Makes the optimizer's own work take that long. All else comes on top of it."""
    began: list[float] = []
    optimizer.register_step_pre_hook(lambda *_: began.append(time.monotonic()))
    if on_islands:
        before_rounds(lambda: sleep_until(began.pop() + seconds))
    else:
        optimizer.register_step_post_hook(lambda *_: sleep_until(began.pop() + seconds))


def median_seconds(work: Callable[[], Any], repeats: int) -> float:
    work()
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def table(rows: Sequence[Mapping[str, Any]]) -> str:
    def text(value: Any) -> str:
        return f"{value:.4g}" if isinstance(value, float) else str(value)

    names = list(dict.fromkeys(name for row in rows for name in row))
    lines = [names, ["---"] * len(names), *([text(r.get(n, "")) for n in names] for r in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
