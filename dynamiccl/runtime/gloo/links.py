"""The two ways for chunks to reach a peer: a TCP connection, and memory shared within a host.

Neither ever blocks. A call's chunks carry its tag, so that ranks whose calls differ get an error and not
each other's bytes.
"""

import mmap
import os
import secrets
import select
import socket

from dynamiccl.runtime.control import CLOSED
from dynamiccl.runtime.gloo.tcp import avoid_bbr
from dynamiccl.runtime.sockets import PeerError

TAG_NBYTES = 8
MISMATCH = "made a different collective call: its kind, size or type does not match"
# Waking for every packet of a slow link would take the CPU from the job.
LOW_WATER_NBYTES = 256 << 10


class Link:
    send_event = select.POLLOUT

    def __init__(self, peer: int, connection: socket.socket) -> None:
        self.peer, self.connection, self.descriptor = peer, connection, connection.fileno()
        connection.setblocking(False)
        self.can_send = self.can_receive = True
        """False from when an attempt would have blocked until `wake`."""

    def begin(self, tag: bytes) -> None:
        raise NotImplementedError

    def send(self, chunk: memoryview) -> bool:
        """Whether the chunk has gone. If not, call again with the same chunk."""
        raise NotImplementedError

    def receive(self, nbytes: int, place: memoryview | None) -> memoryview | None:
        """The next chunk if all of it has come, in `place` if that is given. Then call `release`."""
        raise NotImplementedError

    def release(self) -> None:
        """The chunk last received is no longer needed."""

    def wake(self, events: int) -> None:
        raise NotImplementedError

    def close(self) -> None:
        self.connection.close()


class SocketLink(Link):
    def __init__(self, peer: int, connection: socket.socket) -> None:
        super().__init__(peer, connection)
        avoid_bbr(connection)
        self._scratch = memoryview(b"")
        self._their_tag = memoryview(bytearray(TAG_NBYTES))
        self._low_water_nbytes = 1

    def begin(self, tag: bytes) -> None:
        self._tag = memoryview(tag)
        # Negative while the tag, which goes ahead of the call's first chunk, is under way.
        self._sent = self._received = -TAG_NBYTES

    def send(self, chunk: memoryview) -> bool:
        sent = self._sent
        try:
            parts = [self._tag[sent:], chunk] if sent < 0 else [chunk[sent:]]
            sent += self.connection.sendmsg(parts, (), socket.MSG_NOSIGNAL)
        except BlockingIOError:
            pass
        except OSError:
            raise PeerError([self.peer], CLOSED) from None
        self.can_send = sent == len(chunk)
        self._sent = 0 if self.can_send else sent
        return self.can_send

    def receive(self, nbytes: int, place: memoryview | None) -> memoryview | None:
        if place is None:
            if len(self._scratch) < nbytes:
                self._scratch = memoryview(bytearray(nbytes))
            place = self._scratch[:nbytes]
        received = self._received
        try:
            if received < 0:
                count = self.connection.recvmsg_into([self._their_tag[received:], place])[0]
            else:
                count = self.connection.recv_into(place[received:])
        except BlockingIOError:
            pass
        except OSError:
            raise PeerError([self.peer], CLOSED) from None
        else:
            if not count:
                raise PeerError([self.peer], CLOSED)
            if received < 0 <= received + count and self._their_tag != self._tag:
                raise PeerError([self.peer], MISMATCH)
            received += count
        if received == nbytes:
            self._received = 0
            return place
        self._received, self.can_receive = received, False
        # Until the tag is checked, wake for any byte: a peer that disagrees may send less than we expect.
        self.wake_at(1 if received < 0 else min(nbytes - received, LOW_WATER_NBYTES))
        return None

    def wake_at(self, nbytes: int) -> None:
        if nbytes != self._low_water_nbytes:
            self._low_water_nbytes = nbytes
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, nbytes)

    def wake(self, events: int) -> None:
        self.can_send |= events != select.POLLIN
        self.can_receive |= events != select.POLLOUT


SLOTS = 4
HEADER_NBYTES = 64
FILLED, FREED = b"\1", b"\0"


class MemoryLink(Link):
    """A ring of slots each way, in memory that has no name and so ends with the two processes.

    Slots change hands by a byte on a Unix socket. The kernel's locks order those bytes after the slot's
    contents on every architecture, which plain flags in shared memory would not on ARM.
    """

    send_event = select.POLLIN

    def __init__(self, peer: int, connection: socket.socket, slot_nbytes: int, creates: bool) -> None:
        stride = HEADER_NBYTES + slot_nbytes
        self._memory = (_offer if creates else _take)(connection, 2 * SLOTS * stride)
        super().__init__(peer, connection)
        view = memoryview(self._memory)
        slots = [view[start : start + stride] for start in range(0, len(view), stride)]
        ends = [(slot[:TAG_NBYTES], slot[HEADER_NBYTES:]) for slot in slots]
        self._outbox, self._inbox = (ends[:SLOTS], ends[SLOTS:]) if creates else (ends[SLOTS:], ends[:SLOTS])
        self._sent = self._received = 0
        self._free, self._filled, self._owed = SLOTS, 0, 0

    def begin(self, tag: bytes) -> None:
        self._tag = tag

    def send(self, chunk: memoryview) -> bool:
        if not self._free:
            self._listen()
        if not self._free:
            self.can_send = False
            return False
        tag, slot = self._outbox[self._sent % SLOTS]
        tag[:] = self._tag
        slot[: len(chunk)] = chunk
        self._sent += 1
        self._free -= 1
        if not self._ring(FILLED):
            raise PeerError([self.peer], CLOSED)
        return True

    def receive(self, nbytes: int, place: memoryview | None) -> memoryview | None:
        if not self._filled:
            self._listen()
        if not self._filled:
            self.can_receive = False
            return None
        tag, slot = self._inbox[self._received % SLOTS]
        if tag != self._tag:
            raise PeerError([self.peer], MISMATCH)
        if place is None:
            return slot[:nbytes]
        place[:] = slot[:nbytes]
        return place

    def release(self) -> None:
        self._received += 1
        self._filled -= 1
        self._owed += 1
        if self._owed >= SLOTS // 2:  # fewer ride with the next chunk
            self._ring(b"")

    def wake(self, events: int) -> None:
        self.can_send = self.can_receive = True

    def close(self) -> None:
        super().close()
        self._outbox = self._inbox = []
        del self._memory  # unmapped with its last view

    def _ring(self, news: bytes) -> bool:
        try:
            self.connection.send(news + FREED * self._owed, socket.MSG_NOSIGNAL)
        except OSError:
            return False
        self._owed = 0
        return True

    def _listen(self) -> None:
        try:
            news = self.connection.recv(2 * SLOTS)
        except BlockingIOError:
            return
        except OSError:
            news = b""
        if not news:
            raise PeerError([self.peer], CLOSED)
        filled = news.count(FILLED)
        self._filled += filled
        self._free += len(news) - filled
        self.can_send = self.can_receive = True


def _offer(connection: socket.socket, nbytes: int) -> mmap.mmap:
    descriptor = os.memfd_create("dynamiccl")
    try:
        os.fchmod(descriptor, 0o600)
        # Now, as an error, and not later as SIGBUS.
        os.posix_fallocate(descriptor, 0, nbytes)
        memory = mmap.mmap(descriptor, nbytes)
        memory[TAG_NBYTES:HEADER_NBYTES] = proof = secrets.token_bytes(HEADER_NBYTES - TAG_NBYTES)
        socket.send_fds(connection, [proof], [descriptor])
        return memory
    finally:
        os.close(descriptor)


def _take(connection: socket.socket, nbytes: int) -> mmap.mmap:
    proof, descriptors, *_ = socket.recv_fds(connection, HEADER_NBYTES - TAG_NBYTES, 1)
    if not descriptors:
        raise OSError("no shared memory was passed")
    try:
        memory = mmap.mmap(descriptors[0], nbytes)
    finally:
        os.close(descriptors[0])
    if memory[TAG_NBYTES:HEADER_NBYTES] != proof:
        raise OSError("the memory is not shared")
    return memory
