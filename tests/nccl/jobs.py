"""Jobs that run on the stand-in for NCCL, each rank in a process of its own."""

import json
import multiprocessing
import os
import threading
import time
import weakref
from dataclasses import asdict
from datetime import timedelta
from types import SimpleNamespace

import torch
import torch.distributed as dist

import dynamiccl
from dynamiccl.constants import TUNING
from dynamiccl.nccl import plugin
from dynamiccl.runtime import operators, rounds
from dynamiccl.runtime.job import Job
from dynamiccl.runtime.nccl import gpu, timing
from tests.nccl.stand_in import STOCK_CHOICE, Event, StandIn

NUMEL = 1 << 14
FAST_SECONDS = 0.003
MOST_CALLS = 3000
BUCKET = torch.empty(NUMEL)


def launch(folder, job, size=3, **options):
    """Returns, for each rank, its choices, its events, what the job returned and what it printed."""
    (folder / f"store-{job.__name__}").unlink(missing_ok=True)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["dynamiccl.runtime.process"])
    ranks = [context.Process(target=_main, args=(folder, job, rank, size, options)) for rank in range(size)]
    for each in ranks:
        each.start()
    for each in ranks:
        each.join(60)
        each.kill()
    printed = [(folder / f"{rank}.txt").read_text() for rank in range(size)]
    assert [each.exitcode for each in ranks] == [0] * size, "\n".join(printed)
    results = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(size)]
    return [SimpleNamespace(**result, printed=text) for result, text in zip(results, printed, strict=True)]


def _main(folder, job, rank, size, options):
    os.dup2(os.open(folder / f"{rank}.txt", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    os.chdir(folder)
    for name in [name for name in os.environ if name.startswith(("NCCL_", "DYNAMICCL_"))]:
        del os.environ[name]
    os.environ.update(HOME=str(folder), GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    # So that a job of a second or two has many rounds, and can afford to try every arm.
    TUNING.interval_seconds, TUNING.round_share, TUNING.budget_initial_seconds = 0.05, 1.0, 2.0
    events, emit = [], Job.emit
    Job.emit = lambda self, event: (events.append(event), emit(self, event))
    nccl = StandIn()
    nccl.install()

    def start(enable=True):
        if enable:
            dynamiccl.enable(**options)
        else:
            operators.install(lambda group, args: None)  # the way to the stand-in
        store = dist.FileStore(str(folder / f"store-{job.__name__}"), size)
        dist.init_process_group(
            "gloo", store=store, rank=rank, world_size=size, timeout=timedelta(seconds=30)
        )

    value = job(nccl, rank, start)
    dist.destroy_process_group()
    events = [asdict(event) | {"kind": type(event).__name__} for event in events]
    (folder / f"{rank}.json").write_text(
        json.dumps({"choices": nccl.choices, "events": events, "value": value})
    )


def steps(nccl, count, within=None):
    """Each step makes one call of each kind, and the CPU stays one step ahead of the GPU."""
    ranks, previous = dist.get_process_group_ranks(within or dist.group.WORLD), Event(nccl.stream)
    for step in range(count):
        first, second = BUCKET.fill_(step), torch.full((NUMEL,), float(dist.get_rank()))
        work = dist.all_reduce(first, group=within, async_op=True)
        dist.all_reduce(second, group=within)
        work.wait()
        assert first.eq(step * len(ranks)).all() and second.eq(sum(ranks)).all()
        previous.synchronize()
        previous = Event(nccl.stream)


def steps_until(nccl, done):
    """Rounds take wall time, so no count of steps is sure to hold them. All ranks stop alike."""
    while not done(nccl.choices) and len(nccl.choices) < MOST_CALLS:
        steps(nccl, 1)


def plain(nccl, rank, start):
    start()
    steps(nccl, 40)
    return os.environ.get("NCCL_TUNER_PLUGIN")


def untouched(nccl, rank, start):
    """Returns how often we used CUDA, and the attributes of torch's Works and groups that changed."""
    owners = dist.Work, dist.ProcessGroup
    before = [dict(vars(owner)) for owner in owners]
    plain(nccl, rank, start)
    changed = [
        name
        for owner, old in zip(owners, before, strict=True)
        for name in old
        if vars(owner)[name] is not old[name]
    ]
    return nccl.cuda_calls, sorted(changed)


def passing_outputs(nccl, rank, start):
    """The GPU is far behind. Returns how many outputs outlived the job's last use of them."""
    start()
    nccl.usual_seconds, kept = 0.05, 0
    for _ in range(20):
        dist.all_reduce(values := torch.ones(NUMEL), async_op=True).wait()
        storage = weakref.ref(values.untyped_storage())
        del values
        time.sleep(0.02)  # for Gloo's thread to let go of it
        kept += storage() is not None
    return kept


def works_never_complete(nccl, rank, start):
    timing.DEADLINE_SECONDS, nccl.completes = 0.1, False
    start()
    steps_until(nccl, lambda choices: "tree/simple" in choices)


def one_gpu_behind(nccl, rank, start):
    """Rank 1's GPU cannot be read until the hosts have made all their calls, so no round can end."""
    start()
    steps(nccl, 10)
    query, timing.DEADLINE_SECONDS = Event.query, 600
    released = threading.Event()
    if rank == 1:  # to deny that an event was reached would contradict its time, and mislead the reader
        Event.query = lambda event: released.wait() and query(event)
    steps(nccl, 40)
    released.set()
    steps_until(nccl, lambda choices: set(choices[100:]) - {STOCK_CHOICE})


def one_short_of_memory(nccl, rank, start):
    nccl.free_nbytes = (1 << 30) * (1 if rank == 1 else 10)
    tries_everything(nccl, rank, start)


def one_with_a_cta_policy(nccl, rank, start):
    gpu.has_cta_policy = lambda backend: rank == 1
    return plain(nccl, rank, start)


def tree_withdrawn(nccl, rank, start):
    """NCCL offers it for the first call alone."""
    start()
    dist.all_reduce(BUCKET)
    del nccl.costs["tree/simple"]
    steps_until(nccl, lambda choices: choices.count("ring/simple") >= 4)


def settled_on(*arms):
    """Counts only the latest calls, of which a few may be looks, trials or overruns."""
    return lambda choices: sum(choice in arms for choice in choices[-40:]) >= 30


def drifting(nccl, rank, start):
    """Returns the number of calls before the change."""
    fast_tree(nccl, rank, start)
    nccl.seconds, before = {"tree/simple": 0.03, "ring/simple": FAST_SECONDS}, len(nccl.choices)
    steps_until(nccl, settled_on("ring/simple"))
    return before


def fast_tree(nccl, rank, start):
    start()
    nccl.seconds = {"tree/simple": FAST_SECONDS}
    steps_until(nccl, settled_on("tree/simple"))


def slow_tree(nccl, rank, start):
    start()
    nccl.usual_seconds, nccl.seconds = FAST_SECONDS, {"tree/simple": 0.02}
    steps_until(nccl, settled_on(STOCK_CHOICE, "ring/simple"))


def slightly_fast_tree(nccl, rank, start):
    start()
    nccl.seconds = {"tree/simple": nccl.usual_seconds / 1.12}
    steps_until(nccl, settled_on("tree/simple"))
    steps(nccl, 40)


def tries_everything(nccl, rank, start):
    """Until the arms that it may try have each had several turns."""
    start()
    steps_until(nccl, lambda choices: choices.count("ring/simple") >= 4)


def one_without_plugin(nccl, rank, start):
    if rank == 1:
        plugin.LIBRARY = plugin.LIBRARY.with_name("missing.so")
    return plain(nccl, rank, start)


def one_with_another_tuner(nccl, rank, start):
    if rank == 1:
        os.environ["NCCL_TUNER_PLUGIN"] = "theirs"
    return plain(nccl, rank, start)


def one_never_asked(nccl, rank, start):
    nccl.asks_plugin = rank != 1
    return plain(nccl, rank, start)


def one_without_tree(nccl, rank, start, then=plain):
    if rank == 1:
        del nccl.costs["tree/simple"]
    return then(nccl, rank, start)


def exploring_without_tree(nccl, rank, start):
    one_without_tree(nccl, rank, start, tries_everything)


def one_capturing(nccl, rank, start):
    start()
    steps(nccl, 5)
    if rank == 1:
        nccl.capturing = True
        for _ in range(7):
            dist.all_reduce(torch.ones(NUMEL))
        nccl.capturing = False
    steps(nccl, 40)


def mixed(nccl, rank, start):
    """Two communicators, other collectives, and calls that must be left alone."""
    start()
    nccl.usual_seconds = 0.001
    pair = dist.new_group([0, 2])
    dist.broadcast(torch.ones(4), 0)
    for _ in range(10):
        steps(nccl, 1)
        if rank != 1:
            steps(nccl, 1, within=pair)
        whole = torch.empty(3 * NUMEL)
        dist.all_gather_into_tensor(whole, torch.full((NUMEL,), float(rank)))
        assert whole[::NUMEL].tolist() == [0, 1, 2]
    pinned = len(nccl.choices)
    gpu._open_groups.depth = 1
    dist.all_reduce(torch.ones(NUMEL))
    gpu._open_groups.depth = 0
    # `dist.broadcast` would pass it on as bytes.
    dist.group.WORLD.broadcast(torch.ones(NUMEL).to(torch.float8_e4m3fn), 0).wait()
    return pinned


def stalled_rounds(nccl, rank, start):
    """No round ends until the job has made all its calls."""
    done, decide = threading.Event(), rounds.Rounds.decide
    rounds.Rounds.decide = lambda *args, **keywords: done.wait() and decide(*args, **keywords)
    plain(nccl, rank, start)
    done.set()


def one_not_enabled(nccl, rank, start):
    start(enable=rank != 1)
    steps(nccl, 5)
    time.sleep(3)
    steps(nccl, 5)


def broken_events(nccl, rank, start):
    if rank == 1:
        Event.elapsed_time = lambda *_: 1 / 0
    plain(nccl, rank, start)


def long_steps(nccl, rank, start):
    """Steps so long that every call would be timed. Returns, for each, whether the GPU ran out of work."""
    start()
    nccl.usual_seconds, idle = 0.001, []
    steps(nccl, 17)
    nccl.usual_seconds, previous = 0.1, Event(nccl.stream)
    for _ in range(20):
        dist.all_reduce(torch.ones(NUMEL))
        idle.append(previous.query())
        previous.synchronize()
        previous = Event(nccl.stream)
    return idle
