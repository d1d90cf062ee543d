"""A TCP link gives each call its own chunks, however they are interleaved and wherever the bytes are cut."""

import random
import select
import socket
from contextlib import ExitStack

import pytest

from dynamiccl.transport.links import _HEADER, READ_AHEAD_NBYTES, LinkError, SocketLink, Stream, Traffic
from dynamiccl.transport.sockets import MISMATCH

STREAMS = [Stream(channel, tag=7 * channel) for channel in (1, 2, 3)]


@pytest.fixture
def ends():
    with ExitStack() as sockets:
        listener = sockets.enter_context(socket.create_server(("127.0.0.1", 0)))
        peer = sockets.enter_context(socket.create_connection(listener.getsockname()))
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        yield peer, SocketLink(sockets.enter_context(listener.accept()[0]), Traffic({1, 2, 3}))


def framed(stream, chunk):
    return _HEADER.pack(stream.channel, stream.tag, len(chunk)) + chunk


def has_come(link):
    return select.select([link.connection], [], [], 0)[0]


@pytest.mark.parametrize("seed", range(40))
def test_interleaved_chunks(ends, seed):
    (peer, link), rng = ends, random.Random(seed)
    sizes = [0, 1, 19, 20, 21, 500, READ_AHEAD_NBYTES, READ_AHEAD_NBYTES + 1]
    chunks = [(rng.choice(STREAMS), rng.randbytes(rng.choice(sizes))) for _ in range(30)]
    unsent = b"".join(framed(*each) for each in chunks)
    due = {stream: [chunk for owner, chunk in chunks if owner is stream] for stream in STREAMS}
    places = {}
    while waiting := [stream for stream in STREAMS if due[stream]]:
        received = False
        for stream in rng.sample(waiting, len(waiting)):
            nbytes = len(due[stream][0])
            place = places.setdefault(stream, rng.choice([None, memoryview(bytearray(nbytes))]))
            if (chunk := link.receive(stream, nbytes, place)) is not None:
                assert (chunk if place is None else place) == due[stream].pop(0)
                del places[stream]
                received = True
        if not (received or link.can_receive or link.early):  # the executor would now poll
            if not has_come(link):
                assert unsent, "the link waits for bytes that it has read already"
                count = rng.choice([1, 20, 600, 50_000])
                peer.sendall(unsent[:count])
                unsent = unsent[count:]
                assert select.select([link.connection], [], [], 10)[0]
            link.wake()


@pytest.mark.parametrize(("tag", "nbytes"), [(8, 100), (7, 101)])
def test_another_calls_chunk_is_an_error(ends, tag, nbytes):
    (peer, link), place = ends, memoryview(bytearray(100))
    peer.sendall(framed(Stream(1, tag), b"x" * nbytes))
    select.select([link.connection], [], [], 10)
    with pytest.raises(LinkError, match=MISMATCH):
        link.receive(STREAMS[0], 100, place)
    assert not any(place)
