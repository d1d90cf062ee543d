"""Programs that start as a user's does: default settings, a TCPStore, and no call before their own."""

import atexit
import builtins
import faulthandler
import os
import resource
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FakeProcessGroup
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook

import dynamiccl
from dynamiccl.control import member, rendezvous
from dynamiccl.transport import bandwidth
from tests.faults.ranks import (
    before,
    count_plans,
    join,
    leftovers,
    linger,
    plans,
    rank,
    say,
    step,
    tcp_store,
    until_planned,
    until_stock,
)


def begin(seconds=600, **options):
    """Returns the world's size and the store."""
    dynamiccl.enable(summary="off", **options)
    count_plans()
    size, store = int(os.environ["WORLD_SIZE"]), tcp_store()
    dist.init_process_group("gloo", store=store, rank=rank(), world_size=size)
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=seconds))
    return size, store


def steps(count=200, **keywords):
    say("planned", [step(number, **keywords) for number in range(count)])


def listening():
    return [
        each.laddr.port for each in psutil.Process().net_connections() if each.status == psutil.CONN_LISTEN
    ]


def settles(condition):
    """For what a background thread does just after a call has returned."""
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


# Completion


def powersgd():
    begin()
    layers = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.Linear(256, 256))
    model = torch.nn.parallel.DistributedDataParallel(layers)
    state = powerSGD_hook.PowerSGDState(None, 2, start_powerSGD_iter=2)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    for _ in range(30):
        model(torch.randn(8, 256)).sum().backward()
    assert plans
    dist.barrier()


def callback_calls_from_the_first_call(**options):
    size, _ = begin(**options)

    def callback(future):
        dist.all_reduce(total := future.value()[0].clone())
        return dist.all_reduce(total, async_op=True).get_future().wait()[0]

    for _ in range(40):
        time.sleep(0.005 * rank())
        assert dist.all_reduce(torch.ones(9), async_op=True).get_future().then(callback).wait()[0] == size**3
    dist.barrier()


def wait_after_callback():
    size, _ = begin()
    for _ in range(100):
        time.sleep(0.002 * rank())  # so that rank 0 attaches its callback before the call ends
        work = dist.all_reduce(values := torch.ones(1 << 18), async_op=True)
        work.get_future().then(lambda done: (time.sleep(0.001), done.value()[0].div_(size)))
        work.wait()
        assert values[-1] == 1
    assert plans


def reused_input():
    size, _ = begin()
    whole, shard = torch.empty(size << 16), torch.empty(1 << 16)
    for _ in range(200):
        work = dist.reduce_scatter_tensor(shard, whole.fill_(1), async_op=True)
        whole.zero_()
        work.wait()
        assert (shard == size).all()
    assert plans


def bytes_view():
    begin()
    for _ in range(200):
        values = torch.full((4,), rank() + 1.0)
        dist.broadcast(values.view(torch.uint8) if rank() == 0 else values, 0)
        assert values[0] == 1
    assert plans


def own_timeout(queued, kind):
    """Rank 1 never comes. A new size ends the interval, so the calls behind it are held."""
    begin()
    until_planned()
    if rank() == 1:
        return linger()
    for number in range(queued):
        dist.all_reduce(torch.zeros(1024 << 2 * number), async_op=True)
    options = dist.AllreduceOptions()
    options.timeout = timedelta(seconds=1)
    with pytest.raises(RuntimeError) as caught:
        if kind == "barrier":
            dist.monitored_barrier(timeout=options.timeout)
        else:
            dist.group.WORLD.allreduce([torch.zeros(1024)], options).wait()
    say("error", str(caught.value))


def timeout_of_a_queued_call():
    """Gloo starts two calls at a time, so the third's timeout does not run while rank 1 is late."""
    begin(arm="ring")
    until_planned(), step()
    time.sleep(2 * rank())
    works = [dist.all_to_all_single(torch.ones(2), torch.ones(2), async_op=True) for _ in range(2)]
    options = dist.AllreduceOptions()
    options.timeout = timedelta(seconds=0.9)
    for work in *works, dist.group.WORLD.allreduce([torch.zeros(1024)], options):
        work.wait()


def timeout_in_one_group():
    """The two groups share their links, and the one that fails leaves a chunk half sent."""
    begin(shared_memory="off", arm="ring")
    other = dist.new_group()
    until_planned(), until_planned(other)
    step(numel=1 << 23, group=other), step(numel=1 << 23, group=other)
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=1), other)
    if rank() == 1:
        linger("0.timed-out")
    with pytest.raises(RuntimeError, match="timed out"):
        step(numel=1 << 23, group=other)
    say("timed-out")
    assert all(step(number, 1 << 20) for number in range(20))


def small_call_beside_a_large_one():
    """The two groups share their links."""
    join(arm="ring")
    other = dist.new_group()
    until_planned(), until_planned(other)
    step(numel=1 << 22), step(), step(group=other)
    work = dist.all_reduce(torch.ones(1 << 22), async_op=True)
    time.sleep(0.1)
    assert all(step(number, group=other) for number in range(3))
    assert not work.is_completed()
    work.wait()


def root_waits_for_its_receivers(collective):
    begin(seconds=2, arm="star")
    for number in range(20):
        if rank() == 1 and number == 15:
            return linger()
        try:
            dist.broadcast(torch.ones(4), 0) if collective == "broadcast" else dist.reduce(torch.ones(4), 1)
        except RuntimeError:
            return say("failed", number)


def exit_with_listener():
    begin()
    side = dist.new_group()
    dist.all_reduce(torch.ones(10), group=side)
    for _ in range(60):
        dist.broadcast(torch.ones(10), 0, group=side)
    if rank() == 1:
        threading.Thread(target=lambda: dist.broadcast(torch.ones(10), 0, group=side), daemon=True).start()
        time.sleep(0.3)
        sys.exit(3)
    with pytest.raises(RuntimeError):
        dist.all_reduce(torch.ones(10))


def destroys_a_group_that_it_holds():
    """Stock does not wait for the call then, and it still ends."""
    size, store = begin()
    group = dist.new_group()
    until_planned(group)
    if rank():
        store.wait(["destroyed"])
    work = dist.all_reduce(values := torch.ones(1024), group=group, async_op=True)
    dist.destroy_process_group(group)
    store.set("destroyed", "")
    work.wait()
    assert (values == size).all()
    dist.barrier()


def catches_ctrl_c():
    begin()
    # It reads other threads' states without a lock, and crashes if one is ending.
    faulthandler.register(signal.SIGINT, file=sys.stdout, all_threads=False, chain=True)
    until_planned()
    if rank() == 0:
        threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            step()
    else:
        time.sleep(1)
        step()
    until_planned()


def foreign_works():
    """Ours report completion, and a Work of unknown type that is not ours answers for itself."""

    class Theirs(dist.Work):
        def get_future(self):
            raise AssertionError("it was asked for its future")

    begin()
    until_planned()
    work = dist.all_reduce(torch.ones(1024), async_op=True)
    settles(work.is_completed)
    theirs = Theirs()
    assert not dist.Work.unbox(theirs.boxed()).is_completed()
    holder = dynamiccl.runtime.torch_api._Holder(0, 1)
    holder.work = theirs
    assert not dist.ProcessGroup.barrier(holder, dist.BarrierOptions()).is_completed()


# Start-up


def late_rank(late, call):
    """Later than members have to join, but for the fact that they have made no call."""
    rendezvous.JOIN_SECONDS = 1
    begin()
    for number in range(12):
        time.sleep(3 * (rank() == late and number == call))
        dist.broadcast(torch.ones(10), 0)
    steps()


def slow_to_join():
    """The ranks have each made a different number of calls on stock by the time that they agree."""
    before(member.Member, "_join", lambda *_: time.sleep(1.5 * (rank() == 2)))
    size, _ = begin()
    while not plans:
        calls = [(values := torch.ones(99), dist.all_reduce(values, async_op=True)) for _ in range(20)]
        for values, work in calls:
            work.wait()
            assert (values == size).all()


def busy_store():
    size, _ = begin()
    time.sleep(0.2 * (rank() == 0))
    works = [dist.all_reduce(torch.ones(10), async_op=True) for _ in range(2)]
    for work in works if rank() == 0 else ():
        work.wait()
    dist.new_group(list(range(size)))
    for work in works:
        work.wait()
    steps()


def leaves_no_port_open():
    begin()
    stocks = listening()
    dist.barrier()
    assert listening() == stocks
    until_planned()
    settles(lambda: listening() == stocks)
    dist.barrier()


# Our own failures


def changed_interface():
    begin()
    os.environ["GLOO_SOCKET_IFNAME"] = "nosuch0"
    steps()


def no_boot_id():
    def refuse(path, *_):
        if "boot_id" in str(path):
            raise FileNotFoundError(path)

    before(Path, "open", refuse)
    before(builtins, "open", refuse)
    begin()
    steps()
    say("memory", leftovers()["memory"])


def many_groups():
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    begin()
    process, groups = psutil.Process(), []

    def growth(use):
        descriptors = process.num_fds()
        for _ in range(50):
            groups.append(dist.new_group())
            use(groups[-1])
        return process.num_fds() - descriptors

    until_planned()
    memory = len(leftovers()["memory"])
    assert growth(until_planned) <= growth(lambda group: None) + 4
    assert len(leftovers()["memory"]) == memory


def observing_takes_no_memory():
    begin(mode="observe")
    steps()
    assert not leftovers()["memory"]


def frees_everything(count=200):
    """For a group that goes to stock for good within this many calls."""
    dist.barrier()  # by now the store's host has accepted every rank's clients
    process = psutil.Process()
    descriptors = process.num_fds()
    steps(count)
    settles(lambda: leftovers() == {"threads": [], "memory": []} and process.num_fds() <= descriptors)
    step()


def failing_probe(victim, call):
    def fail(*_):
        raise OSError("no luck")

    if rank() == victim:
        before(bandwidth.FlowTest, "advance", fail, call)
    begin(shared_memory="off")
    frees_everything(1000)


def refuse_threads():
    def refuse(*_):
        raise RuntimeError("can't start new thread")

    before(threading.Thread, "start", refuse)


def no_threads(victims):
    begin(seconds=5)
    if rank() in victims:
        refuse_threads()
    steps(async_op=True)
    dist.all_reduce(view := torch.ones(4, 2)[:, 0], async_op=True).wait()
    assert (view == dist.get_world_size()).all()


def no_descriptors(victim):
    begin(seconds=5)
    if rank() == victim:
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        sockets = []
        with suppress(OSError):
            while True:
                sockets.append(socket.socket())
        sockets.pop().close()
    steps()


def calls_at_exit(cold):
    """Some Pythons start no thread in an exit handler."""

    def at_exit():
        refuse_threads()
        size = dist.get_world_size()

        def callback(future):
            dist.all_reduce(future.value()[0], group=group)

        for _ in range(100):
            work = dist.all_reduce(values := torch.ones(1024), async_op=True)
            work.get_future().then(callback)
            work.wait()
            assert (values == size**2).all()
        say("ended")

    begin()
    group = dist.new_group()
    if not cold:
        until_planned(), until_planned(group)
    atexit.register(at_exit)


def other_nccl_backend():
    """As torch's `nccl2` is: named for NCCL, but of another class."""
    dynamiccl.enable()

    def create(store, rank, size, timeout):
        return FakeProcessGroup._create_internal(rank, size)

    dist.Backend.register_backend("nccl-other", create, devices=["cpu"])
    dist.init_process_group("nccl-other", store=tcp_store(), rank=rank(), world_size=2)
    for _ in range(3):
        dist.all_reduce(torch.ones(4))
    say("called")
    linger("1.called")


# The user's own bugs


def hooked(late, ranks):
    begin()
    if late:
        until_planned()
    seen = []
    if rank() in ranks:
        dist.group.WORLD.register_post_hook(7, lambda _: seen.append(True))
    if late:
        until_stock()
    earlier = len(seen)
    steps(100)
    assert len(seen) - earlier == 100 * (rank() in ranks)


def reconfigured():
    """Three ranks, and then two of them."""
    dynamiccl.enable(summary="off")
    own, store = rank(), tcp_store()
    dist.init_process_group("gloo", store=store, rank=own, world_size=3, enable_reconfigure=True)
    for size in 3, 2:
        store.set(f"{size}/{own}", dist._get_reconfigure_handle())
        handles = [store.get(f"{size}/{peer}").decode() for peer in range(3)]
        if own < size:
            dist._reconfigure(size, handles[:size]).wait()
            for _ in range(100):
                dist.all_reduce(ones := torch.ones(1000))
                assert ones.eq(size).all()


def detail():
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    begin()
    steps(50)
    with pytest.raises(RuntimeError, match="Detected mismatch between collectives"):
        step(numel=10 + rank())
