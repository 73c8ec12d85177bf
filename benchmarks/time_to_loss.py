"""Seconds until the example's transformer is within 3% of the synchronous run's final loss.

The learning rate decays to the end of a run, so each contender is given runs of several lengths,
and the time is read from the line through their ends. A fixed run's loss does not depend on its
link, so it is taken on loopback, and its time for each step from a short run on the link.
"""

import itertools
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from benchmarks import learning
from benchmarks.harness import Row
from benchmarks.learning import SCALED_STEP_SECONDS, Run

STEPS = 600  # Of the synchronous run.
LENGTHS = (480, 600, 780, 1200)
MARGIN = 1.03
LINKS = (20, 200)
# Each with the steps of its short run.
FIXED: dict[str, tuple[dict[str, Any], int]] = {
    "fixed, defaults": ({"sync_every": 30}, 60),
    "fixed, 3 fragments, overlap 9": ({"fragments": 3, "overlap": 9}, 60),
    "ddp mode": ({"mode": "ddp"}, 1),
}

Curve = list[tuple[float, float]]  # Seconds, and the final loss.


def _seconds_to(target: float, curve: Curve) -> float:
    if curve[0][1] <= target:
        return curve[0][0]
    for (early, above), (late, below) in itertools.pairwise(curve):
        if below <= target:
            return early + (late - early) * (above - target) / (above - below)
    return math.inf


def _fixed_losses(runs: Sequence[Run], settings: dict[str, Any]) -> list[float]:
    if settings.get("mode") == "ddp":
        return [learning.synchronous(run).loss for run in runs]
    return [learning.on_islands(replace(run, settings=settings)).loss for run in runs]


def _rows(islands: int) -> list[Row]:
    runs = [Run(islands, steps) for steps in LENGTHS]
    target = MARGIN * learning.synchronous(Run(islands, STEPS)).loss
    alone = [(n * SCALED_STEP_SECONDS, learning.synchronous(Run(1, n)).loss) for n in LENGTHS]
    losses = {name: _fixed_losses(runs, settings) for name, (settings, _) in FIXED.items()}
    rows = []
    for megabits in LINKS:
        short = [Run(islands, n, megabits=megabits, settings=given) for given, n in FIXED.values()]
        linked = [replace(run, megabits=megabits) for run in runs]
        with ThreadPoolExecutor(len(short) + len(linked)) as pool:
            results = list(pool.map(learning.on_islands, [*short, *linked]))
        tuned = [(each.seconds, each.loss) for each in results[len(short) :]]
        curves = {"zeroband, no settings": tuned, "one island alone": alone}
        for name, run, result in zip(FIXED, short, results, strict=False):
            times = (steps * result.seconds / run.steps for steps in LENGTHS)
            curves[name] = list(zip(times, losses[name], strict=True))
        case = f"{islands} islands, {megabits} Mbit/s"
        for name, curve in curves.items():
            row = {"case": case, "run": name, "seconds": _seconds_to(target, curve)}
            rows.append({**row, "target": target, "curve": curve})
            print(rows[-1], flush=True)
    return rows


def measure() -> list[Row]:
    return [*_rows(2), *_rows(4)]
