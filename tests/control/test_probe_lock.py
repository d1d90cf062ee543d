import math
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from dynamiccl.constants import TUNING
from dynamiccl.control import probe_lock
from dynamiccl.control.probe_lock import ProbeLock
from dynamiccl.control.rendezvous import Directory
from dynamiccl.transport.threads import Pool


@pytest.fixture
def new_lock(monkeypatch):
    monkeypatch.setattr(probe_lock, "STORE_SECONDS", 60)
    pool = Pool(pytest.fail)
    yield lambda store: ProbeLock(Directory(store), pool)
    pool.close()


@pytest.fixture(params=["tcp", "file", "hash"])
def store(request, tmp_path):
    if request.param == "tcp":
        return dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    return dist.FileStore(str(tmp_path / "store"), -1) if request.param == "file" else dist.HashStore()


def test_one_group_holds_it_at_a_time(new_lock, store):
    inside = []

    def probe(lock):
        with lock.held(math.inf) as held:
            inside.append(lock)
            threading.Event().wait(0.02)
            return held, inside.pop() is lock and not inside

    with ThreadPoolExecutor(4) as threads:
        assert set(threads.map(probe, [new_lock(store.clone()) for _ in range(4)])) == {(True, True)}


def test_one_that_gives_up_leaves_it_with_its_holder(new_lock, store):
    with new_lock(store).held(0) as first:
        for _ in range(2):
            with new_lock(store).held(0) as second:
                assert (first, second) == (True, False)


def test_a_dead_holders_lock_lapses(new_lock, store, monkeypatch):
    monkeypatch.setattr(TUNING, "probe_lease_seconds", 0.05)
    with new_lock(store).held(0), new_lock(store).held(60) as held:
        assert held


def test_a_store_that_is_gone_or_silent_holds_up_no_probe(new_lock, monkeypatch):
    class Silent:
        def compare_set(self, *_):
            return done.wait() and b""

    done = threading.Event()
    monkeypatch.setattr(probe_lock, "STORE_SECONDS", 0.01)
    with new_lock(None).held(math.inf) as first, new_lock(Silent()).held(math.inf) as second:
        assert first and second
    done.set()
