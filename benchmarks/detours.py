"""What a relay and broken connections cost an exact all-reduce between two islands."""

import contextlib
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks import harness, wan
from benchmarks.harness import Row
from zeroband_ext import _core
from zeroband_ext._session import process_state

RELAY, ISLANDS = 3, (1, 2)
ADDRESS = f"{wan.address_of(RELAY)}:29800"
MEGABITS = 500
ROUND_TRIP = 0.1
RESET_PERIOD = 1
WARM_UPS = 2
REPEATS = 5


class Timing(NamedTuple):
    seconds: float
    bytes_sent: int


def _island(index: int, mebibytes: int, repeats: int, flag: Path | None) -> list[Timing]:
    """Every result is checked. The file `flag` appears before the last all-reduce."""
    harness.join(coordinator=ADDRESS, token=harness.TOKEN, log="error")
    assert process_state.current is not None
    session = process_state.current.session
    pattern = torch.rand(mebibytes << 17, dtype=torch.float64, generator=torch.manual_seed(0))
    memory = _core.Buffer(pattern.nbytes)
    tensor = torch.frombuffer(memory, dtype=pattern.dtype)
    session.core.prepare_for_calls()
    session.wait_for_view(started=True)
    timings = []
    for repeat in range(repeats):
        torch.mul(pattern, (2, -1)[index], out=tensor)
        session.wait(session.core.sum_bytes(1))  # So that both start together.
        if flag and repeat == repeats - 1:
            flag.touch()
        before, began = session.status()["bytes_sent"], time.perf_counter()
        session.sum("a benchmark", memory)
        timings.append(Timing(time.perf_counter() - began, session.status()["bytes_sent"] - before))
        if not torch.equal(tensor, pattern):
            raise RuntimeError("the all-reduce gave a wrong sum")
    return timings


@contextlib.contextmanager
def _sites(megabits: int, relayed: bool) -> Iterator[wan.Wan]:
    """The relay lies on the way: the round trip between the islands is the same through it."""
    with wan.Wan() as internet:
        for number in ISLANDS:
            internet.link(number, megabits, ROUND_TRIP)
            if relayed:
                internet.firewall(number)
        internet.link(RELAY, 8 * megabits)
        inside = ["ip", "netns", "exec", internet.host(RELAY)]
        command = ["env", f"ZEROBAND_TOKEN={harness.TOKEN}", sys.executable, "-m", "zeroband_ext"]
        with subprocess.Popen(
            [*inside, *command, "coordinator", ADDRESS], stdout=subprocess.PIPE
        ) as coordinator:
            try:
                assert coordinator.stdout and b"listening" in coordinator.stdout.readline()
                yield internet
            finally:
                coordinator.terminate()


def _timed(
    internet: wan.Wan, mebibytes: int, repeats: int, flag: Path | None = None
) -> list[Timing]:
    """Of the slower island."""
    namespaces = [*map(internet.host, ISLANDS)]
    return [*map(max, *harness.on_each(namespaces, _island, mebibytes, repeats, flag))]


def measure_relay() -> list[Row]:
    """Exact all-reduce through `zeroband coordinator`, with a 100 ms round trip, in seconds."""
    rows = []
    for megabits, mebibytes in ((100, 32), (MEGABITS, 128)):
        row: Row = {"case": f"2 islands, {megabits} Mbit/s, {mebibytes} MiB"}
        for name in ("direct", "relayed"):
            with _sites(megabits, name == "relayed") as internet:
                timings = _timed(internet, mebibytes, WARM_UPS + REPEATS)[WARM_UPS:]
            row[name] = statistics.median(each.seconds for each in timings)
        rows.append({**row, "of direct": row["relayed"] / row["direct"]})
    return rows


@contextlib.contextmanager
def _resetting(internet: wan.Wan, flag: Path) -> Iterator[None]:
    """Once the file exists."""
    over = threading.Event()

    def reset() -> None:
        while not over.wait(RESET_PERIOD):
            if flag.exists():
                internet.reset(ISLANDS[0])

    thread = threading.Thread(target=reset)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()


def measure_resets() -> list[Row]:
    """Exact all-reduce of 1 GiB, while a connection that carries it is reset every second."""
    rows = []
    for route in ("direct", "relayed"):
        with (
            _sites(MEGABITS, route == "relayed") as internet,
            tempfile.TemporaryDirectory() as folder,
            _resetting(internet, flag := Path(folder, "flag")),
        ):
            _, calm, disturbed = _timed(internet, 1024, 3, flag)
        rows.append(
            {
                "case": f"2 islands, {MEGABITS} Mbit/s, 100 ms, {route}",
                "undisturbed, s": calm.seconds,
                "with resets, s": disturbed.seconds,
                "of undisturbed": disturbed.seconds / calm.seconds,
                "sent again, MiB": (disturbed.bytes_sent - calm.bytes_sent) / (1 << 20),
            }
        )
    return rows
