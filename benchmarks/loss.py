"""Validation loss above synchronous training on the same windows, with no training setting."""

import statistics
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from benchmarks import learning
from benchmarks.harness import Row
from benchmarks.learning import Run
from zeroband_ext.cli import advice

SEEDS = (0, 1, 2)
# What rounds get of 200 Mbit/s in the benchmark of time, with its steps and round trip.
BYTES_PER_SECOND = 140e6 / 8


def _planned(run: Run) -> Run:
    """Under the plan of the large model. On a link scaled to this one, messages would fill it."""
    step = learning.STEP_SECONDS
    plan = advice.advise(learning.LARGE_MODEL, step, BYTES_PER_SECOND, step, run.islands)
    settings = {
        name: getattr(plan, name) for name in ("sync_every", "fragments", "overlap", "codec")
    }
    # An overlap that is given must end before the next round is due.
    settings["sync_every"] = max(plan.sync_every, plan.fragments * plan.overlap + 1)
    return replace(run, settings={"tune": "auto", **settings})


CASES = {
    "2 islands, 300 steps": Run(2, 300),
    "4 islands, 1,200 steps": Run(4, 1200),
    "8 islands, 1,800 steps": Run(8, 1800),
    "2 islands, the plan at 200 Mbit/s": _planned(Run(2, 300)),
    "4 islands, the plan at 200 Mbit/s": _planned(Run(4, 1200)),
    "2 islands, one at half speed": Run(2, 300, half_speed=True),
    "4 islands, one at half speed": Run(4, 1200, half_speed=True),
}


def _rows(cases: dict[str, Run]) -> list[Row]:
    rows, known = [], dict[str, float]()

    def baseline(run: Run) -> float:
        if (key := repr(run := replace(run, settings={}))) not in known:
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
        with ThreadPoolExecutor(len(runs) if case.half_speed else 1) as pool:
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
                "plan": case.settings or statistics.mode(each.plan for each in results),
            }
        )
        print(rows[-1], flush=True)
    return rows


def measure() -> list[Row]:
    return _rows(CASES)


def measure_fine_tuning() -> list[Row]:
    """As for loss, from distilgpt2's pretrained weights."""
    return _rows({"2 islands, 150 steps": Run(2, 150, task="pretrained")})
