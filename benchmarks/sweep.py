"""Seeded networks and workloads, against the wire and stock.

`python -m benchmarks.sweep [FIRST LAST [SLOWER]]`, where every link's rate is divided by SLOWER.
"""

import sys
from random import Random
from statistics import median

import psutil

from benchmarks.harness import both, cluster
from benchmarks.networks import draw
from benchmarks.wire import settled_seconds
from dynamiccl.plans import STOCK, Planner, wire_limit_seconds

STOCK_SECONDS, LEAST_STEPS = 10, 12


def measure(seed, slower=1):
    """A step's bytes take 50 to 200 ms on the wire, and the job about 10 s on stock."""
    (shape, network), rng = draw(seed, slower), Random(f"workload {seed}")
    collective = rng.choice(["all_reduce"] * 3 + ["all_gather", "reduce_scatter"])
    buckets, pause = rng.choice([1, 1, 3, 6]), rng.choice([0, 0.02, 0.1])
    with cluster(network) as bed:
        topology = bed.topology
        nbytes = int(rng.uniform(0.05, 0.2) * 1e12 / wire_limit_seconds(topology, 10**12, collective))
        step_seconds = pause + Planner(topology).seconds(STOCK, collective, nbytes)
        steps = max(LEAST_STEPS, round(STOCK_SECONDS / step_seconds))
        flags = f"--collective {collective} --nbytes {nbytes // buckets} --buckets {buckets}"
        flags += f" --pause {pause} --steps {steps}"
        busy = []
        stock, tuned = both(bed, "calls.py", flags, lambda _: busy.append(psutil.cpu_percent()))
    assert stock["checksum"] == tuned["checksum"], f"the results differ for seed {seed}"
    over = settled_seconds(tuned["steps"]) / wire_limit_seconds(topology, nbytes, collective) - 1
    speedup = stock["seconds"] / tuned["seconds"]
    result = f"{over:+.1%} over the wire; stock {stock['seconds']:.1f} s, {speedup:.3f}x"
    result += f"; cores {median(busy[-steps // 2 :]):.0f}% busy"
    print(f"{seed}: {shape}, {topology.hosts} hosts, {flags}: {result}", flush=True)
    return over, speedup


if __name__ == "__main__":
    first, last, *slower = map(int, sys.argv[1:] or (2000, 2029))
    overs, speedups = zip(*(measure(seed, *slower) for seed in range(first, last + 1)), strict=True)
    print(f"settled, over the wire: median {median(overs):+.1%}, worst {max(overs):+.1%}")
    print(f"whole jobs, against stock: median {median(speedups):.2f}x, worst {min(speedups):.2f}x")
