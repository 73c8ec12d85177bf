"""Starts the island of a new default process group, and ends it at exit."""

import atexit
import dataclasses
import io
import os
import secrets
import socket
import sys

import torch.distributed as dist

from zeroband_ext._config.settings import Settings
from zeroband_ext._config.values import Address
from zeroband_ext._export.server import ExportServer
from zeroband_ext._session import network, process_state
from zeroband_ext._session.ranks import Ranks
from zeroband_ext._session.session import PROGRESS_FILE_VARIABLE, Session
from zeroband_ext._training.reports import Reports
from zeroband_ext.dropin import (
    checkpoint,
    data,
    guards,
    host_dtensors,
    host_load,
    job,
    like_nccl,
    losses,
    megatron_state,
    optimizer_state,
    steps,
    weight_loads,
)


def _within_job(
    settings: Settings, cut: job.Job, whole: Ranks
) -> tuple[Settings, socket.socket | None]:
    """The job's first rank offers a coordinator and a token, unless the user has set them."""
    machines = whole.agree("init_process_group", network.machine)
    master = os.environ["MASTER_ADDR"]
    spread = len(set(machines)) > 1
    seed = None
    if cut.rank == 0 and not settings.coordinator:
        seed = network.listen(network.EVERYWHERE if spread else network.LOOPBACK, 0)
    port, token, prefix = whole.agree(
        "init_process_group",
        lambda: None,
        lambda _: (seed and seed.getsockname()[1], secrets.token_hex(32), secrets.token_hex(3)),
    )
    name = f"island{cut.island}"
    if settings.island or settings.coordinator:
        name = f"{settings.island or prefix}-{cut.island}"
    settings = dataclasses.replace(
        settings, island=name, min_islands=settings.min_islands or cut.islands
    )
    if settings.port:  # Islands that share a machine must not share ports.
        first = cut.island * cut.island_size
        before = machines[:first].count(machines[cut.rank])
        settings = dataclasses.replace(settings, port=settings.port + before)
    if not settings.coordinator:
        settings = dataclasses.replace(
            settings,
            coordinator=(Address(master if spread else network.LOOPBACK, port),),
            token=settings.token or (token if spread else ""),
        )
    return settings, seed


def _print_whole_lines() -> None:
    """Under `zeroband run` ranks share a pipe, and torchrun has each write every word at once."""
    if PROGRESS_FILE_VARIABLE in os.environ and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True, write_through=False)


def begin(settings: Settings, store: dist.Store, rank: int, size: int) -> None:
    _print_whole_lines()
    seed = None
    if (cut := job.cut_here()) and job.store is not None:
        shared = job.fresh_view(settings, job.store, cut.rank, cut.size)
        whole = Ranks(shared, cut.rank, cut.size, settings.round_timeout)
        settings, seed = _within_job(settings, cut, whole)
    ranks = Ranks(dist.PrefixStore("zeroband", store), rank, size, settings.round_timeout)
    process = process_state.ProcessState(Session(settings, ranks, seed, dist.DistBackendError))
    process.reports = Reports(process.session.metrics, lambda: process.global_step)
    process.stop_exports = ExportServer(process).stop
    process_state.current = process
    atexit.unregister(_end)
    atexit.register(_end)
    steps.install(process)
    optimizer_state.install()
    megatron_state.install()
    checkpoint.install()
    host_load.install()
    weight_loads.install()
    data.install()
    guards.install()
    losses.install()
    if like_nccl.has_nccl():
        host_dtensors.install()


def _end() -> None:
    if process_state.current is not None:
        process_state.current.close()
