"""The sites of a run, and the processes of one launch at a site."""

import contextlib
import ctypes
import faulthandler
import json
import logging
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import torch.distributed as dist

from benchmarks import wan
from benchmarks.chaos.checkpoints import Checkpoint
from benchmarks.chaos.training import Script, Task
from zeroband_ext.cli import main as cli

PR_SET_PDEATHSIG = 1

News = dict[str, Any]


@dataclass(frozen=True)
class Site:
    name: str
    host: int
    sizes: tuple[int, ...]  # Each launch has one of these numbers of ranks.
    accepts: bool
    advertise: str = ""  # An empty setting counts as unset.


HUB = Site("hub", 5, (1,), accepts=True)  # `zeroband coordinator`
ISLANDS = (
    Site("a", 1, (1,), accepts=True),
    Site("b", 2, (2,), accepts=True),
    Site("c", 3, (1,), accepts=False, advertise="none"),
    Site("d", 4, (2, 2, 3), accepts=False),  # The others have to find that out.
)


@dataclass(eq=False)
class Job:
    """One launch at a site, and what its ranks have said."""

    site: Site
    label: str
    ranks: int
    checkpoint: Checkpoint | None
    launched_at: float = field(default_factory=time.monotonic)
    processes: list[BaseProcess] = field(default_factory=list)
    frozen: bool = False
    heard_of_round: int = 0
    reported_damage: bool = False
    error: str = ""
    states: dict[int, News] = field(default_factory=dict)  # Each rank's latest.
    commits: list[News] = field(default_factory=list)  # Rank 0's latest few.

    def send(self, number: int, rank: int | None = None) -> None:
        for process in self.processes if rank is None else [self.processes[rank]]:
            if process.pid and process.is_alive():
                os.kill(process.pid, number)

    def end(self) -> None:
        self.send(signal.SIGKILL)
        for process in self.processes:
            process.join()


@dataclass(frozen=True)
class Launcher:
    """Forks ranks from this process, which has no threads and has imported all that they need."""

    folder: Path
    log: int  # The descriptors that all ranks write to.
    news: int
    task: Task

    def launch(self, job: Job, namespace: str, settings: dict[str, Any], hurries: bool) -> None:
        def train(rank: int) -> None:
            def tell(kind: str, **fields: Any) -> None:
                news = {"kind": kind, "job": job.label, "rank": rank, "at": time.monotonic()}
                os.write(self.news, json.dumps(news | fields).encode() + b"\n")

            try:
                store = dist.FileStore(str(self.folder / "stores" / job.label), job.ranks)
                dist.init_process_group("zeroband", store=store, rank=rank, world_size=job.ranks)
                script = Script(self.task, self.folder / job.site.name, tell)
                script.train(job.checkpoint and job.checkpoint.path, hurries)
            except Exception as error:
                tell("raised", text=f"{type(error).__name__}: {error}"[:1000])
                logging.error("%s", traceback.format_exc())
                sys.exit(1)
            finally:
                with contextlib.suppress(AssertionError):  # There may be no group.
                    dist.destroy_process_group()

        def coordinate(_: int) -> None:
            sys.exit(cli.main(["coordinator"]))

        work = coordinate if job.site is HUB else train
        for rank in range(job.ranks):
            arguments = work, rank, f"{job.label}.{rank}", namespace, settings
            process = multiprocessing.get_context("fork").Process(target=self._run, args=arguments)
            process.start()
            job.processes.append(process)

    def _run(
        self,
        work: Callable[[int], None],
        rank: int,
        label: str,
        namespace: str,
        settings: dict[str, Any],
    ) -> None:
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        for descriptor in (1, 2):
            os.dup2(self.log, descriptor)
        faulthandler.enable()
        faulthandler.register(signal.SIGUSR2, all_threads=False)
        logging.basicConfig(format=f"%(asctime)s {label} %(message)s", force=True)
        wan.enter(namespace)
        os.environ.update({f"ZEROBAND_{name.upper()}": str(v) for name, v in settings.items()})
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        work(rank)
