"""Runs of four islands under bursts of random faults. Costs are in seconds.

It fails if a survivor crashes, hangs or diverges, if trained work is lost, or if memory or
descriptors grow.
"""

import shutil
import statistics
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks import harness
from benchmarks.chaos.checks import ViolationError
from benchmarks.chaos.faults import KINDS
from benchmarks.chaos.storm import SETUPS, Result, first_and_last, storm
from benchmarks.harness import Row


def _costs(values: Sequence[float]) -> Row:
    if not (ranked := sorted(values)):
        return {}
    return {
        "timed": len(ranked),
        "median": round(statistics.median(ranked), 2),
        "99%": round(ranked[len(ranked) * 99 // 100], 2),
        "most": round(ranked[-1], 2),
    }


def _rows(results: Sequence[Result]) -> list[Row]:
    rows: list[Row] = []
    for kind in dict.fromkeys([*KINDS, *(kind for each in results for kind in each.costs)]):
        count = sum(each.counts[kind] for each in results) if kind in KINDS else ""
        costs = [cost for each in results for cost in each.costs.get(kind, ())]
        rows.append({"what": kind, "count": count, **_costs(costs)})
    kills = [cost for each in results for cost in each.kills]
    rows.append({"what": "any kill but that of the last relay", **_costs(kills)})
    rows.append({"what": "all faults", "count": sum(each.counts.total() for each in results)})
    for part, what in enumerate(("rounds", "rounds of only islands that dial out")):
        rows.append({"what": what, "count": sum(each.rounds[part] for each in results)})
    rows.append({"what": "held-out loss", "most": max(each.worst_loss for each in results)})
    for name, samples in (item for each in results for item in each.samples.items()):
        ends = zip(("resident MB", "descriptors"), first_and_last(samples), strict=True)
        rows += [{"what": f"{what} of {name}", "first": a, "last": b} for what, (a, b) in ends]
    return rows


def measure(
    faults: int = 200, seed: int = 0, runs: int = len(SETUPS), at_once: int = 2, keep: bool = False
) -> list[Row]:
    folder, began = Path(tempfile.mkdtemp(prefix="zeroband-chaos-")), time.monotonic()
    print(f"the logs are in {folder}", flush=True)
    shares = [len(range(index, faults, runs)) for index in range(runs)]
    with ProcessPoolExecutor(at_once, harness.FORKS) as pool:
        results = [*pool.map(partial(storm, seed, folder), range(runs), shares)]
    seconds, used = time.monotonic() - began, sum(each.cpu_seconds for each in results)
    print(f"{seconds:.0f} s, with {used / seconds:.2f} cores in use\n", flush=True)
    if violations := [each.violation for each in results if each.violation]:
        print(harness.table(_rows(results)), flush=True)
        raise ViolationError("\n".join(violations))
    if not keep:
        shutil.rmtree(folder)
    return _rows(results)
