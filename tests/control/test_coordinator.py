"""Joining, requests and probes, as a launcher could use them before any group exists."""

import logging
import threading

import numpy as np
import pytest

from dynamiccl.control import rendezvous
from dynamiccl.control.coordinator import EndedError
from dynamiccl.control.link_server import LinkServer
from dynamiccl.control.linker import Linker
from dynamiccl.control.messages import Sendable


class Multiply(Sendable):
    factor: int


class Server:
    def __init__(self, before=lambda: None):
        self.before, self.interrupted = before, threading.Event()

    def serve(self, member, request):
        self.before()
        return member.members.rank * request.factor

    def interrupt(self):
        self.interrupted.set()

    def close(self):
        pass


def test_members_serve_their_requests_at_the_same_time(join):
    barrier = threading.Barrier(3, timeout=60)
    assert join([Server(barrier.wait) for _ in range(3)])[0].coordinator.ask_all(Multiply(5)) == [0, 5, 10]


def test_an_answer_that_comes_late_is_not_taken_for_the_next(join):
    go = threading.Event()
    coordinator = join([Server(), Server(go.wait)])[0].coordinator
    assert coordinator.ask({1: Multiply(2)}, seconds=0.01) == {}
    go.set()
    assert [coordinator.ask({1: Multiply(factor)}) for factor in (3, 4)] == [{1: 3}, {1: 4}]


def test_a_clock_offset_is_within_half_the_round_trip(join):
    coordinator = join([Server(), Server()])[0].coordinator
    coordinator.ask_all(Multiply(1))
    coordinator.read_clocks([1])
    coordinator.ask_all(Multiply(1))
    assert abs(coordinator.clocks.offsets[1]) < coordinator.clocks.round_trips[1] / 2


def test_a_failed_request_stops_everyone_with_one_warning_and_its_traceback(join, caplog):
    servers = [Server(), Server(lambda: 1 / 0), Server()]
    with caplog.at_level(logging.DEBUG, "dynamiccl"), pytest.raises(EndedError):
        join(servers)[0].coordinator.ask_all(Multiply(1))
    assert all(server.interrupted.wait(60) for server in servers)
    [warning] = [record for record in caplog.records if record.levelno == logging.WARNING]
    assert "ZeroDivisionError on rank 1" in warning.message
    assert "in <lambda>" in caplog.text


def test_a_member_that_goes_ends_the_request_that_waits_for_it(join):
    members = join([Server(), Server()])
    members[0].coordinator.ask_all(Multiply(1))
    members[1].close()
    with pytest.raises(EndedError):
        members[0].coordinator.ask_all(Multiply(1))


def test_members_stop_when_their_coordinator_goes(join):
    members = join(servers := [Server(), Server()])
    members[0].coordinator.ask_all(Multiply(1))
    members[0].close()
    assert servers[1].interrupted.wait(60)


def test_settings_must_agree(join, caplog):
    with pytest.raises(EndedError):
        join([Server(), Server()], lambda rank: {"alpha": rank})[0].coordinator.ask_all(Multiply(1))
    assert "rank 1 has 1 as dynamiccl's alpha, but rank 0 has 0" in caplog.text


def test_a_member_that_never_finds_the_coordinator_is_not_waited_for(join, monkeypatch):
    monkeypatch.setattr(rendezvous, "JOIN_SECONDS", 0)
    monkeypatch.setattr(rendezvous.Rendezvous, "search", lambda *_: None)
    first = join([Server(), Server()])[0]
    first.expect_peers()
    with pytest.raises(EndedError):
        first.coordinator.ask_all(Multiply(1))


@pytest.mark.parametrize(("shared_memory", "hosts"), [(False, (0, 1, 2)), (True, (0, 0, 0))])
def test_members_link_and_probe(join, shared_memory, hosts):
    servers = [LinkServer(shared_memory) for _ in range(3)]
    linker = Linker(join(servers)[0].coordinator)
    topology, _, nbytes = linker.probe()
    assert (topology.host_of_rank, nbytes > 0) == (hosts, not shared_memory)
    linker.link(
        np.array([[0, 3, 1], [3, 0, 0], [1, 0, 0]])
        if any(hosts)
        else np.array([[0, 1, 0], [1, 0, 0], [0] * 3])
    )
    counts = [{peer: len(links) for peer, links in server.links.items()} for server in servers]
    assert counts == (
        [{1: 3, 2: 1}, {0: 3}, {0: 1}] if any(hosts) else [{1: 1, 2: 1}, {0: 1, 2: 1}, {0: 1, 1: 1}]
    )
