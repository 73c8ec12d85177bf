"""Validation loss of examples/ddp.py after 4,800 steps, with 16 windows a step on each island."""

import os
import re
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks.harness import Row

EXAMPLE = Path(__file__).parent.parent / "examples" / "ddp.py"
STEPS = 4800
SEEDS = (0, 1)
ISLANDS = ["zeroband_ext", "run", "--islands", "2"]
ALONE = ["torch.distributed.run", "--standalone"]
# One process with both islands' windows takes the gradient that data parallelism takes.
RUNS: dict[str, tuple[list[str], int, dict[str, Any]]] = {
    "synchronous data parallel": (ALONE, 32, {}),
    "one island alone": (ALONE, 16, {}),
    "2 islands, defaults": (ISLANDS, 16, {}),
    "2 islands, int4": (ISLANDS, 16, {"CODEC": "int4"}),
    "2 islands, 4 fragments, overlap 2": (ISLANDS, 16, {"FRAGMENTS": 4, "OVERLAP": 2}),
}


def _loss(launcher: list[str], batch: int, settings: dict[str, Any], seed: int) -> float:
    flags = [f"--steps={STEPS}", f"--batch={batch}", f"--seed={seed}"]
    variables = {f"ZEROBAND_{k}": str(v) for k, v in {"TOTAL_STEPS": STEPS, **settings}.items()}
    done = subprocess.run(
        [sys.executable, "-m", *launcher, EXAMPLE, *flags],
        env={**os.environ, **variables},
        capture_output=True,
        text=True,
        check=True,
    )
    return float(re.findall(r"validation loss (\S+)", done.stdout)[0])


def measure() -> list[Row]:
    rows: list[Row] = []
    for name, run in RUNS.items():
        losses = {f"seed {seed}": _loss(*run, seed) for seed in SEEDS}
        rows.append({"run": name, **losses, "mean": statistics.mean(losses.values())})
        rows[-1]["above synchronous, %"] = 100 * (rows[-1]["mean"] / rows[0]["mean"] - 1)
    return rows
