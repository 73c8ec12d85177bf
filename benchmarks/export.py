"""What `zeroband export` of 250 M parameters costs a live run with no training setting, under TLS.

A step moves every parameter and then sleeps to fill 500 ms, as if on a GPU. Both islands train
alone for a while, and then while exports run back to back from a third host.
"""

import os
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import torch
from torch import nn

from benchmarks import harness, wan
from benchmarks.harness import Row

STEP_SECONDS = 0.5
LAYERS, WIDTH = 62, 2008
WARM_SECONDS = 50
WINDOW_SECONDS = 60
LINKS = {"loopback": 0, "1 Gbit/s": 1000, "200 Mbit/s": 200}


def _train(index: int, address: str, folder: Path) -> list[float]:
    """Returns the end of each step."""
    harness.join(coordinator=address, token=harness.TOKEN, island=f"island{index}", log="error")
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))
    torch.seed()
    gradient = torch.randn(WIDTH, WIDTH)
    for parameter in model.parameters():
        parameter.grad = gradient
    optimizer, ends = torch.optim.SGD(model.parameters(), lr=1e-5), []
    harness.fill_steps(optimizer, STEP_SECONDS)
    while not (folder / "over").exists():
        optimizer.step()
        ends.append(time.monotonic())
        (folder / f"began{index}").touch()
    return ends


def _export(address: str, namespace: str | None, file: Path) -> tuple[float, int]:
    """Returns its seconds, and its peak of resident bytes."""
    within = ["ip", "netns", "exec", namespace] if namespace else []
    words = [*within, sys.executable, "-m", "zeroband_ext", "export", address, "--out", str(file)]
    began, peak = time.monotonic(), 0
    environment = {**os.environ, "ZEROBAND_TOKEN": harness.TOKEN}
    with subprocess.Popen(
        words, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    ) as command:
        while command.poll() is None:
            time.sleep(0.05)
            found = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{command.pid}/status").read_text())
            peak = max(peak, 1024 * int(found[1]) if found else 0)
        if command.returncode:
            raise RuntimeError(command.communicate()[1].decode())
    return time.monotonic() - began, peak


def _percent(traces: list[list[float]], start: float, end: float) -> float:
    """Of the island that trained least, between the ends of two steps."""
    within = [[moment for moment in ends if start <= moment <= end] for ends in traces]
    return min(100 * (len(ends) - 1) * STEP_SECONDS / (ends[-1] - ends[0]) for ends in within)


def _measure(name: str, hosts: list[str | None], address: str) -> Row:
    traces: list[list[float]] = []
    with tempfile.TemporaryDirectory(dir="build") as made:
        folder, exports = Path(made), []
        islands = threading.Thread(
            target=lambda: traces.extend(harness.on_each(hosts[:2], _train, address, folder))
        )
        islands.start()
        try:
            while len(list(folder.glob("began*"))) < 2 and islands.is_alive():
                time.sleep(0.1)
            time.sleep(WARM_SECONDS + WINDOW_SECONDS)
            began = time.monotonic()
            while time.monotonic() < began + WINDOW_SECONDS:
                exports.append(_export(address, hosts[2], folder / "model"))
            ended, size = time.monotonic(), (folder / "model").stat().st_size
        finally:
            (folder / "over").touch()
            islands.join()
    return {
        "link": name,
        "% training without": _percent(traces, began - WINDOW_SECONDS, began),
        "% training meanwhile": _percent(traces, began, ended),
        "exports": len(exports),
        "seconds each": statistics.median(seconds for seconds, _ in exports),
        "exporter's peak, MB": max(peak for _, peak in exports) / 1e6,
        "file, MB": size / 1e6,
    }


def measure() -> list[Row]:
    Path("build").mkdir(exist_ok=True)
    rows = []
    for name, megabits in LINKS.items():
        if not megabits:
            rows.append(_measure(name, [None] * 3, f"127.0.0.1:{harness.free_port()}"))
            continue
        with wan.Wan() as internet:
            for number in (1, 2, 3):
                internet.link(number, megabits, round_trip=0.1)
            hosts: list[str | None] = [internet.host(number) for number in (1, 2, 3)]
            rows.append(_measure(name, hosts, f"{wan.address_of(1)}:29800"))
    return rows
