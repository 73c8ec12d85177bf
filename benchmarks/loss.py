"""Validation loss above synchronous training on the same windows, with no training setting."""

import statistics
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from benchmarks import learning
from benchmarks.harness import Row
from benchmarks.learning import Run

SEEDS = (0, 1, 2)
CASES = {
    "2 islands, 300 steps": Run(2, 300),
    "4 islands, 1,200 steps": Run(4, 1200),
    "8 islands, 1,800 steps": Run(8, 1800),
    "2 islands, 300 steps, 200 Mbit/s": Run(2, 300, megabits=200),
    "4 islands, 1,200 steps, 200 Mbit/s": Run(4, 1200, megabits=200),
    "2 islands, 300 steps, one at half speed": Run(2, 300, megabits=200, half_speed=True),
    "4 islands, 1,200 steps, one at half speed": Run(4, 1200, megabits=200, half_speed=True),
}


def _rows(cases: dict[str, Run]) -> list[Row]:
    rows, known = [], dict[str, float]()

    def baseline(run: Run) -> float:
        if (key := repr(run := replace(run, megabits=0))) not in known:
            known[key] = learning.synchronous(run).loss
        return known[key]

    for name, case in cases.items():
        runs = [replace(case, seed=seed) for seed in SEEDS]
        with ThreadPoolExecutor(2) as pool:
            pending = (
                pool.map(baseline, runs),
                pool.map(baseline, (replace(run, islands=1, half_speed=False) for run in runs)),
            )
            synchronous, alone = map(list, pending)
        # Runs whose steps mostly sleep leave room for each other.
        with ThreadPoolExecutor(len(runs) if case.megabits else 1) as pool:
            results = list(pool.map(learning.on_islands, runs))
        ours, single = (
            [100 * (loss / best - 1) for loss, best in zip(losses, synchronous, strict=True)]
            for losses in ([each.loss for each in results], alone)
        )
        rows.append(
            {
                "case": name,
                "synchronous loss": statistics.mean(synchronous),
                "above it, %": statistics.mean(ours),
                "each seed": ", ".join(f"{each:.1f}" for each in ours),
                "one island alone": ", ".join(f"{each:.1f}" for each in single),
                "last plan": statistics.mode(each.plan for each in results),
            }
        )
        print(rows[-1], flush=True)
    return rows


def measure() -> list[Row]:
    return _rows(CASES)


def measure_fine_tuning() -> list[Row]:
    """As for loss, from distilgpt2's pretrained weights."""
    return _rows({"2 islands, 150 steps": Run(2, 150, task="pretrained")})
