"""ZEROBAND_ISLAND_SIZE: cuts one torchrun job into islands, before the script reads its rank."""

import json
import os
import sys
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist

from zeroband_ext import _settings

# The job as it was before the cut. It keeps child processes from cutting an island again.
JOB_VARIABLE = "_ZEROBAND_JOB"
PARENT_VARIABLE = "_ZEROBAND_ISLAND_PID"


class Job(NamedTuple):
    rank: int
    size: int
    island_size: int
    process: int

    @property
    def island(self) -> int:
        return self.rank // self.island_size

    @property
    def islands(self) -> int:
        return self.size // self.island_size


store: dist.Store | None = None  # The whole job's, once the script has met the others.


def cut_here() -> Job | None:
    job = Job(*json.loads(os.environ[JOB_VARIABLE])) if JOB_VARIABLE in os.environ else None
    return job if job is not None and job.process == os.getpid() else None


def _plan() -> Job:
    size = _settings.from_environment("island_size")
    needed = ["RANK", "WORLD_SIZE", "LOCAL_RANK", *(["LOCAL_WORLD_SIZE"] if size == "node" else [])]
    if missing := [name for name in needed if not os.environ.get(name, "").isdecimal()]:
        raise ValueError(
            f"ZEROBAND_ISLAND_SIZE cuts a torchrun job, and {missing[0]} was not set when torch "
            "was imported"
        )
    ranks = int(os.environ["LOCAL_WORLD_SIZE"] if size == "node" else size)
    job = Job(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), ranks, os.getpid())
    if job.size % ranks != 0:
        raise ValueError(
            f"ZEROBAND_ISLAND_SIZE is {size}; it accepts a divisor of the job's {job.size} ranks"
        )
    if size == "node" and job.rank % ranks != int(os.environ["LOCAL_RANK"]):
        raise ValueError("ZEROBAND_ISLAND_SIZE is node, which needs equally many ranks on each")
    return job


def cut() -> None:
    if JOB_VARIABLE not in os.environ and _settings.from_environment("island_size") is not None:
        job = _plan()
        os.environ[JOB_VARIABLE] = json.dumps(job)
        os.environ["RANK"] = str(job.rank % job.island_size)
        os.environ["WORLD_SIZE"] = str(job.island_size)
    if cut_here():
        sys.modules["torch.distributed.rendezvous"]._rendezvous_handlers["env"] = _rendezvous


def check(settings: _settings.Settings) -> None:
    if settings.island_size is None:
        return
    if settings.island_size != _settings.from_environment("island_size"):
        raise ValueError(
            "island_size must be set as ZEROBAND_ISLAND_SIZE in the environment, because ranks are "
            "renumbered when torch is imported"
        )
    if not cut_here():
        _plan()
        raise ValueError("ZEROBAND_ISLAND_SIZE must be set before torch is imported")
    if store is None:
        raise ValueError("ZEROBAND_ISLAND_SIZE needs the default init_method, env://")


def _rendezvous(
    url: str, timeout: timedelta = dist.default_pg_timeout, **_: Any
) -> Iterator[tuple[dist.Store, int, int]]:
    global store
    job = cut_here()
    assert job is not None
    store = sys.modules["torch.distributed.rendezvous"]._create_c10d_store(
        os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), job.rank, job.size, timeout
    )
    assert store is not None
    yield (
        dist.PrefixStore(f"island{job.island}", store),
        job.rank % job.island_size,
        job.island_size,
    )
