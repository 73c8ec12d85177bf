"""What the optimizer hooks add to a step between rounds, and what the audit adds to a round."""

import statistics
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

import zeroband_ext
from benchmarks import harness
from benchmarks.harness import Row
from zeroband_ext._session import process_state

TENSORS = 500
STEPS = 1000
STRETCHES = 100
ROUNDS = 50


class Idle(torch.optim.Optimizer):
    """A real optimizer's own time would drown the hooks'. Unknown to zeroband, it costs most."""

    def step(self, closure: None = None) -> None:
        self.state["ready"] = {}


def _stretches(step: Callable[[], None]) -> list[float]:
    """A neighbour on the same core can double these times for seconds, so take many."""
    return [harness.median_seconds(step, STEPS) * 1e6 for _ in range(STRETCHES)]


def _audit_seconds(step: Callable[[], None]) -> float:
    """For each round: the look at the modules before it, and the samples around and after it."""
    trainer: Any = process_state.current and process_state.current.trainer
    spent: Counter[str] = Counter()

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            began = time.perf_counter()
            result = function(*args)
            spent["audit"] += time.perf_counter() - began  # type: ignore[assignment]
            return result

        return call

    trainer.inspection.look = timed(trainer.inspection.look)
    for name in ("before_write", "after_write", "step_begins", "step_ends", "compare"):
        setattr(trainer.audit, name, timed(getattr(trainer.audit, name)))
    seconds = []
    for _ in range(ROUNDS):
        zeroband_ext.sync()
        step()
        step()
        seconds.append(spent.pop("audit"))
    return statistics.median(seconds)


def _island(index: int, coordinator: str) -> Row:
    model = torch.nn.ParameterList(torch.randn(64) for _ in range(TENSORS))
    for parameter in model:
        parameter.grad = torch.randn(64)
    optimizer = Idle(model.parameters(), {"lr": 0.1})
    bare = _stretches(optimizer.step)
    harness.join(coordinator=coordinator, min_islands=1, sync_every=10**6, log="error")
    hooked = _stretches(optimizer.step)
    if zeroband_ext.status().global_step < STEPS * STRETCHES:
        raise RuntimeError("the hooks have not counted the steps")
    audit = _audit_seconds(optimizer.step)
    return {
        "tensors": TENSORS,
        "step without hooks, us": statistics.median(bare),
        "with, us": statistics.median(hooked),
        "added, us": statistics.median(hooked) - statistics.median(bare),
        "added in the best stretch, us": min(hooked) - min(bare),
        "audit, ms a round": audit * 1e3,
        "audit, us a tensor": audit * 1e6 / TENSORS,
    }


def measure() -> list[Row]:
    return harness.on_each([None], _island, f"127.0.0.1:{harness.free_port()}")
