"""Measures `dynamiccl report` on a large log, and what the observers cost a job."""

import argparse
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import count, islice
from pathlib import Path

from prometheus_client import CollectorRegistry, generate_latest

from dynamiccl.network.topology import Topology
from dynamiccl.observe import Observers
from dynamiccl.options import Options
from dynamiccl.tuning.events import Changed, Event, Measured, Probed, Started, Switched, Waits

RANKS, SIZES = 8, (2**12, 2**16, 2**20, 2**23)
ARMS = ("stock", "hier:256k", "hier:64k", "ring:1m")
ROUNDS_PER_SECOND, SCRAPE_SECONDS = 20, 5


def events(round_seconds: float) -> Iterator[Event]:
    """An endless job, with four sizes in each round."""
    rng, hosts = random.Random(0), tuple(f"node{i}" for i in range(RANKS))
    yield Started(0, "world", tuple(range(RANKS)), hosts, "simulated", "tune", "adaptive")
    racks = (0, 1) * (RANKS // 2)
    yield Probed(
        0,
        "world",
        Topology.of_racks(tuple(range(RANKS)), racks, hosts, (5e8,) * RANKS, (3e7, 3e7)),
        0.5,
        2**24,
    )
    for step in count(1):
        now, arm = step * round_seconds, ARMS[1 + step // 100 % 3]
        for size in SIZES:
            rates = {name: rng.uniform(0.9, 1.1) * (9e6 if name == "stock" else 2.8e7) for name in ARMS}
            durations = (size / rates[arm],) * 2
            yield Measured(
                now, "world", "all_reduce", size, arm, 2, 2 * size, durations, False, 0, arm, rates, 0
            )
        yield Waits.of(now, "world", round_seconds, tuple(rng.random() / 100 for _ in hosts))
        if step % 100 == 0:
            yield Changed(now, "world", "all_reduce", SIZES[-1], arm, 2.8e7, 2e7)
            yield Switched(now, "world", "all_reduce", SIZES[-1], ARMS[0], arm)


def report(records: int, directory: Path) -> bool:
    # A round a second gives a record for each event, as long as the writer keeps up.
    observers = Observers(Options(log=str(directory)))
    for number, event in enumerate(islice(events(1.0), records)):
        observers(event)
        if number % 2000 == 0:
            time.sleep(0.05)
    observers.close()
    (log,) = directory.glob("*.jsonl")
    with log.open() as file:
        lines = sum(1 for _ in file)
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "dynamiccl", "report", directory], check=True, capture_output=True)
    seconds = time.perf_counter() - start
    peak_nbytes = 1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    print(f"report: {lines:,} records, {log.stat().st_size / 1e6:.0f} MB on disk")
    print(f"  {seconds:.1f} s (target 10 s), {peak_nbytes / 1e6:.0f} MB of memory (target 1000 MB)")
    return lines >= records and seconds < 10 and peak_nbytes < 1e9


def overhead(directory: Path) -> bool:
    registry = CollectorRegistry()
    observers = Observers(Options(log=str(directory)), registry=registry)
    batch = list(islice(events(1 / ROUNDS_PER_SECOND), 50_000))
    start = time.process_time()
    for event in batch:
        observers(event)
    observers.close()
    event_seconds = time.process_time() - start
    start = time.process_time()
    for _ in range(50):
        generate_latest(registry)
    scrape_seconds = (time.process_time() - start) / 50
    share = event_seconds / batch[-1].time + scrape_seconds / SCRAPE_SECONDS
    print(f"observers, at {ROUNDS_PER_SECOND} rounds a second and a scrape every {SCRAPE_SECONDS} s:")
    print(f"  {1e6 * event_seconds / len(batch):.1f} µs an event, {1e3 * scrape_seconds:.1f} ms a scrape")
    print(f"  {share:.2%} of a core (target 1%)")
    return share < 0.01


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=1_000_000)
    records = parser.parse_args().records
    with tempfile.TemporaryDirectory() as scratch:
        met = [report(records, Path(scratch, "large")), overhead(Path(scratch, "live"))]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
