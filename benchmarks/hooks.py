"""What the optimizer hooks add to a step between rounds."""

import torch

import zeroband_ext
from benchmarks import harness
from benchmarks.harness import Row

TENSORS = 500
STEPS = 5000


class Idle(torch.optim.Optimizer):
    """A real optimizer's own time would drown the hooks'."""

    def step(self, closure: None = None) -> None:
        self.state["ready"] = {}


def _island(index: int, coordinator: str) -> Row:
    model = torch.nn.ParameterList(torch.zeros(64) for _ in range(TENSORS))
    optimizer = Idle(model.parameters(), {})
    bare = harness.median_seconds(optimizer.step, STEPS)
    harness.join(coordinator=coordinator, min_islands=1, sync_every=10 * STEPS, log="error")
    hooked = harness.median_seconds(optimizer.step, STEPS)
    if zeroband_ext.status().global_step < STEPS:
        raise RuntimeError("the hooks have not counted the steps")
    return {
        "tensors": TENSORS,
        "step without hooks, us": bare * 1e6,
        "with, us": hooked * 1e6,
        "added, us": (hooked - bare) * 1e6,
    }


def measure() -> list[Row]:
    return harness.on_each([None], _island, f"127.0.0.1:{harness.free_port()}")
