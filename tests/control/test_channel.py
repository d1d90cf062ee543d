"""Control messages, and the connections that carry them."""

import queue
import socket
import threading

import pytest

from dynamiccl.control.channel import Router
from dynamiccl.control.messages import Abort, Answer, Disconnected, Fallback, Join, Joined, decode, encode
from dynamiccl.network.topology import Topology
from dynamiccl.transport.loop import Loop

TOPOLOGY = Topology.of_racks((0, 1), (0, 0), ("a", "b"), (1e9, 2e9), (2e9,))


class Inbox:
    def __init__(self):
        self.lock, self.queue = threading.RLock(), queue.SimpleQueue()

    def receive(self, sender, message):
        self.queue.put(message)

    def next(self):
        return self.queue.get(timeout=60)


@pytest.fixture
def ends():
    """A connection, and inboxes 1 and 2 of the router at its other end."""
    errors = []
    loop = Loop(errors.append)
    routers = [Router(loop, name) for name in "ab"]
    routers[1].inboxes = {1: Inbox(), 2: Inbox()}
    for router, end in zip(routers, socket.socketpair(), strict=True):
        router.accept(end, "", 0)
    (thread := threading.Thread(target=loop.run)).start()
    yield *routers[0].connections, *routers[1].inboxes.values()
    loop.stop()
    thread.join()
    for router in routers:
        router.close()
    assert not errors


@pytest.mark.parametrize(
    "message",
    [
        Joined(),
        Join(1, {"alpha": 0.1, "arm": None}, "höst\n"),
        Answer(0, 1, ((1.5, None), TOPOLOGY), Fallback("why", True)),
    ],
)
def test_a_message_arrives_as_it_was_sent_on_one_line(message):
    line = encode(-7, message)
    assert line.count(b"\n") == 1
    assert decode(line) == (-7, message)


def test_only_known_types_cross():
    with pytest.raises(TypeError, match="cannot hold a set"):
        encode(1, Answer(0, 1, {1}))


def test_each_message_reaches_its_own_inbox_and_one_for_none_is_dropped(ends):
    connection, first, second = ends
    for inbox in 3, 2, 1:
        connection.send(inbox, Answer(0, inbox))
    assert (first.next().number, second.next().number) == (1, 2)


def test_sending_never_waits_and_keeps_the_order(ends):
    connection, inbox, _ = ends
    messages = [Abort(0, index, "x" * (index % 7 * 100_000), False) for index in range(30)]
    with inbox.lock:  # so the other end reads nothing more
        for message in messages:
            connection.send(1, message)
    assert [inbox.next() for _ in messages] == messages


def test_every_inbox_hears_of_a_closed_connection_after_its_messages(ends):
    connection, first, second = ends
    connection.send(1, Joined())
    connection.close()
    connection.send(1, Joined())
    assert [first.next(), first.next(), second.next()] == [Joined(), Disconnected(), Disconnected()]
