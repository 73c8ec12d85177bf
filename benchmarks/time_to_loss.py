"""Seconds until the example's transformer is within 3% of the synchronous run's final loss.

The learning rate decays to the end of a run, so each contender is given runs of several lengths,
and the time is read from the line through their ends. A fixed run's loss does not depend on its
link, so it is taken on loopback, and its time for each step from a short run on the link.
"""

import itertools
import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks import learning
from benchmarks.harness import Row
from benchmarks.learning import SCALED_STEP_SECONDS, Run

ISLANDS = 2
SYNCHRONOUS_STEPS = (600, 1200)  # The example's own length, and twice that.
LENGTHS = (480, 600, 780, 1050, 1200, 1700)
MARGIN = 1.03
LINKS = (20, 200)
# Each with the steps of its short run.
FIXED: dict[str, tuple[dict[str, Any], int]] = {
    "fixed, defaults": ({"sync_every": 30}, 150),
    "fixed, 3 fragments, overlap 9": ({"fragments": 3, "overlap": 9}, 150),
    "ddp mode": ({"mode": "ddp"}, 4),
}

Curve = list[tuple[float, float]]  # Seconds, and the final loss.


def _seconds_to(target: float, curve: Curve) -> float:
    if curve[0][1] <= target:
        return curve[0][0]
    for (early, above), (late, below) in itertools.pairwise(curve):
        if below <= target:
            return early + (late - early) * (above - target) / (above - below)
    return math.inf


def _losses(islands: int, settings: dict[str, Any]) -> list[float]:
    in_one_process = islands == 1 or settings.get("mode") == "ddp"
    runs = [Run(islands, steps, settings=settings) for steps in LENGTHS]
    train = learning.synchronous if in_one_process else learning.on_islands
    with ThreadPoolExecutor(2 if in_one_process else 1) as pool:
        return [each.loss for each in pool.map(train, runs)]


def _curve(step_seconds: float, losses: list[float]) -> Curve:
    return [(steps * step_seconds, loss) for steps, loss in zip(LENGTHS, losses, strict=True)]


def measure() -> list[Row]:
    alone = _curve(SCALED_STEP_SECONDS, _losses(1, {}))
    losses = {name: _losses(ISLANDS, settings) for name, (settings, _) in FIXED.items()}
    rows = []
    for megabits in LINKS:
        tuned = [learning.on_islands(Run(ISLANDS, n, megabits=megabits)) for n in LENGTHS]
        curves = {"zeroband, no settings": [(each.seconds, each.loss) for each in tuned]}
        curves["one island alone"] = alone
        for name, (settings, steps) in FIXED.items():
            short = learning.on_islands(Run(ISLANDS, steps, megabits=megabits, settings=settings))
            curves[name] = _curve(short.seconds / steps, losses[name])
        for steps in SYNCHRONOUS_STEPS:
            target = MARGIN * losses["ddp mode"][LENGTHS.index(steps)]
            case = {"link": f"{megabits} Mbit/s", "synchronous steps": steps, "target": target}
            for name, curve in curves.items():
                seconds = _seconds_to(target, curve)
                rows.append({**case, "run": name, "seconds": seconds, "curve": curve})
        print([each.plan for each in tuned], flush=True)
    return rows
