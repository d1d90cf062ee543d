"""Runs generated programs under stock and under dynamiccl, and reports where they differ."""

import argparse
import os
import sys
import time

from tests.programs.cache import Cache
from tests.programs.generator.program import generate
from tests.programs.report import show
from tests.programs.runner import Runner
from tests.programs.sweep import sweep


def seeds(text):
    found = []
    for part in text.split(","):
        first, _, end = part.partition(":")
        found += range(int(first), int(end) if end else int(first) + 1)
    return found


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.programs", description=__doc__)
    parser.add_argument("--seeds", type=seeds, default="0:100", help="such as 0:2000, or 7,12,40:50")
    jobs = 2 * len(os.sched_getaffinity(0))  # programs sleep for about half of their time
    parser.add_argument("--jobs", type=int, default=jobs, help="how many programs run at once")
    parser.add_argument("--cache", metavar="DIR", help="keep stock's outcomes here")
    parser.add_argument("--show", type=int, metavar="SEED", help="print this program, and run nothing")
    parser.add_argument("--stock-only", action="store_true", help="compare stock with stock")
    arguments = parser.parse_args()
    if arguments.show is not None:
        print(show(generate(arguments.show)))
        return 0

    began = time.monotonic()
    with Runner() as runner:
        print("torch {torch}, dynamiccl from {dynamiccl}".format(**runner.versions), flush=True)
        cache = Cache(arguments.cache, runner.versions["torch"]) if arguments.cache else None
        totals = sweep(runner, arguments.seeds, arguments.jobs, cache, enable=not arguments.stock_only)
    print(f"{totals}\n{time.monotonic() - began:.0f} s")
    return 1 if totals.differences else 0


if __name__ == "__main__":
    sys.exit(main())
