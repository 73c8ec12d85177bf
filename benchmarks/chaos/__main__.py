"""`python -m benchmarks.chaos`"""

import argparse
import sys

from benchmarks import chaos, harness, wan
from benchmarks.chaos.checks import ViolationError

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.chaos", description=chaos.__doc__)
    parser.add_argument("--faults", type=int, default=200, help="in all runs together")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--runs", type=int, default=len(chaos.SETUPS), help="each has its own setup"
    )
    parser.add_argument("--at-once", type=int, default=2, help="a run takes a third of a core")
    parser.add_argument("--keep", action="store_true", help="keep the logs even if all is well")
    try:
        print(harness.table(chaos.measure(**vars(parser.parse_args()))))
    except (ViolationError, wan.UnavailableError) as error:
        sys.exit(f"failed: {error}")
