"""A seeded soak: mixed collectives on several groups, with arms switching at every round and random delays.

Every result is checked against arithmetic. It fails on a wrong result, a hang or memory growth.
"""

import argparse
import json
import multiprocessing
import os
import random
import sys
import tempfile
import time
from collections import Counter, deque
from datetime import timedelta
from functools import cache
from itertools import pairwise
from pathlib import Path
from statistics import median

import psutil
import torch
import torch.distributed as dist

import dynamiccl
from dynamiccl.bandit import Policy
from dynamiccl.constants import TUNING
from dynamiccl.plans.plan import COLLECTIVES
from dynamiccl.tuning import budget, tuner
from dynamiccl.tuning.intervals import Intervals

GROUPS = [(0, 1, 2, 3), (0, 1, 2, 3), (1, 2, 3), (0, 2)]
DTYPES = [torch.float32, torch.float32, torch.float64, torch.bfloat16, torch.int32, torch.int64]
OPS = [dist.ReduceOp.SUM, dist.ReduceOp.MAX]
NUMELS, NUMEL_WEIGHTS = [1, 200, 3000, 100_000], [30, 50, 19, 1]
MOST_IN_FLIGHT = 6
HANG_SECONDS = 120
READINGS = 100
PERIOD = 61


class Restless(Policy):
    def select(self, among):
        return int(self.rng.choice(among))

    def best(self):
        return int(self.rng.integers(len(self.ledger.estimates)))


def unsettle():
    """Offers every plan, however poor, makes exploring free, and keeps intervals short."""
    TUNING.candidates_per_family = TUNING.candidate_seconds = 100
    budget.Budget.affords = lambda *_: True
    TUNING.interval_seconds, TUNING.round_share = 0.1, 1.0
    tuner.Tuner._trial_pays = lambda *_: False


def record_arms():
    """Returns a count of the calls on each arm, and of the times that a kind of call changed its arm."""
    arms, latest, place = Counter(), {}, Intervals.place

    def counting(intervals, collective, nbytes):
        arm, *_ = placed = place(intervals, collective, nbytes)
        key = id(intervals), collective, nbytes.bit_length()
        arms.update([arm, "switches"] if latest.get(key, arm) != arm else [arm])
        latest[key] = arm
        return placed

    Intervals.place = counting
    return arms


@cache
def numbers(dtype):
    """A row for each rank. They are small, so that every order of summation is exact even in bfloat16."""
    ranks = len(GROUPS[0])
    return (torch.arange(ranks * (max(NUMELS) + PERIOD)) * torch.arange(1, ranks + 1)[:, None] % PERIOD).to(
        dtype
    )


def begin(group, size, collective, numel, dtype, op, root, salt, is_async):
    """Starts a call. Returns its Work, the tensor for its result, and what that must come to."""
    me = group.rank()
    length = numel * size if collective == "reduce_scatter" else numel
    inputs = numbers(dtype)[:size, salt % PERIOD :][:, :length]
    reduced = inputs.sum(0, dtype=dtype) if op == dist.ReduceOp.SUM else inputs.amax(0)
    mine, common = inputs[me].clone(), {"group": group, "async_op": is_async}
    if collective == "all_reduce":
        return dist.all_reduce(mine, op, **common), mine, reduced
    if collective == "broadcast":
        return dist.broadcast(mine, group_src=root, **common), mine, inputs[root]
    if collective == "reduce":
        return dist.reduce(mine, op=op, group_dst=root, **common), mine, reduced if me == root else None
    if collective == "all_gather":
        whole = torch.full(inputs.shape, -1, dtype=dtype)
        return dist.all_gather(list(whole), mine, **common), whole, inputs
    part = torch.full([numel], -1, dtype=dtype)
    return dist.reduce_scatter(part, list(mine.chunk(size)), op, **common), part, reduced.chunk(size)[me]


def check(call, work, result, expected):
    if work:
        work.wait()
    if expected is not None and not torch.equal(result, expected):
        raise AssertionError(f"a wrong result from call {call}: {result} and not {expected}")


def soak(rank, args, folder):
    torch.set_num_threads(1)
    unsettle()
    arms, timeout = record_arms(), timedelta(seconds=HANG_SECONDS)
    dynamiccl.enable(policy=f"{__name__}:Restless", shared_memory=args.shared_memory, summary="off")
    store = f"file://{folder}/store"
    dist.init_process_group("gloo", store, timeout, world_size=len(GROUPS[0]), rank=rank)
    groups = [dist.group.WORLD, *(dist.new_group(list(ranks), timeout) for ranks in GROUPS[1:])]
    shared, own = random.Random(args.seed), random.Random(f"{args.seed} {rank}")
    in_flight, memory = deque(), []
    for number in range(args.calls):
        index, collective = shared.randrange(len(GROUPS)), shared.choice(COLLECTIVES)
        size, numel = len(GROUPS[index]), shared.choices(NUMELS, NUMEL_WEIGHTS)[0] + shared.randrange(3)
        call = collective, numel, shared.choice(DTYPES), shared.choice(OPS), shared.randrange(size), number
        if own.random() < 0.01:
            time.sleep(own.expovariate(1 / 0.002))
        if rank in GROUPS[index]:
            in_flight.append((call, *begin(groups[index], size, *call, is_async=own.random() < 0.5)))
        if shared.random() < 0.002 and rank in GROUPS[index]:
            dist.barrier(groups[index])
        while len(in_flight) > own.randint(0, MOST_IN_FLIGHT):
            check(*in_flight.popleft())
        if number % max(1, args.calls // READINGS) == 0:
            memory.append(psutil.Process().memory_info().rss)
            if rank == 0 and len(memory) % 10 == 0:
                print(f"{number} calls", flush=True)
    for each in in_flight:
        check(*each)
    dist.destroy_process_group()
    Path(folder, f"{rank}.json").write_text(json.dumps({"arms": arms, "memory": memory}))


def run_ranks(args):
    with tempfile.TemporaryDirectory() as folder:
        context = multiprocessing.get_context("fork")
        processes = [context.Process(target=soak, args=(rank, args, folder)) for rank in GROUPS[0]]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
        if any(codes := [process.exitcode for process in processes]):
            sys.exit(f"the ranks ended with {codes}")
        return [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in GROUPS[0]]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=1_000_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shared-memory", choices=["on", "off"], default="on")
    parser.add_argument("--most-growth-mib", type=float, default=16, help="from the third fifth to the last")
    args = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    results = run_ranks(args)

    arms = Counter(results[2]["arms"])  # the rank that is in every group
    switches, planned = arms.pop("switches", 0), arms.total() - arms["stock"]
    print(f"{args.calls} calls, all correct: {planned} on plans, {switches} changes of arm")
    print(", ".join(f"{arm} {calls}" for arm, calls in arms.most_common()))
    growths = []
    for rank, result in enumerate(results):
        edges = [len(result["memory"]) * fifth // 5 for fifth in range(6)]
        fifths = [median(result["memory"][start:stop]) / 2**20 for start, stop in pairwise(edges)]
        growths.append(fifths[4] - fifths[2])
        print(f"rank {rank}, resident MiB in each fifth: {' '.join(f'{each:.1f}' for each in fifths)}")
    if max(growths) > args.most_growth_mib:
        sys.exit(f"memory grew by {max(growths):.1f} MiB")
    if planned < args.calls / 4 or switches < args.calls / 20:
        sys.exit("too few calls ran on plans, or changed arm, for this to be a test")


if __name__ == "__main__":
    main()
