"""ZEROBAND_ISLAND_SIZE: cuts one torchrun job into islands, before the script reads its rank."""

import json
import os
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from zeroband_ext._config import settings as _settings
from zeroband_ext._torch import compat, devices, private

# The job as it was before the cut. It keeps child processes from cutting an island again.
JOB_VARIABLE = "_ZEROBAND_JOB"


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


def fresh_view(settings: _settings.Settings, store: dist.Store, rank: int, size: int) -> dist.Store:
    """Without the keys of earlier lives, which would send Gloo and NCCL to dead ranks."""
    from zeroband_ext._session.ranks import fresh_prefix

    return dist.PrefixStore(fresh_prefix(store, rank, size, settings.round_timeout), store)


def _plan() -> Job:
    compat.require("island_size")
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
    if size == "node" and not _nodes_are_equal(job):
        raise ValueError("ZEROBAND_ISLAND_SIZE is node, which needs equally many ranks on each")
    return job


def _nodes_are_equal(job: Job) -> bool:
    node, nodes = os.environ.get("GROUP_RANK"), os.environ.get("GROUP_WORLD_SIZE")
    if node and nodes:  # Better than LOCAL_RANK, which torchrun's --virtual-local-rank makes 0.
        return (job.island, job.islands) == (int(node), int(nodes))
    return job.rank % job.island_size == int(os.environ["LOCAL_RANK"])


def _divide_gpus(job: Job) -> None:
    """Makes each of a node's islands look like a node of its own.

    Scripts choose a GPU by `rank % device_count()`, and FSDP1 takes a node to have that many ranks.
    """
    local, ranks = int(os.environ["LOCAL_RANK"]), int(os.environ.get("LOCAL_WORLD_SIZE") or 0)
    whole = ranks % job.island_size == 0 and (job.rank - local) % job.island_size == 0
    if ranks <= job.island_size or not whole or torch.cuda.device_count() < ranks:
        return
    variable, gpus = devices.variable(), devices.visible()[: torch.cuda.device_count()]
    each = len(gpus) // ranks * job.island_size
    first = local // job.island_size * each
    os.environ[variable] = ",".join(gpus[first : first + each])
    if torch.cuda.device_count() != each:  # The driver has read the variable already.
        os.environ[variable] = ",".join(gpus)
        return
    os.environ["LOCAL_RANK"] = str(local % job.island_size)
    os.environ["LOCAL_WORLD_SIZE"] = str(job.island_size)


def cut() -> None:
    if JOB_VARIABLE not in os.environ and _settings.from_environment("island_size") is not None:
        job = _plan()
        os.environ[JOB_VARIABLE] = json.dumps(job)
        os.environ["RANK"] = str(job.rank % job.island_size)
        os.environ["WORLD_SIZE"] = str(job.island_size)
        _divide_gpus(job)
    if cut_here():
        private.set_env_rendezvous(_rendezvous)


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
    store = private.create_store(
        os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), job.rank, job.size, timeout
    )
    assert store is not None
    yield (
        dist.PrefixStore(f"island{job.island}", store),
        job.rank % job.island_size,
        job.island_size,
    )
