"""One rank of `dynamiccl bench`: times a collective on stock, then tuned."""

import json
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from statistics import median
from time import perf_counter

import torch
import torch.distributed as dist
from prometheus_client import CollectorRegistry
from rich import box
from rich.console import Console
from rich.table import Table

from dynamiccl import runtime
from dynamiccl.errors import InputError
from dynamiccl.options import Options
from dynamiccl.plans.plan import SHARDED
from dynamiccl.plans.stock import STOCK
from dynamiccl.tuning.intervals import size_class
from dynamiccl.units import rate_text, size_text, time_text

BATCHES = 7
LEAST_SETTLING_CALLS = 12


def run(options: Options, collective: str, sizes: list[int], seconds: float, as_json: bool) -> None:
    dist.init_process_group("gloo")
    ranks = dist.get_world_size()
    if ranks < 2:
        raise InputError("a benchmark needs two ranks or more: add --nproc-per-node or --nnodes")
    unit = 4 * (ranks if collective in SHARDED else 1)
    sizes = [max(1, nbytes // unit) * unit for nbytes in sizes]
    # Stock goes first, while nothing intercepts it.
    stock = [time_calls(caller(collective, nbytes), seconds, 2, 0.0) for nbytes in sizes]
    registry = CollectorRegistry()
    runtime.enable(registry=registry, **asdict(options) | {"summary": "off"})
    bus_factor = {"all_reduce": 2 * (ranks - 1) / ranks, "broadcast": 1, "reduce": 1}.get(
        collective, 1 - 1 / ranks
    )
    rows = []
    for nbytes, stock_seconds in zip(sizes, stock, strict=True):
        tuned_seconds = time_calls(caller(collective, nbytes), seconds, LEAST_SETTLING_CALLS, seconds)
        rows.append(
            {
                "collective": collective,
                "ranks": ranks,
                "nbytes": nbytes,
                "speedup": stock_seconds / tuned_seconds,
            }
            | {"arm": _arm_in_use(registry, nbytes)}
            | {
                name: {
                    "seconds": each,
                    "algorithm_rate": nbytes / each,
                    "bus_rate": bus_factor * nbytes / each,
                }
                for name, each in (("stock", stock_seconds), ("tuned", tuned_seconds))
            }
        )
    if dist.get_rank() == 0:
        print(json.dumps(rows)) if as_json else _print(rows)
    dist.destroy_process_group()


def caller(collective: str, nbytes: int) -> Callable[[], object]:
    # Random bits, which nothing on the way can compress. Repeated sums in place would end in zeros.
    bits = partial(
        torch.randint,
        -(2**31),
        2**31,
        dtype=torch.int32,
        generator=torch.Generator().manual_seed(dist.get_rank()),
    )
    whole = bits((nbytes // 4,))
    part = bits((len(whole) // dist.get_world_size() if collective in SHARDED else 0,))
    # torch 2.13 renamed these, and warns of the old names.
    gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
    scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
    return {
        "all_reduce": lambda: dist.all_reduce(whole, dist.ReduceOp.MAX),
        "all_gather": lambda: gather(whole, part),
        "reduce_scatter": lambda: scatter(part, whole),
        "broadcast": lambda: dist.broadcast(whole, 0),
        "reduce": lambda: dist.reduce(whole, 0, dist.ReduceOp.MAX),
    }[collective]


def time_calls(
    call: Callable[[], object], seconds: float, settling_calls: int, settling_seconds: float
) -> float:
    """Seconds for a call, on the slowest rank: the median of several batches, after it has settled."""

    def batch(calls: int) -> float:
        dist.barrier()
        began = perf_counter()
        for _ in range(calls):
            call()
        each = [torch.zeros(1, dtype=torch.float64) for _ in range(dist.get_world_size())]
        own = torch.tensor([(perf_counter() - began) / calls], dtype=torch.float64)
        # Gather and scatter are not tuned, so this is no part of what the tuner sees.
        dist.gather(own, each if dist.get_rank() == 0 else None, 0)
        dist.scatter(own, [torch.stack(each).amax(0)] * len(each) if dist.get_rank() == 0 else None, 0)
        return own.item()

    calls, made, spent_seconds = 1, 0, 0.0
    while made < settling_calls or spent_seconds < settling_seconds:
        call_seconds = batch(calls)
        made, spent_seconds = made + calls, spent_seconds + calls * call_seconds
        calls = max(1, round(seconds / BATCHES / call_seconds))
    return median(batch(calls) for _ in range(BATCHES))


def _arm_in_use(registry: CollectorRegistry, nbytes: int) -> str:
    samples = [sample for metric in registry.collect() for sample in metric.samples]
    current = {
        each.labels["size"]: each.labels["arm"] for each in samples if each.name == "dynamiccl_arm_current"
    }
    return current.get(str(size_class(nbytes)), STOCK)


def _print(rows: list[dict]) -> None:
    table = Table(
        "size", "arm", box=box.SIMPLE_HEAD, title=f"{rows[0]['collective']}, {rows[0]['ranks']} ranks"
    )
    for heading in "time", "algorithm bandwidth", "bus bandwidth", "speed-up":
        table.add_column(heading, justify="right")
    for row in rows:
        for name in "stock", "tuned":
            each, tuned = row[name], name == "tuned"
            table.add_row(
                "" if tuned else size_text(row["nbytes"]),
                f"tuned: {row['arm']}" if tuned else name,
                time_text(each["seconds"]),
                rate_text(each["algorithm_rate"]),
                rate_text(each["bus_rate"]),
                f"{row['speedup']:.2f}x" if tuned else "",
            )
    Console(markup=False, emoji=False).print(table)
