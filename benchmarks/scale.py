"""The time of a round against the number of islands: 1 M parameters, int8, on loopback."""

import torch

import zeroband_ext
from benchmarks import harness
from benchmarks.harness import Row

ROUNDS = 30


def _island(index: int, count: int, coordinator: str) -> tuple[float, int, float]:
    harness.join(coordinator=coordinator, min_islands=count, sync_every=1, log="error")
    model = torch.nn.Linear(1000, 1000, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model.weight.grad = torch.randn_like(model.weight)
    zeroband_ext.sync()
    zeroband_ext.sync()
    before = zeroband_ext.status().bytes_sent
    seconds = harness.median_seconds(optimizer.step, ROUNDS - 1)
    sent = (zeroband_ext.status().bytes_sent - before) // ROUNDS
    return seconds, sent, model.weight.double().sum().item()


def measure() -> list[Row]:
    rows = []
    for count in (2, 4, 8, 16):
        coordinator = f"127.0.0.1:{harness.free_port()}"
        seconds, sent, sums = zip(
            *harness.on_each([None] * count, _island, count, coordinator), strict=True
        )
        if len(set(sums)) > 1:
            raise RuntimeError(f"{count} islands have diverged")
        rows.append(
            {
                "islands": count,
                "round, ms": max(seconds) * 1e3,
                "MB sent by each": sum(sent) / count / 1e6,
            }
        )
    return rows
