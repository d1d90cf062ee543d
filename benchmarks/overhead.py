"""What we add to a job: CPU for a call that goes to stock, CPU for a scrape, and memory."""

import json
import sys
import threading
import time
from contextlib import ExitStack
from statistics import fmean
from unittest.mock import patch

import psutil
import torch
import torch.distributed as dist
from prometheus_client import CollectorRegistry, generate_latest

import dynamiccl
from benchmarks.harness import launch
from dynamiccl.runtime import torch_api

BATCH_CALLS, PAIRS = 100, 30
STOCK_METHOD = vars(dist.ProcessGroup)["allreduce"]


def python_seconds():
    """Of every thread but Gloo's, whose spinning is noisy and no part of what we add."""
    clocks = [time.pthread_getcpuclockid(thread.ident) for thread in threading.enumerate()]
    return sum(map(time.clock_gettime, clocks))


def added_microseconds():
    """Batches alternate between passing through our method and our dispatcher key, and skipping both."""
    tensor, ours = torch.zeros(256), torch._C.DispatchKeySet(torch.DispatchKey.BackendSelect)

    def batch(skipping):
        with ExitStack() as skipped:
            if skipping:
                skipped.enter_context(torch._C._ExcludeDispatchKeyGuard(ours))
                skipped.enter_context(patch.object(dist.ProcessGroup, "allreduce", STOCK_METHOD))
            began = python_seconds()
            for _ in range(BATCH_CALLS):
                dist.all_reduce(tensor)
            return (python_seconds() - began) / BATCH_CALLS * 1e6

    for _ in range(8):
        batch(skipping=False)
    pairs = [(batch(skipping=False), batch(skipping=True)) for _ in range(PAIRS)]
    return (
        f"{fmean(a - b for a, b in pairs):.0f} µs of CPU added to stock's {fmean(b for _, b in pairs):.0f} µs"
    )


def stock_call():
    dynamiccl.enable(summary=False, arm="stock")
    return added_microseconds()


def empty_python_kernel():
    stock = torch_api.stock_of("allreduce_")
    torch_api.intercept({"allreduce_": lambda keys, *args: stock(keys, args)})
    return added_microseconds()


def memory():
    small, large = torch.zeros(256), torch.zeros(4 << 20)
    dist.all_reduce(large)
    process, registry = psutil.Process(), CollectorRegistry()
    before = process.memory_info().rss
    dynamiccl.enable(summary=False, registry=registry)
    extra = []
    for call in range(1, 100_001):
        dist.all_reduce(large if call % 100 == 0 else small)
        if call % 25_000 == 0:
            extra.append(f"{(process.memory_info().rss - before) / 2**20:.1f}")
    began = time.process_time()
    for _ in range(100):
        generate_latest(registry)
    scrape = f"a scrape takes {(time.process_time() - began) * 10:.1f} ms of CPU"
    return f"{', '.join(extra)} MiB more after each 25,000 calls, with 16 MiB in flight; {scrape}"


CASES = {case.__name__: case for case in (stock_call, empty_python_kernel, memory)}

if __name__ == "__main__" and sys.argv[1:]:
    dist.init_process_group("gloo")
    print(json.dumps(CASES[sys.argv[1]]()))
    dist.destroy_process_group()
elif __name__ == "__main__":
    for name in CASES:
        print(f"{name}: {launch(2, [sys.executable, '-m', 'benchmarks.overhead', name])}", flush=True)
