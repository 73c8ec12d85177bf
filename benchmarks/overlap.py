"""What a period with overlap costs the training thread, with 100 M parameters and 2 islands.

Steps sleep for long enough to hide the round. The device is the tests' stand-in. It runs the
device's queued work on whichever thread comes by, so that is taken out of the CPU time.
"""

import contextlib
import statistics
import threading
import time
from collections.abc import Callable
from typing import Any

import torch

from benchmarks import harness
from benchmarks.harness import Row
from tests.support import stand_in, stand_in_memory, stand_in_streams

MILLIONS = 100
PERIOD = 8
OVERLAP = 6
STEP_SECONDS = 0.5
WARM_PERIODS = 3
PERIODS = 7


class _Clock(threading.local):
    """A thread's CPU time, which stands still in some functions."""

    left_out = 0.0

    def now(self) -> float:
        return time.thread_time() - self.left_out

    def stop_in(self, owner: object, name: str) -> None:
        function = getattr(owner, name)

        def stopped(*args: Any) -> Any:
            before = self.now()
            result = function(*args)
            self.left_out += self.now() - before
            return result

        setattr(owner, name, stopped)


def _island(index: int, coordinator: str, on_device: bool, dtype: torch.dtype) -> Row:
    # The second island only makes the round a real one.
    device = stand_in.install() if on_device and index == 0 else torch.device("cpu")
    clock = _Clock()
    clock.stop_in(stand_in_streams.Stream, "run_until")
    clock.stop_in(stand_in_memory, "_host_bytes")
    torch.manual_seed(0)
    hosts = [torch.randn(1_000_000, dtype=dtype) for _ in range(MILLIONS)]
    spare = [torch.zeros_like(each) for each in hosts]
    copy = harness.median_seconds(lambda: torch._foreach_copy_(spare, hosts), 7)
    model = torch.nn.ParameterList([*hosts, torch.zeros(8, dtype=dtype)]).to(device)
    hosts = spare = []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model[-1].grad = torch.full_like(model[-1], index + 1)
    harness.join(coordinator=coordinator, sync_every=PERIOD, overlap=OVERLAP, log="error")

    def period() -> tuple[float, float]:
        elapsed = worked = 0.0
        for _ in range(PERIOD):
            time.sleep(STEP_SECONDS)
            began, had_worked = time.perf_counter(), clock.now()
            optimizer.step()
            elapsed += time.perf_counter() - began
            worked += clock.now() - had_worked
        return elapsed, worked

    for _ in range(WARM_PERIODS):
        period()
    counting: Callable[[], Any] = stand_in.counting
    with counting() if device.type != "cpu" else contextlib.nullcontext() as counts:
        periods = [period() for _ in range(PERIODS)]
    elapsed, worked = map(statistics.median, zip(*periods, strict=True))
    row: Row = {"a copy, ms": 1e3 * copy, "CPU, in copies": worked / copy}
    if counts is None:
        row["time, in copies"] = elapsed / copy
    else:
        own, everyone = counts
        row["blocking copies"] = own.blocking_copies / PERIODS
        row["waits for the device"] = own.synchronisations / PERIODS
        row["bytes down"] = everyone.bytes_down / PERIODS / MILLIONS / 1e6
        row["bytes up"] = everyone.bytes_up / PERIODS / MILLIONS / 1e6
    return row


def measure() -> list[Row]:
    rows = []
    for on_device, dtype in (False, torch.float32), (True, torch.float32), (True, torch.bfloat16):
        coordinator = f"127.0.0.1:{harness.free_port()}"
        row = harness.on_each([None] * 2, _island, coordinator, on_device, dtype)[0]
        name = f"{'stand-in' if on_device else 'CPU'}, {str(dtype).removeprefix('torch.')}"
        rows.append({"parameters": name, **row})
    return rows
