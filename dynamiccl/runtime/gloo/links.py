"""How chunks reach a peer, and the link that does it over TCP.

No link ever blocks. A call's chunks carry its tag, so that ranks whose calls differ get an error and not
each other's bytes.
"""

import select
import socket

from dynamiccl.plans.program import Transfer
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

    def send(self, transfer: Transfer, chunk: memoryview) -> bool:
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

    def send(self, transfer: Transfer, chunk: memoryview) -> bool:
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
