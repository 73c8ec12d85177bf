"""Four islands under random kills and freezes, each followed by a join. Time lost is in seconds.

It fails if a survivor crashes, hangs or diverges.
"""

import argparse
import hashlib
import itertools
import json
import os
import random
import signal
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import psutil
import torch

import zeroband_ext
from benchmarks import harness
from benchmarks.harness import Row

NAMES = "abcd"
WITNESS = "d"  # It freezes but is never killed, so its memory has seen every fault.
PORT = 29810
STEP_SECONDS = 0.05
PERIOD = 10
HEARTBEAT_SECONDS = 2
DEADLINE_SECONDS = 60


def _island(name: str, diary: Path) -> None:
    seeds = ",".join(f"127.0.0.1:{PORT + index}" for index in range(len(NAMES)))
    with diary.with_suffix(".log").open("a") as log:
        os.dup2(log.fileno(), 2)
    harness.join(
        coordinator=seeds,
        island=name,
        token=harness.TOKEN,
        sync_every=PERIOD,
        heartbeat_timeout=HEARTBEAT_SECONDS,
    )
    model = torch.nn.Linear(1000, 1000, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    gradient = torch.randn_like(model.weight)
    zeroband_ext.sync()
    noted = zeroband_ext.status().round
    with diary.open("a", buffering=1) as file:
        while True:
            time.sleep(STEP_SECONDS - 0.002)
            model.weight.grad = gradient
            optimizer.step()
            if (status := zeroband_ext.status()).round != noted:
                noted = status.round
                digest = hashlib.sha1(model.weight.detach().numpy()).hexdigest()
                print(json.dumps([time.monotonic(), noted, digest]), file=file)


class Run:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.processes: dict[str, BaseProcess] = {}
        self.commits: dict[str, list[float]] = defaultdict(list)
        self._read: dict[str, int] = defaultdict(int)
        self._digests: dict[int, str] = {}

    def launch(self, name: str) -> None:
        (self._folder / name).touch()
        self.processes[name] = harness.FORKS.Process(
            target=_island, args=(name, self._folder / name), daemon=True
        )
        self.processes[name].start()

    def kill(self, name: str) -> None:
        process = self.processes.pop(name)
        process.kill()
        process.join()

    def process(self, name: str) -> psutil.Process:
        return psutil.Process(self.processes[name].pid)

    def _poll(self) -> None:
        for name, process in self.processes.items():
            if not process.is_alive():
                raise RuntimeError(f"{name} has crashed; see {self._folder}")
            with (self._folder / name).open() as file:
                file.seek(self._read[name])
                lines = [line for line in file if line.endswith("\n")]
            self._read[name] += sum(map(len, lines))
            for when, number, digest in map(json.loads, lines):
                if self._digests.setdefault(number, digest) != digest:
                    raise RuntimeError(f"{name} diverged at round {number}; see {self._folder}")
                self.commits[name].append(when)

    def await_rounds(self, names: Sequence[str], count: int) -> None:
        began = time.monotonic()
        while any(sum(t > began for t in self.commits[n][-count:]) < count for n in names):
            if time.monotonic() - began > DEADLINE_SECONDS:
                raise RuntimeError(f"one of {', '.join(names)} hangs; see {self._folder}")
            time.sleep(0.05)
            self._poll()

    def gaps(self, name: str, since: float) -> list[float]:
        return [b - a for a, b in itertools.pairwise(self.commits[name]) if b > since]


def _storm(run: Run, faults: int, dice: random.Random) -> list[Row]:
    for name in NAMES:
        run.launch(name)
    run.await_rounds(NAMES, 10)
    lost: dict[str, list[float]] = defaultdict(list)
    samples = []

    def observe(
        event: str, survivors: list[str], act: Callable[[], Any], awaited: Sequence[str]
    ) -> None:
        began = time.monotonic()
        act()
        run.await_rounds(awaited, 2)
        usual = statistics.median(run.gaps(WITNESS, 0))
        lost[event].append(max(max(run.gaps(name, began)) for name in survivors) - usual)

    for _ in range(faults):
        time.sleep(dice.uniform(0, STEP_SECONDS * PERIOD))
        if freezes := dice.random() < 0.3:
            victims = dice.sample(NAMES, 1)
        else:
            victims = dice.sample(NAMES.replace(WITNESS, ""), dice.choice([1, 1, 1, 2, 3]))
        survivors = [name for name in NAMES if name not in victims]
        if freezes:
            frozen = run.process(victims[0])
            observe("freeze", survivors, lambda p=frozen: p.send_signal(signal.SIGSTOP), survivors)
            observe("thaw", survivors, frozen.resume, NAMES)
        else:
            observe("kill", survivors, lambda v=victims: [*map(run.kill, v)], survivors)
            for name in victims:
                observe("join", survivors, lambda n=name: run.launch(n), [*survivors, name])
        samples.append(
            (run.process(WITNESS).memory_info().rss / 1e6, run.process(WITNESS).num_fds())
        )

    def row(name: str, values: Sequence[float]) -> Row:
        ranked = sorted(values)
        middle, high = statistics.median(ranked), ranked[len(ranked) * 95 // 100]
        return {
            "what": name,
            "count": len(ranked),
            "median": middle,
            "95%": high,
            "most": ranked[-1],
        }

    rows = [row(f"time lost to a {event}", values) for event, values in sorted(lost.items())]
    rows.append(row("time from round to round", run.gaps(WITNESS, 0)))
    quarter = max(1, faults // 4)
    for part, chosen in (("first", samples[:quarter]), ("last", samples[-quarter:])):
        megabytes, descriptors = zip(*chosen, strict=True)
        rows += [
            row(f"resident MB, {part} quarter", megabytes),
            row(f"descriptors, {part} quarter", descriptors),
        ]
    return rows


def measure(faults: int = 200, seed: int = 0) -> list[Row]:
    run = Run(folder := Path(tempfile.mkdtemp(prefix="zeroband-chaos-")))
    print(f"the islands' logs are in {folder}", flush=True)
    try:
        return _storm(run, faults, random.Random(seed))
    finally:
        for name in [*run.processes]:
            run.kill(name)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    print(harness.table(measure(**vars(parser.parse_args()))))
