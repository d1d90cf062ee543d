"""Planning and probing for 1,024 ranks, on a simulated network."""

import random
import time

from benchmarks.harness import racks, show
from dynamiccl.network.discovery import discover
from dynamiccl.network.scenario import load_scenario
from dynamiccl.plans import STOCK, Planner
from dynamiccl.plans.program import compile_program
from dynamiccl.simulation.network import SimulatedMeter

NBYTES = 64 << 20


def measure(hosts, rack_count):
    placement = random.Random(0).sample([host % rack_count for host in range(hosts)], hosts)
    truth = load_scenario(racks(placement, "1 Gbit/s", ranks_per_host=1024 // hosts)).topology()
    found = discover(truth.host_of_rank, truth.host_names, meter := SimulatedMeter(truth))
    tests = meter.tests
    visited = len({frozenset(pair) for pairs in tests for pair in pairs}) / (hosts * (hosts - 1) / 2)
    began = time.perf_counter()
    planner = Planner(found)
    arms = planner.arms("all_reduce", NBYTES)
    best = min(arms.keys() - {STOCK}, key=arms.get)
    compile_program(planner.plan(best, "all_reduce"), 0, NBYTES // 4, 4)
    seconds = time.perf_counter() - began
    right = sorted(found.racks) == sorted(truth.racks)
    return hosts, rack_count, len(tests), f"{visited:.1%}", "yes" if right else "no", f"{seconds:.2f} s"


if __name__ == "__main__":
    headings = "hosts", "racks", "probe tests", "pairs of hosts visited", "racks found", "planning"
    show("1,024 ranks, simulated", headings, [measure(128, 8), measure(1024, 32)])
