"""Host memory beyond the script's own, in bytes for each parameter, and the time of a round."""

import re
import time
from pathlib import Path
from typing import Any

import torch

import zeroband_ext
from benchmarks import harness
from benchmarks.harness import Row

TENSOR_VALUES = 1_000_000
PERIOD = 8


def _resident(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) * 1024


def _island(index: int, millions: int, settings: dict[str, Any]) -> Row:
    model = torch.nn.ParameterList(torch.randn(TENSOR_VALUES) for _ in range(millions))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    model[0].grad = torch.randn(TENSOR_VALUES)
    optimizer.step()
    before = _resident("VmRSS")

    def peak() -> float:
        highest = _resident("VmHWM")
        Path("/proc/self/clear_refs").write_text("5")
        return (highest - before) / millions / TENSOR_VALUES

    peak()
    harness.join(island=index, sync_every=PERIOD, log="error", **settings)
    zeroband_ext.sync()
    adopting = peak()

    def period() -> None:
        for _ in range(PERIOD):
            optimizer.step()

    period()
    peak()
    began = time.perf_counter()
    for _ in range(5):
        period()
    seconds, steady = (time.perf_counter() - began) / 5, peak()
    optimizer.state_dict()
    return {
        "rounds": steady,
        "saving": peak(),
        "adopting": adopting,
        "seconds for all fragments": seconds,
    }


def measure() -> list[Row]:
    rows = []
    for millions in (25, 250):
        for streaming in ({}, {"fragments": 4, "overlap": 1}):
            settings = {"coordinator": f"127.0.0.1:{harness.free_port()}", **streaming}
            both = harness.on_each([None] * 2, _island, millions, settings)
            name = f"{millions} M" + (", 4 fragments with overlap" if streaming else "")
            rows.append({"parameters": name, **{k: max(each[k] for each in both) for k in both[0]}})
    return rows
