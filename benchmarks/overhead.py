"""What we add to a job: CPU for a call that goes to stock, CPU for metrics, and memory."""

import json
import sys
import threading
import time
from statistics import median

from benchmarks.harness import launch

CALLS, PAIRS = 20_000, 5


def worker(kind):
    import psutil
    import torch
    import torch.distributed as dist
    from prometheus_client import CollectorRegistry, generate_latest

    import dynamiccl

    dist.init_process_group("gloo")
    small, large = torch.ones(256), torch.ones(4 << 20)
    for tensor in small, large:
        dist.all_reduce(tensor.zero_())
    process, registry = psutil.Process(), CollectorRegistry()
    before = process.memory_info().rss
    if kind != "plain":
        dynamiccl.enable(summary=False, arm=None if kind == "memory" else "stock", registry=registry)
    if kind == "memory":
        result = []
        for call in range(1, 100_001):
            dist.all_reduce(large if call % 100 == 0 else small)
            if call % 25_000 == 0:
                result.append((process.memory_info().rss - before) / 2**20)
        began = time.process_time()
        for _ in range(100):
            generate_latest(registry)
        result = {"mebibytes": result, "scrape_seconds": (time.process_time() - began) / 100}
    else:
        for calls in 3000, CALLS:
            began = _python_seconds()
            for _ in range(calls):
                dist.all_reduce(small)
        result = (_python_seconds() - began) / CALLS
    if dist.get_rank() == 0:
        print(json.dumps(result))
    dist.destroy_process_group()


def _python_seconds():
    """Of every thread but Gloo's, whose spinning is noisy and no part of what we add."""
    return sum(
        time.clock_gettime(time.pthread_getcpuclockid(thread.ident)) for thread in threading.enumerate()
    )


def main():
    def run(kind):
        return launch(2, [sys.executable, "-m", "benchmarks.overhead", kind])

    added = [run("stock") - run("plain") for _ in range(PAIRS)]
    print(
        f"a call that goes to stock: {median(added) * 1e6:.1f} µs of CPU added "
        f"({min(added) * 1e6:.1f} to {max(added) * 1e6:.1f})"
    )
    memory = run("memory")
    print(
        "extra memory after each 25,000 calls, 16 MiB in flight:",
        *(f"{each:.1f} MiB" for each in memory["mebibytes"]),
    )
    print(f"a scrape: {memory['scrape_seconds'] * 1e3:.1f} ms of CPU")


if __name__ == "__main__":
    worker(sys.argv[1]) if sys.argv[1:] else main()
