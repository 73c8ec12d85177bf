"""Strikes one run with bursts of faults, and has it settle after each."""

import contextlib
import gc
import importlib
import io
import os
import random
import signal
import statistics
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import torch
from filelock import FileLock

from benchmarks.chaos import training
from benchmarks.chaos.checks import ViolationError, require
from benchmarks.chaos.faults import KINDS, Step, Strike
from benchmarks.chaos.network import Network
from benchmarks.chaos.run import Run, Setup
from benchmarks.chaos.sites import HUB, ISLANDS
from zeroband_ext._torch import compat

SETUPS = (
    Setup(has_hub=False),
    Setup(has_hub=True, spared="d"),
    Setup(has_hub=True, spared=HUB.name),
    Setup(has_hub=False, spared="a"),
)
LONGEST_BURST = 13
# A site that serves as coordinator or relay needs about this much more while it does.
SPARE_MEGABYTES = 8
SPARE_DESCRIPTORS = 30
FEWEST_SAMPLES = 40  # With fewer, the first quarter is still warming up.


@dataclass
class Result:
    counts: Counter[str] = field(default_factory=Counter)
    costs: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    kills: list[float] = field(default_factory=list)
    # By process, its resident megabytes and its descriptors after each burst.
    samples: dict[str, list[tuple[float, int]]] = field(default_factory=lambda: defaultdict(list))
    rounds: tuple[int, int] = (0, 0)
    worst_loss: float = 0
    cpu_seconds: float = 0
    violation: str = ""


def first_and_last(samples: list[tuple[float, int]]) -> list[tuple[float, float]]:
    """For memory and for descriptors, the medians of the first and the last quarter."""
    quarter = max(1, len(samples) // 4)
    return [
        (statistics.median(values[:quarter]), statistics.median(values[-quarter:]))
        for values in zip(*samples, strict=True)
    ]


def _warm_up() -> None:
    """Does once what each rank would otherwise do at its start."""
    torch.set_num_threads(1)
    for feature in compat.FEATURES:
        compat.problems(feature)
    for name in ("encodings.idna", "zeroband_ext.cli.coordinator"):
        importlib.import_module(name)
    model, optimizer = training.new_model()
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    torch.load(io.BytesIO(file.getvalue()))
    gc.freeze()


@contextlib.contextmanager
def _tidy_on_sigterm() -> Iterator[None]:
    """Namespaces outlive their processes. And a pool's worker would survive SystemExit."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        yield
    except SystemExit:
        os._exit(128 + signal.SIGTERM)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _strike(run: Run, alone: bool, result: Result) -> tuple[str, Strike]:
    weights = [each.first if alone else each.later for each in KINDS.values()]
    while True:
        [kind] = run.dice.choices([*KINDS], weights)
        if strike := KINDS[kind].strike(run, alone):
            result.counts[kind] += 1
            run.note(f"that was fault {result.counts.total()}: {kind}")
            return kind, strike


def _burst(run: Run, count: int, result: Result) -> None:
    """The survivors must get over the first fault while it lasts. The rest fall on top of it."""
    run.keeper = run.dice.choice(ISLANDS)
    before = run.islands()
    kind, strike = _strike(run, True, result)
    survivors = [job for job in run.islands() if job in before and not job.frozen]
    if survivors:
        cost = run.expect_rounds(survivors, strike.at)
        run.note(f"it cost {cost:.2f} s")
        if strike.severs:
            kind = "kill of the last relay that all can reach"
        elif strike.kills:
            result.kills.append(cost)
        result.costs[kind].append(cost)
    repairs: list[Step] = strike.repairs
    left = count - 1
    while left or repairs:
        if run.dice.random() < left / (left + len(repairs) / 2):
            repairs += _strike(run, False, result)[1].repairs
            left -= 1
        else:
            repairs.pop(run.dice.randrange(len(repairs)))()
        run.wait(run.dice.expovariate(4) if left or repairs else 0)
    run.settle()


def _sample(run: Run, result: Result) -> None:
    for site, job in run.jobs.items():
        for rank, each in enumerate(job.processes if site.name == run.setup.spared else ()):
            process = psutil.Process(each.pid)
            sample = process.memory_info().rss / 1e6, process.num_fds()
            result.samples[site.name if site is HUB else f"{site.name}, rank {rank}"].append(sample)
            run.note(f"{job.label}.{rank} has {sample[0]:.1f} MB and {sample[1]} descriptors")


def _check_growth(result: Result) -> None:
    for name, samples in result.samples.items():
        if len(samples) < FEWEST_SAMPLES:
            continue
        memory, descriptors = first_and_last(samples)
        require(memory[1] - memory[0] < SPARE_MEGABYTES, f"the memory of {name} grew: {memory}")
        grew = descriptors[1] - descriptors[0]
        require(grew < SPARE_DESCRIPTORS, f"the descriptors of {name} grew: {descriptors}")


def storm(seed: int, folder: Path, index: int, faults: int) -> Result:
    """The run meets fewer faults if it breaks a promise."""
    used = sum(os.times()[:4])
    _warm_up()
    result, dice = Result(), random.Random(f"{seed} {index}")
    with _tidy_on_sigterm(), Network() as network:
        run = Run(SETUPS[(seed + index) % len(SETUPS)], folder / str(index), network, dice)
        try:
            run.note(str(run.setup))
            with FileLock(folder / "lock"):  # A start takes all of a core.
                run.begin()
            while left := faults - result.counts.total():
                _burst(run, min(left, dice.randint(1, LONGEST_BURST)), result)
                _sample(run, result)
            _check_growth(result)
        except ViolationError as error:
            run.note(f"VIOLATION: {error}")
            result.violation = f"{error}; see {folder / str(index) / 'log'}"
            print(result.violation, file=sys.stderr, flush=True)
        finally:
            run.close()
    result.rounds, result.worst_loss = run.checks.rounds(), run.checks.worst_loss
    result.cpu_seconds = sum(os.times()[:4]) - used
    return result
