"""Soaks costep. docs/tested.md says what each part checks."""

import argparse
import sys
import time
from pathlib import Path

from . import elastic, faults, folders, fuzz, long, processes, ranks, scale
from .report import Request

PARTS = {
    "faults": faults.run,
    "elastic": elastic.run,
    "long": long.run,
    "ranks": ranks.run,
    "scale": scale.run,
    "fuzz": fuzz.run,
    "folders": folders.run,
}


def main() -> bool:
    parser = argparse.ArgumentParser("./dev soak", description=__doc__)
    add = parser.add_argument
    add("part", nargs="?", choices=PARTS, help="by default, all")
    add("--build", type=Path, required=True, help=argparse.SUPPRESS)
    add(
        "--seed",
        type=int,
        nargs="+",
        action="extend",
        default=[],
        metavar="N",
        help="only these seeds, in faults, elastic, fuzz and folders",
    )
    add("--fraction", type=float, default=1, help="of the runs, steps or time")
    args = parser.parse_args()
    if not args.fraction > 0:
        parser.error("--fraction must be positive")
    request = Request(args.build, args.seed, args.fraction)

    processes.prepare_to_fork()
    passed = True
    for name in [args.part] if args.part else PARTS:
        start = time.monotonic()
        report = PARTS[name](request)
        print(
            f"{name}: {time.monotonic() - start:.0f} s\n{report}\n", flush=True
        )
        passed &= not report.failures
    return passed


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
