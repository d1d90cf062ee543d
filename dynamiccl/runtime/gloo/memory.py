"""Links between ranks of one host, through memory that has no name and so ends with its processes.

Slots change hands by a word on a Unix socket. The kernel's locks order that word after the slot's contents
on every architecture, which plain flags in shared memory would not on ARM.
"""

import mmap
import os
import secrets
import select
import socket
from collections import deque

from dynamiccl.plans.program import Transfer
from dynamiccl.runtime.control import CLOSED
from dynamiccl.runtime.gloo.links import MISMATCH, TAG_NBYTES, Link
from dynamiccl.runtime.sockets import PeerError

SLOTS_PER_PEER = 3
SMALL_NBYTES = 64 << 10
HEADER_NBYTES = 64
_PROOF = slice(TAG_NBYTES, HEADER_NBYTES)
_FREED = bytes(2)
"""Any other word is the number of a slot that was filled, plus one."""


def _slots(memory: mmap.mmap, slot_nbytes: int) -> list[tuple[memoryview, memoryview]]:
    """The tag and the contents of each."""
    view, stride = memoryview(memory), HEADER_NBYTES + slot_nbytes
    starts = range(0, len(view), stride)
    return [(view[at : at + TAG_NBYTES], view[at + HEADER_NBYTES : at + stride]) for at in starts]


class Outbox:
    """The slots that this rank fills and its peers read. A chunk for several peers is written once."""

    def __init__(self, connections: list[socket.socket], slot_nbytes: int) -> None:
        self.slot_nbytes = slot_nbytes
        count = SLOTS_PER_PEER * len(connections)
        descriptor = os.memfd_create("dynamiccl")
        try:
            os.fchmod(descriptor, 0o600)
            # Now, as an error, and not later as SIGBUS.
            os.posix_fallocate(descriptor, 0, count * (HEADER_NBYTES + slot_nbytes))
            memory = mmap.mmap(descriptor, 0)
            memory[_PROOF] = proof = secrets.token_bytes(HEADER_NBYTES - TAG_NBYTES)
            for connection in connections:
                socket.send_fds(connection, [proof], [descriptor])
        finally:
            os.close(descriptor)
        self._slots = _slots(memory, slot_nbytes)
        self._free = list(range(count))  # a stack, so that the slots in use stay few and in cache
        self._readers = [0] * count
        self._contents: list[Transfer | None] = [None] * count
        self.held: dict[Transfer | None, int] = {}
        """The slot of each of this call's chunks that a peer has yet to free."""

    def put(self, transfer: Transfer, tag: bytes, chunk: memoryview) -> int:
        if (slot := self.held.get(transfer)) is None:
            self.held[transfer] = slot = self._free.pop()
            self._contents[slot] = transfer
            own_tag, contents = self._slots[slot]
            own_tag[:] = tag
            contents[: len(chunk)] = chunk
        self._readers[slot] += 1
        return slot

    def free(self, slot: int) -> None:
        self._readers[slot] -= 1
        if not self._readers[slot]:
            self._free.append(slot)
            if self.held.get(self._contents[slot]) == slot:
                del self.held[self._contents[slot]]


class MemoryLink(Link):
    send_event = select.POLLIN

    def __init__(self, peer: int, connection: socket.socket, outbox: Outbox) -> None:
        self._outbox, self._inbox = outbox, _slots(_peers_memory(connection), outbox.slot_nbytes)
        super().__init__(peer, connection)
        self._lent: deque[int] = deque()
        self._filled: deque[int] = deque()
        self._owed = self._nbytes = 0

    def begin(self, tag: bytes) -> None:
        self._tag = tag
        self._outbox.held.clear()

    def send(self, transfer: Transfer, chunk: memoryview) -> bool:
        if len(self._lent) == SLOTS_PER_PEER:
            self._listen()
        if len(self._lent) == SLOTS_PER_PEER:
            self.can_send = False
            return False
        self._lent.append(slot := self._outbox.put(transfer, self._tag, chunk))
        if not self._ring((slot + 1).to_bytes(2)):
            raise PeerError([self.peer], CLOSED)
        return True

    def receive(self, nbytes: int, place: memoryview | None) -> memoryview | None:
        if not self._filled:
            self._listen()
        if not self._filled:
            self.can_receive = False
            return None
        tag, contents = self._inbox[self._filled[0]]
        if tag != self._tag:
            raise PeerError([self.peer], MISMATCH)
        self._nbytes = nbytes
        if place is None:
            return contents[:nbytes]
        place[:] = contents[:nbytes]
        return place

    def release(self) -> None:
        self._filled.popleft()
        self._owed += 1
        if self._owed > 1 or self._nbytes > SMALL_NBYTES:  # one small slot's word rides with the next chunk
            self._ring(b"")

    def wake(self, events: int) -> None:
        self.can_send = self.can_receive = True

    def close(self) -> None:
        super().close()
        del self._outbox, self._inbox  # unmapped with their last views

    def _ring(self, news: bytes) -> bool:
        try:
            self.connection.send(news + _FREED * self._owed, socket.MSG_NOSIGNAL)
        except OSError:
            return False
        self._owed = 0
        return True

    def _listen(self) -> None:
        try:
            news = self.connection.recv(4 * SLOTS_PER_PEER)
        except BlockingIOError:
            return
        except OSError:
            news = b""
        if not news:
            raise PeerError([self.peer], CLOSED)
        for at in range(0, len(news), 2):
            if word := news[at] << 8 | news[at + 1]:
                self._filled.append(word - 1)
            else:
                self._outbox.free(self._lent.popleft())
        self.can_send = self.can_receive = True


def _peers_memory(connection: socket.socket) -> mmap.mmap:
    proof, descriptors, *_ = socket.recv_fds(connection, HEADER_NBYTES - TAG_NBYTES, 1)
    if not descriptors:
        raise OSError("no shared memory was passed")
    try:
        memory = mmap.mmap(descriptors[0], 0)
    finally:
        os.close(descriptors[0])
    if memory[_PROOF] != proof:
        raise OSError("the memory is not shared")
    return memory
