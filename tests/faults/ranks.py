"""What each rank of a test's job runs. A rank's working directory is its job's folder."""

import atexit
import gc
import json
import os
import resource
import signal
import socket
import threading
import time
from collections import Counter
from datetime import timedelta
from itertools import count
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist

import dynamiccl
from dynamiccl.bandit import Policy
from dynamiccl.control import linker, member, rendezvous
from dynamiccl.observe import log
from dynamiccl.runtime import operators, warm_start
from dynamiccl.runtime.gloo import backend, plan_run
from dynamiccl.runtime.job import Job
from dynamiccl.transport import bandwidth, links, memory, mesh, sockets
from dynamiccl.tuning.events import Measured

plans = Counter()
"""How many calls this rank has run on each plan."""


def rank():
    return int(os.environ["RANK"])


def say(name, value=True):
    Path(f"{rank()}.draft").write_text(json.dumps(value))
    Path(f"{rank()}.draft").rename(f"{rank()}.{name}")


def linger(name="go"):
    """Stays alive, so that no peer is rescued by this rank's exit."""
    while not Path(name).exists():
        time.sleep(0.02)


def before(owner, name, action, call=None):
    """Runs `action` with the arguments of each call of a function, or only of its nth."""
    original, calls = getattr(owner, name), count(1)

    def wrapper(*args, **keywords):
        if call in (None, next(calls)):
            action(*args)
        return original(*args, **keywords)

    setattr(owner, name, wrapper)


def count_plans():
    before(plan_run.PlanRun, "__init__", lambda _, __, arm, *___: plans.update([arm]))


def join(seconds=600, enabled=True, store=None, **options):
    if enabled:
        dynamiccl.enable(**{"summary": "off", **options})
    count_plans()
    size = int(os.environ["WORLD_SIZE"])
    store = store or dist.FileStore("store", -1)
    dist.init_process_group("gloo", store=store, rank=rank(), world_size=size)
    dist.barrier()
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=seconds))


def handicap_stock():
    """So that a plan is the best arm on any machine."""
    before(operators.Operator, "work", lambda *_: time.sleep(0.02))


def step(number=0, numel=1024, group=None, async_op=False):
    """One all-reduce, checked. Returns whether it ran as a plan."""
    members, planned = dist.get_process_group_ranks(group or dist.group.WORLD), plans.total()
    tensor = torch.full([numel], float(number % 1000 + rank()))
    if work := dist.all_reduce(tensor, group=group, async_op=async_op):
        work.wait()
    assert (tensor == number % 1000 * len(members) + sum(members)).all(), "a wrong result"
    return plans.total() > planned


def until_planned(group=None):
    while not step(group=group):
        pass


def until_stock(group=None):
    quiet = 0
    while quiet < 40:  # more than the timed calls, which may be exploring
        quiet = 0 if step(group=group) else quiet + 1


def until_error(**keywords):
    try:
        for number in count():
            began = time.monotonic()
            step(number, **keywords)
    except RuntimeError as error:
        say("error", {"text": str(error), "began": began, "raised": time.monotonic()})
    linger()


def train(steps=200, numel=1024, **options):
    join(**options)
    say("planned", [step(number, numel) for number in range(steps)])
    say("plans", plans)
    dist.destroy_process_group()


# A rank is lost


def struck(victim, moment, async_op=False, arm="ring", **options):
    """The victim stops itself at this moment, and the test does the rest."""

    def stop(*_):
        say("stopped")
        os.kill(os.getpid(), signal.SIGSTOP)

    moments = {
        "memory plan": (memory.MemoryLink, "send", 21),
        "tcp plan": (links.SocketLink, "send", 21),
        "probe": (bandwidth.FlowTest, "advance", 2),
        "round": (backend.GlooBackend, "status", 4),
        "connecting": (mesh.Mesh, "connect", 1),
        "joining": (member.Member, "_join", 1),
    }
    if rank() == victim:
        owner, name, call = moments[moment]
        before(owner, name, stop, call)
    join(arm=arm, shared_memory="off" if moment in ("tcp plan", "probe") else "on", **options)
    until_error(numel=1 << 18, async_op=async_op)


def mismatched_call(numel, odd=1, **options):
    handicap_stock()
    join(**options)
    until_planned()
    until_error(numel=numel if rank() == odd else 1024)


def odd_one_out(odd, version=None, **options):
    if rank() == odd and version:
        member.__version__ = version
    train(**options if rank() == odd else {})


# Back to stock


class Failing(Policy):
    def select(self, among):
        return self.best() if self.best() in among else among[0]

    def update(self, arm, reward):
        if Path("fail").exists() and (part := Path("fail").read_text()) in ("policy", "exit"):
            raise (SystemExit if part == "exit" else ValueError)("no luck")


def failing_part(part):
    def fail(*_):
        if Path("fail").exists():
            raise ValueError("no luck")

    if part == "log":
        before(log, "_write", fail)
    if part == "exporter":
        from dynamiccl.observe.tally import Tally

        before(Tally, "add", fail)
    handicap_stock()
    join(policy=f"{__name__}:Failing", log="log", metrics_textfile="metrics.prom")
    pair = dist.new_group([1, 2])
    until_planned()
    if rank():
        until_planned(pair)
    dist.barrier()
    if rank() == 0:
        Path("draft").write_text(part)
        Path("draft").rename("fail")
    until_stock()
    if rank():
        until_stock(pair)
    assert not any(step(number) for number in range(10))


def failing_exporter_on_one_rank():
    class Registry:
        def register(self, _):
            raise ValueError("no luck")

    join(arm="ring", registry=Registry() if rank() == 2 else None)
    assert not any(step(number) for number in range(100))


def stop_file(seer):
    """Only one rank's host has the file."""
    join(arm="ring", stop_file="dynamiccl.stop" if rank() == seer else "x" * 300)
    for _ in range(2):
        until_planned()
        if rank() == seer:
            Path("dynamiccl.stop").touch()
        until_stock()
        if rank() == seer:
            Path("dynamiccl.stop").unlink()
    until_planned()


def unreachable():
    def refuse(*_):
        raise ConnectionRefusedError

    rendezvous.JOIN_SECONDS = 1
    if rank() == 2:
        sockets.connect = refuse
    train(arm="ring")


def tcp_store():
    """Rank 0 holds it."""
    if rank():
        linger("0.port")
        return dist.TCPStore("127.0.0.1", int(Path("0.port").read_text()))
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    say("port", store.port)
    return store


def store_leaves():
    """Rank 0 leaves before the others first use their own group."""
    join(arm="ring", store=tcp_store())
    pair = dist.new_group([1, 2])
    dist.barrier()
    if rank():
        linger()
        for number in range(20):
            step(number, group=pair)


# Ways to end


def leftovers():
    process = psutil.Process()
    return {
        "threads": [thread.name for thread in threading.enumerate() if thread.name.startswith("dynamiccl")],
        "memory": [
            each.path for each in process.memory_maps() if "memfd:" in each.path or "/shm/" in each.path
        ],
    }


def ends(how, steps=50):
    atexit.register(lambda: say("leftovers", leftovers()))  # the first in, so the last to run
    join(arm="ring", log="log")
    for number in range(steps):
        step(number, async_op=number % 2 == 1)
    say("running", leftovers())
    if how == "signal":
        for number in count():
            step(number, async_op=number % 2 == 1)
    if how == "unwaited":
        for _ in range(20):
            dist.all_reduce(torch.ones(1 << 18), async_op=True)
    if how == "os._exit":
        os._exit(0)


def crashes_with_calls_in_flight(arm, peer_seconds):
    join(arm=arm)
    for number in range(5):
        step(number)
    if rank() == 0:
        for _ in range(20):
            dist.all_reduce(torch.ones(1024), async_op=True)
        atexit.register(say, "exiting")
        raise ValueError("a bug in the script")
    linger("0.exiting")
    time.sleep(peer_seconds)


def root_runs_ahead(root, leave, **options):
    join(arm="star", **options)
    for number in range(400):
        if number < 10:
            step(number)
        if rank() != root and number in (200, 390):
            time.sleep(1.5 if number == 390 else 0.3)  # longer than a closing rank waits for a round
        tensor = torch.full([256], float(number if rank() == root else -1))
        dist.broadcast(tensor, root)
        assert (tensor == number).all()
    assert plans.total() > 300
    os._exit(0) if leave == "os._exit" else dist.destroy_process_group()


def forks_then_dies():
    class Endless(torch.utils.data.IterableDataset):
        def __iter__(self):
            yield 0
            time.sleep(600)

    join(arm="ring")
    until_planned()
    batches = iter(torch.utils.data.DataLoader(Endless(), num_workers=1, multiprocessing_context="fork"))
    next(batches)
    assert step()
    if rank() == 1:
        say("workers", [child.pid for child in psutil.Process().children()])
        os.kill(os.getpid(), signal.SIGKILL)
    until_error()


def handles_signal(arm):
    """Rank 0's signal comes while it waits in a call. As under stock, the handler's call comes second."""

    def handler(*_):
        step(7, numel=1000)
        handled.append(True)

    handled = []
    join(arm=arm, seconds=30)
    signal.signal(signal.SIGUSR1, handler)
    say("pid", os.getpid())
    linger("0.pid")
    for number in range(12):
        if rank() == 1:
            linger(f"0.calling{number}")
            time.sleep(0.1)
            os.kill(int(Path("0.pid").read_text()), signal.SIGUSR1)
            time.sleep(0.02)
        else:
            say(f"calling{number}")
        step(number)
        if rank() == 1:
            signal.raise_signal(signal.SIGUSR1)
    assert len(handled) == 12


def recreates(whole):
    def usage():
        process = psutil.Process()
        counts = {"all_threads": process.num_threads(), "descriptors": process.num_fds()}
        gc.collect()
        return {**counts, "rss": process.memory_info().rss, "objects": len(gc.get_objects())}

    gc.disable()  # sockets must close with their group, and not at some later collection
    join(arm="ring")
    for number in range(40 if whole else 200):
        if whole:
            dist.destroy_process_group()
            dist.init_process_group(
                "gloo", store=dist.FileStore(f"store{number}", -1), rank=rank(), world_size=2
            )
        group = None if whole else dist.new_group()
        # Every third is destroyed while its first rounds are still under way.
        until_planned(group) if number % 3 else step(group=group)
        if not whole:
            dist.destroy_process_group(group)
        del group
        if number % 10 == 1:
            gc.collect()  # or the heap would grow with garbage that any real job collects
        if number in (10, 37 if whole else 199):
            say("early" if number == 10 else "late", usage())


# A hostile machine


def cannot_share_memory():
    if rank() == 2:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, 1 << 16))
    sockets.CONNECT_SECONDS = 600
    train(arm="ring")


def meets_strangers():
    """Before the ranks come to each listener of ours, others do."""
    listen, strangers = sockets.listen, []

    def listen_and_knock(interface):
        listener = listen(interface)
        hellos = [b"GET / HTTP/1.1\r\n" * 20, b"x", b"0" * 32 + b"c" + b"0" * 36, *[b""] * 300]
        for hello in hellos:
            strangers.append(socket.create_connection(listener.getsockname()))
            strangers[-1].sendall(hello)
        socket.create_connection(listener.getsockname()).close()
        return listener

    sockets.listen = listen_and_knock
    train(arm="ring")
    assert strangers or rank()  # a rank that only calls others never listens
    for stranger in strangers:
        with pytest.raises(ConnectionError):
            if not stranger.recv(1):
                raise ConnectionError


# What is measured


def slow_to_start(part):
    """Compiling, or the first chunk on a link, takes a second on one rank."""
    if rank() == 1:
        owner, name = (plan_run, "compile_program") if part == "compile" else (memory.MemoryLink, "send")
        before(owner, name, lambda *_: time.sleep(1), call=2 if part == "compile" else 1)
    events = []
    before(Job, "emit", lambda _, event: events.append(event))
    join(arm="ring")
    for number in range(100):
        step(number, numel=1000 + (number > 10))  # a new length is compiled anew, on warm links
    dist.destroy_process_group()
    planned = [event for event in events if isinstance(event, Measured) and event.arm == "ring"]
    say("durations", [seconds for event in planned for seconds in event.durations])


def pairs_probe():
    """Two groups with no rank in common. Each first rank says when it probed."""
    probe = linker.Linker.probe

    def slow_probe(self, **options):
        began = time.monotonic()
        time.sleep(0.3)
        found = probe(self, **options)
        say("probed", [began, time.monotonic()])
        return found

    linker.Linker.probe = slow_probe
    handicap_stock()
    join(shared_memory="off")
    until_planned([dist.new_group([0, 2]), dist.new_group([1, 3])][rank() % 2])
    dist.barrier()


def debugs():
    before(memory.Outbox, "__init__", lambda *_: os.close(-1))
    handicap_stock()
    join(debug="on")
    until_planned()


# Profiles


def profiled(path, steps=30, handicap=True, numel=1 << 16, **options):
    """The other ranks' path leads nowhere."""
    if handicap:
        handicap_stock()
    probes, arms = [], []
    before(linker.Linker, "probe", lambda *_: probes.append(True))
    join(profile=path if rank() == 0 else "/nowhere/profile.json", **options)
    for number in range(steps):
        old = plans.copy()
        step(number, numel)
        arms.append(next(iter(plans - old), "stock"))
    say("ran", {"arms": arms, "probes": len(probes)})
    dist.destroy_process_group()


def saves_as_it_goes(path):
    warm_start.FIRST_SAVE_SECONDS = 0.1
    join(profile=path)
    until_error()


if __name__ == "__main__":  # under torchrun, which restarts it
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    count_plans()
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    # Gloo would otherwise read the addresses that the last attempt left in torchrun's store.
    dist.init_process_group("gloo", store=dist.PrefixStore(str(attempt), store), rank=rank(), world_size=2)
    until_planned()
    say(f"attempt{attempt}")
    dist.barrier()
    if attempt == 0 and rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    step()
