"""How long `dynamiccl simulate` takes on 256 ranks for 10,000 steps, start-up included. Target: a minute."""

import json
import resource
import subprocess
import sys
import time

TARGET_SECONDS = 60
CASES = {
    "one policy, one run": ["--policy", "adaptive", "--runs", "1"],
    "the default policies and runs": [],
}


def main() -> int:
    slowest = 0.0
    for name, flags in CASES.items():
        start = time.perf_counter()
        printed = subprocess.check_output(
            [sys.executable, "-m", "dynamiccl", "simulate", "large-cluster", "--json", *flags]
        )
        seconds = time.perf_counter() - start
        slowest = max(slowest, seconds)
        results = json.loads(printed)
        steps = results["steps"] * results["runs"] * len(results["policies"])
        peak_mib = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
        print(f"{name}: {steps:,} steps in {seconds:.1f} s, at most {peak_mib:.0f} MiB")
    return int(slowest >= TARGET_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
