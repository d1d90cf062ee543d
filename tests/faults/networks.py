"""What the ranks run in test_networks.py and test_built_by_hand.py."""

import gc
import math
import os
import threading
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist

import dynamiccl
from dynamiccl.transport.links import SocketLink
from dynamiccl.transport.transfers import Transfers
from tests.faults.cold import leftovers, settles
from tests.faults.ranks import before, count_plans, handicap_stock, join, plans, rank, say, step


def buckets(number, numels):
    """Calls in flight together, on values that differ from element to element. All are checked."""
    size, bases = dist.get_world_size(), [torch.arange(numel) + number for numel in numels]
    tensors = [base * (rank() + 1) for base in bases]
    for work in [dist.all_reduce(tensor, async_op=True) for tensor in tensors]:
        work.wait()
    for base, tensor in zip(bases, tensors, strict=True):
        assert torch.equal(tensor, base * (size * (size + 1) // 2)), "a wrong result"


def trains(steps, numels, **options):
    """Says which plans ran, how many of them at once, and the bytes that each interface sent."""
    running, most, used, moves = set(), [0], set(), Transfers.steps

    def counted(transfers, *arguments):
        running.add(transfers)
        most[0] = max(most[0], len(running))
        yield from moves(transfers, *arguments)
        running.remove(transfers)

    Transfers.steps = counted
    before(SocketLink, "send", lambda link, *_: used.add(link))
    join(**options)
    for number in range(steps):
        buckets(number, numels)
        if plans and number >= 3:
            say("planned")
    counters = psutil.net_io_counters(pernic=True)
    say(
        "ran",
        {
            "plans": plans,
            "at_once": most[0],
            "connections": len(used),
            "adapted": [link._loss_check_time == math.inf for link in used],
            "sent": {name: each.bytes_sent for name, each in counters.items()},
        },
    )


def counts_descriptors():
    peers = set()
    before(Transfers, "__init__", lambda _, program, links, stream: peers.update(links))
    join()
    process = psutil.Process()
    descriptors, nbytes = process.num_fds(), process.memory_info().rss
    while plans.total() < 4:
        step(numel=1 << 18)
    dist.barrier()
    descriptors, nbytes = process.num_fds() - descriptors, process.memory_info().rss - nbytes
    say("grew", {"peers": len(peers), "descriptors": descriptors, "nbytes": nbytes})
    dist.barrier()


def build(store, name, own=None, size=None):
    """As torchft and vLLM do."""
    own, size = rank() if own is None else own, size or int(os.environ["WORLD_SIZE"])
    group = dist.ProcessGroup(store, own, size)
    backend = dist.ProcessGroupGloo(dist.PrefixStore(name, store), own, size, timedelta(seconds=60))
    group._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
    group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, backend)
    return group


def add(group, value):
    """Returns whether it ran as a plan."""
    planned, tensor = plans.total(), torch.full([1024], float(value + group.rank()))
    group.allreduce([tensor]).wait()
    assert (tensor == value * group.size() + sum(range(group.size()))).all(), "a wrong result"
    return plans.total() > planned


def enable(**options):
    dynamiccl.enable(**options)
    handicap_stock()
    count_plans()


def two_by_hand(with_default):
    """Their calls are alike, and their ranks are not the default group's."""
    handicap_stock()
    join(summary="on") if with_default else enable()
    store, size = dist.FileStore("by-hand", -1), int(os.environ["WORLD_SIZE"])
    groups = build(store, "a"), build(store, "b", size - 1 - rank()), build(store, "c")
    say(
        "planned", [[add(group, 100 * number) for number, group in enumerate(groups)] for _ in range(40)][-5:]
    )
    assert not with_default or any(step() for _ in range(40))


def rebuilds(how):
    enable(summary="off")
    store = dist.FileStore("by-hand", -1)
    for name in "abc":
        group = build(store, name)
        assert sum(add(group, 1) for _ in range(40))
        group.barrier().wait()
        if how == "abort":
            group.abort()
        del group
        gc.collect()
        settles(lambda: leftovers() == {"threads": [], "memory": []})


def ranks_are_threads():
    enable()
    store, done = dist.HashStore(), []

    def run(own):
        group = build(store, "a", own, 3)
        done.append(sum(add(group, number) for number in range(40)))

    threads = [threading.Thread(target=run, args=[own]) for own in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert done == [0] * 3


def built_too_early():
    group = build(dist.FileStore("by-hand", -1), "a")
    enable()
    assert not any(add(group, number) for number in range(10))
