"""Share of time spent training, with no training setting: 25 M parameters, 100 ms, TLS.

A step moves every parameter and then sleeps to fill 100 ms, as if on a GPU. Everything else is
time lost. The count begins 40 s after the first step.
"""

import bisect
import contextlib
import itertools
import logging
import re
import statistics
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from benchmarks import harness, wan
from benchmarks.harness import Row

STEP_SECONDS = 0.1
SECONDS_TO_LAUNCH = 6
WARM_SECONDS = 40
REPEATS = 1
PORT = 29800
FIRST_HOST = wan.address_of(1)
PAUSE_EVERY = 100
SLOW_MEGABITS, SLOW_SECONDS = 20, 60  # Of the link that falls.
WINDOW_SECONDS = 10


@dataclass(frozen=True)
class Case:
    islands: int
    megabits: float
    seconds: float = 30
    slowness: float = 1  # These two are the last island's, whose own time is then not counted.
    pause: float = 0
    falls: bool = False

    @property
    def counted(self) -> int:
        return self.islands - (self.slowness > 1 or self.pause > 0)


CASES = {
    "200 Mbit/s": Case(2, 200),
    "20 Mbit/s": Case(2, 20),
    "beside an island at half speed": Case(3, 200, slowness=2),
    "beside an island that pauses": Case(3, 100, seconds=45, pause=5),
    "200, 20, then 200 Mbit/s": Case(2, 200, seconds=SLOW_SECONDS + 60, falls=True),
}


@dataclass
class Trace:
    """Times are from the first step."""

    began: float = 0
    steps: list[float] = field(default_factory=list)
    rounds: list[tuple[float, list[str]]] = field(default_factory=list)  # With whose steps.
    plans: list[tuple[float, str]] = field(default_factory=list)

    def now(self) -> float:
        return time.monotonic() - self.began

    def read(self, record: logging.LogRecord) -> bool:
        if found := re.match(r"round \d+ at step \d+ with (.*): waited", record.getMessage()):
            self.rounds.append((self.now(), found[1].split(", ")))
        elif found := re.match("new plan: (.*?);", record.getMessage()):
            self.plans.append((self.now(), found[1]))
        return False

    def percent(self, start: float, end: float) -> float:
        """From the end of one step to the end of another, which lie around that time."""
        first = max(bisect.bisect(self.steps, start) - 1, 0)
        last = min(bisect.bisect(self.steps, end), len(self.steps) - 1)
        return 100 * (last - first) * STEP_SECONDS / (self.steps[last] - self.steps[first])

    def longest_silence(self, islands: int, start: float, end: float) -> float:
        """The longest time in which some island's steps were in no round."""
        longest = 0.0
        for name in map(_name, range(islands)):
            times = [at for at, names in self.rounds if name in names and start < at < end]
            longest = max(longest, *(b - a for a, b in itertools.pairwise([start, *times, end])))
        return longest

    def plan_at(self, moment: float) -> str:
        return next((plan for at, plan in reversed(self.plans) if at <= moment), "the first")


def _name(index: int) -> str:
    return f"island{index}"


def _model(seconds: float, on_islands: bool = True) -> tuple[nn.Sequential, torch.optim.Optimizer]:
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(1000, 1000) for _ in range(25)))
    torch.seed()
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-5)
    harness.fill_steps(optimizer, seconds, on_islands)
    return model, optimizer


def _train(
    optimizer: torch.optim.Optimizer, trace: Trace, goes_on: Callable[[], bool], pause: float = 0
) -> Trace:
    harness.sleep_until(trace.began)
    while goes_on():
        optimizer.step()
        trace.steps.append(trace.now())
        if pause and len(trace.steps) % PAUSE_EVERY == 0:
            time.sleep(pause)
    return trace


def _zeroband(index: int, case: Case, began: float, settings: dict[str, Any]) -> Trace:
    trace, last = Trace(began), index == case.islands - 1
    logging.getLogger("zeroband").addFilter(trace.read)
    run = {"coordinator": f"{FIRST_HOST}:{PORT}", "min_islands": case.islands}
    harness.join(**run, token=harness.TOKEN, island=_name(index), **settings)
    _, optimizer = _model(STEP_SECONDS * (case.slowness if last else 1))
    end = WARM_SECONDS + case.seconds + 1
    return _train(optimizer, trace, lambda: trace.now() < end, case.pause if last else 0)


def _torchft(index: int, case: Case, began: float, settings: dict[str, Any]) -> Trace:
    from torchft import Manager, ProcessGroupGloo
    from torchft.checkpointing.pg_transport import PGTransport
    from torchft.coordination import LighthouseServer
    from torchft.local_sgd import DiLoCo

    host, patience = wan.address_of(index + 1), timedelta(minutes=2)
    fragments, overlap, period = settings["fragments"], settings["overlap"], 30
    model, optimizer = _model(STEP_SECONDS, on_islands=False)
    trace, periods = Trace(began), 7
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
        with DiLoCo(manager, parts, optimizer, outer, period, **tuning):
            _train(optimizer, trace, lambda: len(trace.steps) < periods * period)
        if manager.current_step() < periods * fragments - 1:
            raise RuntimeError("torchft has failed to commit some rounds")
    return trace


def _run(system: Callable[..., Trace], case: Case, **settings: Any) -> list[Trace]:
    with wan.Wan() as internet:
        numbers = range(1, case.islands + 1)

        def link(megabits: float) -> None:
            for number in numbers:
                internet.link(number, megabits, round_trip=0.1)

        def fall() -> None:
            harness.sleep_until(began + WARM_SECONDS)
            link(SLOW_MEGABITS)
            time.sleep(SLOW_SECONDS)
            link(case.megabits)

        link(case.megabits)
        began = time.monotonic() + SECONDS_TO_LAUNCH
        if case.falls:
            threading.Thread(target=fall, daemon=True).start()
        hosts = [internet.host(number) for number in numbers]
        return harness.on_each(hosts, system, case, began, settings)[: case.counted]


def _row(name: str, case: Case, runs: list[list[Trace]]) -> Row:
    start, end = WARM_SECONDS, WARM_SECONDS + case.seconds
    shares = [min(each.percent(start, end) for each in traces) for traces in runs]
    firsts = [traces[0] for traces in runs]
    row: Row = {
        "run": name,
        "training, %": statistics.median(shares),
        "each repeat": ", ".join(f"{share:.1f}" for share in shares),
        "first 40 s, %": statistics.median(each.percent(0, start) for each in firsts),
    }
    if firsts[0].rounds:
        silences = (each.longest_silence(case.islands, start, end) for each in firsts)
        row["longest without an island's update, s"] = max(silences)
        row["changes of plan"] = max(len(each.plans) for each in firsts)
        row["last plan"] = statistics.mode(each.plan_at(end) for each in firsts)
    if case.falls:
        back = start + SLOW_SECONDS
        windows = [(at, at + WINDOW_SECONDS) for at in range(start, int(end) - WINDOW_SECONDS + 1)]
        row["worst 10 s, %"] = min(each.percent(*w) for each in firsts for w in windows)
        row["plan on the slow link"] = statistics.mode(each.plan_at(back) for each in firsts)
        finer = (
            min((at for at, plan in each.plans if at > back and "int8" in plan), default=end)
            for each in firsts
        )
        row["int8 returns after, s"] = max(finer) - back
    return row


def _rows(name: str) -> list[Row]:
    case = CASES[name]
    rows = [_row(name, case, [_run(_zeroband, case) for _ in range(REPEATS)])]
    if not case.falls:  # The baseline: one setting, at its default, turns the tuner off.
        rows.append(_row(f"{name}, fixed", case, [_run(_zeroband, case, sync_every=30)]))
    print(rows, flush=True)
    return rows


def _torchft_rows() -> list[Row]:
    """Its quantisation needs a GPU, so it sends float32."""
    case, rows = next(iter(CASES.values())), []
    for fragments, overlap in ((3, 9), (5, 5)):
        traces = _run(_torchft, case, fragments=fragments, overlap=overlap)
        rows.append(_row(f"torchft, {fragments} fragments, overlap {overlap}", case, [traces]))
    print(rows, flush=True)
    return rows


def measure() -> list[Row]:
    # One run at a time, because six islands would fill two cores.
    first, *others = CASES
    return [*_rows(first), *_torchft_rows(), *(row for name in others for row in _rows(name))]
