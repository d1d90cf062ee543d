"""Links between ranks of one host, through memory that has no name and so ends with its processes.

Slots change hands by a record on a Unix socket. The kernel's locks order that record after the slot's
contents on every architecture, which plain flags in shared memory would not on ARM.
"""

import ctypes
import mmap
import os
import select
import socket
import struct
from collections import deque
from collections.abc import Hashable

from dynamiccl.debug import log_error
from dynamiccl.transport.links import ABORT, LARGEST_CHUNK_NBYTES, Link, LinkError, Stream, Traffic
from dynamiccl.transport.sockets import CLOSED

SLOTS_PER_PEER = 3
OUTBOX_NBYTES = 12 << 20
"""The most that one outbox takes, up to 64 peers."""
SMALLEST_SLOT_NBYTES = 64 << 10
SMALL_NBYTES = 64 << 10
_MFD_CLOEXEC = 1
_NO_SLOT = -1
_RECORD = struct.Struct("=QQIhH")
"""A chunk's channel, tag, length and slot, and how many of the reader's own slots are free again."""
_OFFER = struct.Struct("=I16s")
"""The size of a slot, and the last bytes of the memory, which prove that it is shared."""


def _memfd() -> int:
    """Through the C library, because conda-forge's Python has no `os.memfd_create`."""
    if (descriptor := ctypes.CDLL(None, use_errno=True).memfd_create(b"dynamiccl", _MFD_CLOEXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def _slots(memory: mmap.mmap, slot_nbytes: int) -> list[memoryview]:
    view = memoryview(memory)
    return [view[at : at + slot_nbytes] for at in range(0, len(view) - _OFFER.size, slot_nbytes)]


class Outbox:
    """The slots that this rank fills and its peers read. A chunk for several peers is written once."""

    def __init__(self, peers: int) -> None:
        count, self.slot_nbytes = SLOTS_PER_PEER * peers, LARGEST_CHUNK_NBYTES
        while self.slot_nbytes > max(SMALLEST_SLOT_NBYTES, OUTBOX_NBYTES // count):
            self.slot_nbytes //= 2
        self._descriptor = _memfd()
        os.fchmod(self._descriptor, 0o600)
        # Now, as an error, and not later as SIGBUS.
        os.posix_fallocate(self._descriptor, 0, count * self.slot_nbytes + _OFFER.size)
        memory = mmap.mmap(self._descriptor, 0)
        memory[-_OFFER.size :] = self._offer = _OFFER.pack(self.slot_nbytes, os.urandom(16))
        self._slots = _slots(memory, self.slot_nbytes)
        self._free = list(range(count))  # a stack, so that the slots in use stay few and in cache
        self._readers = [0] * count
        self._keys: list[Hashable] = [None] * count
        self._held: dict[Hashable, int] = {}
        """The slot of each chunk that a peer has yet to free."""

    def __del__(self) -> None:
        if hasattr(self, "_descriptor"):
            os.close(self._descriptor)

    def offer(self, connection: socket.socket) -> None:
        socket.send_fds(connection, [self._offer], [self._descriptor], socket.MSG_NOSIGNAL)

    def put(self, key: Hashable, chunk: memoryview) -> int:
        if (slot := self._held.get(key)) is None:
            self._held[key] = slot = self._free.pop()
            self._keys[slot] = key
            self._slots[slot][: len(chunk)] = chunk
        self._readers[slot] += 1
        return slot

    def free(self, slot: int) -> None:
        self._readers[slot] -= 1
        if not self._readers[slot]:
            self._free.append(slot)
            del self._held[self._keys[slot]]


def offered_slots(connection: socket.socket) -> list[memoryview]:
    """Maps the outbox that the peer offers."""
    offer, descriptors, *_ = socket.recv_fds(connection, _OFFER.size, 1)
    if not descriptors:
        raise OSError("no shared memory was passed")
    try:
        memory = mmap.mmap(descriptors[0], 0)
    finally:
        os.close(descriptors[0])
    if memory[-_OFFER.size :] != offer:
        raise OSError("the memory is not shared")
    return _slots(memory, _OFFER.unpack(offer)[0])


class MemoryLink(Link):
    send_event = select.POLLIN

    def __init__(
        self, connection: socket.socket, traffic: Traffic, outbox: Outbox, inbox: list[memoryview]
    ) -> None:
        super().__init__(connection, traffic)
        self._outbox, self._inbox = outbox, inbox
        self.chunk_nbytes = min(outbox.slot_nbytes, len(inbox[0]))
        self._lent: deque[int] = deque()
        self._filled: deque[tuple[int, int, int, int]] = deque()
        self._reading = False
        self._owed = 0

    def send(self, stream: Stream, chunk: memoryview, key: Hashable = None) -> bool:
        if len(self._lent) == SLOTS_PER_PEER:
            self._listen()
        self.can_send = len(self._lent) < SLOTS_PER_PEER
        if not self._takes_turn(stream, free=self.can_send):
            return False
        self._lent.append(slot := self._outbox.put((stream, key), chunk))
        if not self._ring(stream.channel, stream.tag, len(chunk), slot):
            raise LinkError(self, CLOSED)
        return True

    def release(self) -> None:
        if self._reading:
            self._reading = False
            self._free_slot()

    def abort(self, channel: int, lost_rank: int) -> None:
        self._ring(channel, ABORT + lost_rank)

    def forget(self, stream: Stream) -> None:
        super().forget(stream)
        self.release()

    def close(self) -> None:
        super().close()
        del self._outbox, self._inbox  # unmapped with their last views

    def _receive(self, stream: Stream, nbytes: int, place: memoryview | None) -> memoryview | None:
        while self._filled or self._listen():
            if not self._filled:
                continue
            channel, tag, length, slot = self._filled[0]
            chunk = self._inbox[slot][:length]
            if channel == stream.channel:
                self._check(stream, tag, length, nbytes)
                self._reading = True
                if place is not None:
                    place[:] = chunk
                return chunk
            self._set_aside(channel, tag, memoryview(bytearray(chunk)))
            self._traffic.activity += 1
            self._free_slot()
        self.can_receive = False
        return None

    def _free_slot(self) -> None:
        *_, nbytes, slot = self._filled.popleft()
        self._owed += slot != _NO_SLOT
        if self._owed > 1 or nbytes > SMALL_NBYTES:  # news of one small slot rides with the next chunk
            self._ring()

    def _ring(self, channel: int = 0, tag: int = 0, nbytes: int = 0, slot: int = _NO_SLOT) -> bool:
        try:
            self.connection.send(_RECORD.pack(channel, tag, nbytes, slot, self._owed), socket.MSG_NOSIGNAL)
        except OSError as error:
            log_error(error)
            return False
        self._owed = 0
        return True

    def _listen(self) -> bool:
        try:
            records = self.connection.recv(4 * SLOTS_PER_PEER * _RECORD.size)
        except BlockingIOError:
            return False
        except OSError as error:
            log_error(error)
            records = b""
        if not records:
            raise LinkError(self, CLOSED)
        for channel, tag, nbytes, slot, freed in _RECORD.iter_unpack(records):
            if channel:
                self._filled.append((channel, tag, nbytes, slot))
            for _ in range(freed):
                self._outbox.free(self._lent.popleft())
        self._traffic.activity += 1
        self.can_send = self.can_receive = True
        return True
