"""Runs the benchmarks, prints their tables, and saves their figures and plots."""

import argparse
import json
import os
import pkgutil
import sys
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"

from benchmarks import harness, plots, release, wan

# Imported only when asked for: an older commit may lack what another benchmark uses.
BENCHMARKS = {
    "kernels": "kernels:measure",
    "hooks": "hooks:measure",
    "loopback": "all_reduce:measure_loopback",
    "wan": "all_reduce:measure_wan",
    "relay": "detours:measure_relay",
    "resets": "detours:measure_resets",
    "training": "training:measure",
    "export": "export:measure",
    "memory": "memory:measure",
    "replicas": "replicas:measure",
    "overlap": "overlap:measure",
    "cold_start": "cold_start:measure",
    "scale": "scale:measure",
    "layouts": "layouts:measure",
    "loss": "loss:measure",
    "fine_tuning": "loss:measure_fine_tuning",
    "time_to_loss": "time_to_loss:measure",
    "chaos": "chaos:measure",
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(BENCHMARKS)} (default: all)")
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"))
    parser.add_argument("--beside", metavar="COMMIT", help="also run each on this commit")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - BENCHMARKS.keys():
        parser.error(f"there is no benchmark {unknown.pop()}")
    arguments.out.mkdir(parents=True, exist_ok=True)
    for name in arguments.names or BENCHMARKS:
        measure = pkgutil.resolve_name(f"benchmarks.{BENCHMARKS[name]}")
        print(
            f"\n## {name}\n\n{measure.__doc__ or sys.modules[measure.__module__].__doc__}\n",
            flush=True,
        )
        try:
            rows = measure()
        except wan.UnavailableError as error:
            print(f"skipped: {error}")
            continue
        print(
            harness.table([{k: v for k, v in r.items() if k != "curve"} for r in rows]), flush=True
        )
        (arguments.out / f"{name}.json").write_text(json.dumps(rows, indent=1))
        if name in plots.PLOTS:
            plots.PLOTS[name](rows, arguments.out / f"{name}.png")
        if commit := arguments.beside:
            print(f"\nAt {commit}:\n\n{harness.table(release.measure(name, commit))}", flush=True)


if __name__ == "__main__":
    main()
