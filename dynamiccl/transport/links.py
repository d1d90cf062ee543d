"""How chunks reach a peer, and the link that does it over TCP.

No link ever blocks. All groups share it, so each chunk names its group's channel. It also carries its call's
tag, so that ranks whose calls differ get an error and not each other's bytes. Only the executor uses links.
"""

import math
import select
import socket
import struct
from collections import deque
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from dynamiccl.debug import ignored, log_error
from dynamiccl.transport import tcp
from dynamiccl.transport.sockets import CLOSED, MISMATCH, PeerError

LARGEST_CHUNK_NBYTES = 1 << 20
# Waking for every packet of a slow link would take the CPU from the job.
LOW_WATER_NBYTES = 256 << 10
ABORT = 1 << 63
"""A tag with this bit says that nothing more will come on the channel, because the rank in it is lost."""
SLOTS = 8
"""How many of a group's calls can run at once. Each has a channel of its own: the group's, plus its slot."""
SLOT_SHIFT = 56
# What a connection commits to beyond its current chunk, where a peer has several to choose from.
UNSENT_NBYTES = 128 << 10
# A lost packet can cost 0.2 s, so no more than one is paid for between two checks.
LOSS_CHECK_SECONDS = 0.1
# Copying this much costs less than a system call, so such a chunk is read with its header.
READ_AHEAD_NBYTES = 32 << 10
_HEADER = struct.Struct("!QQI")


@dataclass
class Traffic:
    """What all links of a process have in common."""

    channels: set[int] = field(default_factory=set)
    """Those of open groups. Chunks for any other are dropped."""
    activity: int = 0
    """Goes up whenever a link reads or writes, which may let another call go on."""


@dataclass(eq=False, slots=True)
class Stream:
    """One call's chunks."""

    channel: int
    tag: int
    low_water_nbytes: int = LOW_WATER_NBYTES


_NOBODY = Stream(0, 0, 1)


class Settings(NamedTuple):
    """What a plan asks of a connection that it sends on."""

    is_one_of_several: bool
    pacing_rate: float | None


def slot_channel(channel: int, slot: int) -> int:
    return channel + (slot % SLOTS << SLOT_SHIFT)


class LinkError(Exception):
    def __init__(
        self, link: "Link", problem: str, lost_rank: int | None = None, orderly: bool = False
    ) -> None:
        super().__init__(problem)
        self.link, self.problem, self.lost_rank = link, problem, lost_rank
        self.orderly = orderly
        """The peer closed the connection, and all that it had sent has come."""


def blame(error: LinkError, links: Mapping[int, Sequence["Link"]]) -> PeerError:
    peers = [peer for peer, each in links.items() if error.link in each]
    return PeerError(peers if error.lost_rank is None else [error.lost_rank], error.problem)


class Link:
    send_event = select.POLLOUT
    chunk_nbytes = LARGEST_CHUNK_NBYTES
    """The most that it carries at once."""

    def __init__(self, connection: socket.socket, traffic: Traffic) -> None:
        self.connection, self.descriptor, self._traffic = connection, connection.fileno(), traffic
        connection.setblocking(False)
        self.largest_message_nbytes = 0
        """Of the plans that it has served, and so has warm buffers and a grown window for."""
        self.can_send = self.can_receive = True
        """False from when an attempt would have blocked until `wake`."""
        self.early: dict[int, deque[tuple[int, memoryview]]] = {}
        """Each channel's tags and chunks that were read to get at those behind them."""
        self._waiting: dict[Stream, None] = {}
        """The calls that wait to send, which take turns so that a large one cannot hold up the others."""

    def __del__(self) -> None:
        self.connection.close()

    def send(self, stream: Stream, chunk: memoryview, key: Hashable = None) -> bool:
        """Whether the chunk has gone. If not, call again with it. Chunks with one key are the same."""
        raise NotImplementedError

    def queue(self, stream: Stream) -> None:
        """The call has a chunk to send, and will try again."""
        self._waiting[stream] = None

    def receive(self, stream: Stream, nbytes: int, place: memoryview | None) -> memoryview | None:
        """The next chunk if all of it has come, in `place` if that is given. Then call `release`."""
        if self.early and (early := self.early.get(stream.channel)):
            tag, chunk = early.popleft()
            if not early:
                self.early.pop(stream.channel, None)
            self._check(stream, tag, len(chunk), nbytes)
            if place is not None:
                place[:] = chunk
            return chunk
        return self._receive(stream, nbytes, place) if self.can_receive else None

    def release(self) -> None:
        """The chunk last received is no longer needed."""

    def look_for_abort(self, channel: int) -> None:
        """Reads all that has come, and raises if the peer will take nothing more on this channel."""
        self._receive(_NOBODY, 0, None)
        for tag, _ in self.early.get(channel, ()):
            if tag & ABORT:
                raise LinkError(self, CLOSED, tag - ABORT)

    def abort(self, channel: int, lost_rank: int) -> None:
        """Tells the peer, as soon as `flush` allows."""
        raise NotImplementedError

    def flush(self) -> bool:
        """Sends what belongs to no call. Returns whether all of that has gone."""
        return True

    def forget(self, stream: Stream) -> None:
        """The call has failed, so its memory must not be touched again."""
        self._waiting.pop(stream, None)

    def before_poll(self, alone: bool) -> None:
        """`alone` says that only one call is running."""

    def wake(self, events: int = select.POLLIN | select.POLLOUT) -> None:
        self.can_send = self.can_receive = True

    def close(self) -> None:
        self.connection.close()
        self.early.clear()

    def _receive(self, stream: Stream, nbytes: int, place: memoryview | None) -> memoryview | None:
        raise NotImplementedError

    def _takes_turn(self, stream: Stream, free: bool) -> bool:
        if free and (not self._waiting or next(iter(self._waiting)) is stream):
            self._waiting.pop(stream, None)
            return True
        self.queue(stream)
        return False

    def _check(self, stream: Stream, tag: int, nbytes: int, most_nbytes: int) -> None:
        if tag & ABORT:
            raise LinkError(self, CLOSED, tag - ABORT)
        if tag != stream.tag or nbytes > most_nbytes:
            raise LinkError(self, MISMATCH)

    def _set_aside(self, channel: int, tag: int, chunk: memoryview) -> None:
        if channel % (1 << SLOT_SHIFT) in self._traffic.channels:
            self.early.setdefault(channel, deque()).append((tag, chunk))


class SocketLink(Link):
    def __init__(self, connection: socket.socket, traffic: Traffic) -> None:
        super().__init__(connection, traffic)
        tcp.choose_congestion_control(connection)
        tcp.keep_alive(connection)
        self._loss_check_time, self._settings = 0.0, Settings(False, None)
        if tcp.is_long(connection):
            tcp.open_receive_window(connection)
            self._loss_check_time = math.inf  # it is set up for loss already
        self._unsent: list[memoryview | bytes] = []
        self._sender: Stream | None = None
        self._header, self._scratch = memoryview(bytearray(_HEADER.size)), memoryview(bytearray())
        self._unread = memoryview(bytearray())
        """What was read with a header, and was not the whole of the chunk that was expected."""
        self._header_nbytes = self._body_nbytes = 0
        """How much of each has come."""
        self._body: memoryview | None = None
        self._channel = self._tag = self._nbytes = 0
        self._reader: Stream | None = None
        """The call that last read a header of its own, and so the owner of `_body` if it is anyone's."""
        self._wanted_nbytes = self._low_water_nbytes = 1

    def configure(self, settings: Settings, now: float) -> None:
        if now > self._loss_check_time:
            with ignored(OSError):
                self._loss_check_time = (
                    math.inf if tcp.adapt_to_loss(self.connection) else now + LOSS_CHECK_SECONDS
                )
        if settings != self._settings:
            self._settings = settings
            tcp.limit_unsent(self.connection, UNSENT_NBYTES * settings.is_one_of_several)
            tcp.pace(self.connection, settings.pacing_rate)

    def next_tag(self, stream: Stream) -> int | None:
        """Of the chunk that `receive` would give, if it has begun to come."""
        if early := self.early.get(stream.channel):
            return early[0][0]
        return self._tag if self.can_receive and self._reach(stream, 1) else None

    def send(self, stream: Stream, chunk: memoryview, key: Hashable = None) -> bool:
        if self._sender is not stream:
            is_idle = not (self._unsent or self._waiting)
            if not (is_idle or self._takes_turn(stream, free=not self._sender and self.flush())):
                return False
            self._sender = stream
            self._unsent = [_HEADER.pack(stream.channel, stream.tag, len(chunk)), chunk]
        return self._write()

    def queue(self, stream: Stream) -> None:
        if self._sender is not stream:
            super().queue(stream)

    def abort(self, channel: int, lost_rank: int) -> None:
        self._unsent.append(_HEADER.pack(channel, ABORT + lost_rank, 0))

    def flush(self) -> bool:
        return bool(self._sender) or not self._unsent or self._write()

    def forget(self, stream: Stream) -> None:
        super().forget(stream)
        # A chunk that has begun must be finished, or the other groups' chunks behind it would be lost.
        if self._sender is stream:
            self._sender, self._unsent = None, [memoryview(b"".join(self._unsent))]
        if self._reader is stream and self._body is not None:
            self._body = memoryview(bytearray(len(self._body)))

    def before_poll(self, alone: bool) -> None:
        if (nbytes := self._wanted_nbytes if alone else 1) != self._low_water_nbytes:
            self._low_water_nbytes = nbytes
            with ignored(OSError):
                self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, nbytes)

    def wake(self, events: int = select.POLLIN | select.POLLOUT) -> None:
        self.can_send |= events != select.POLLIN
        self.can_receive |= events != select.POLLOUT

    def _write(self) -> bool:
        try:
            sent = self.connection.sendmsg(self._unsent, (), socket.MSG_NOSIGNAL)
        except BlockingIOError:
            self.can_send = False
            return False
        except OSError as error:
            log_error(error)
            raise LinkError(self, CLOSED) from None
        self._traffic.activity += 1
        unsent = self._unsent
        while unsent and sent >= len(unsent[0]):
            sent -= len(unsent.pop(0))
        if unsent:
            unsent[0], self.can_send = unsent[0][sent:], False
            return False
        self._sender = None
        return True

    def _read(self, places: list[memoryview]) -> int:
        if unread := self._unread:
            for place in places:
                part, self._unread = self._unread[: len(place)], self._unread[len(place) :]
                place[: len(part)] = part
            self._traffic.activity += 1
            return len(unread) - len(self._unread)
        try:
            count = self.connection.recvmsg_into(places)[0]
        except BlockingIOError:
            return 0
        except OSError as error:
            log_error(error)
            raise LinkError(self, CLOSED) from None
        if not count:
            raise LinkError(self, CLOSED, orderly=True)
        self._traffic.activity += 1
        return count

    def _receive(self, stream: Stream, nbytes: int, place: memoryview | None) -> memoryview | None:
        # Until a tag is checked, wake for any byte: a peer that disagrees may send less.
        wanted_nbytes = nbytes if self._reader is stream else 1
        if nbytes <= READ_AHEAD_NBYTES and self._body is None and not (self._header_nbytes or self._unread):
            if not (count := self._read([self._header, chunk := self._scratch_of(nbytes)])):
                self._block(stream, wanted_nbytes)
                return None
            expected = stream.channel, stream.tag, nbytes
            if count == _HEADER.size + nbytes and _HEADER.unpack(self._header) == expected:
                self._reader = stream
                if place is not None:
                    place[:] = chunk
                return chunk
            self._header_nbytes = min(count, _HEADER.size)
            self._unread = memoryview(bytes(chunk[: count - self._header_nbytes]))
        if not self._reach(stream, wanted_nbytes):
            return None
        if self._body is None:
            self._check(stream, self._tag, self._nbytes, nbytes)
            self._begin_body(
                stream, self._scratch_of(self._nbytes) if place is None else place[: self._nbytes]
            )
        if (body := self._fill_body(stream)) is not None and self._reader is not stream:
            self._check(stream, self._tag, len(body), nbytes)  # it was begun for another call's sake
            if place is not None:
                place[:] = body
        return body

    def _scratch_of(self, nbytes: int) -> memoryview:
        if len(self._scratch) < nbytes:
            self._scratch = memoryview(bytearray(nbytes))
        return self._scratch[:nbytes]

    def _reach(self, stream: Stream, expected_nbytes: int) -> bool:
        """Sets other channels' chunks aside. Returns whether the header of one of this channel's has come."""
        while True:
            if self._body is None:
                if self._header_nbytes < _HEADER.size:
                    self._header_nbytes += self._read([self._header[self._header_nbytes :]])
                if self._header_nbytes < _HEADER.size:
                    self._block(stream, expected_nbytes)
                    return False
                self._channel, self._tag, self._nbytes = _HEADER.unpack(self._header)
            if self._channel == stream.channel:
                return True
            if self._body is None:
                self._begin_body(None, memoryview(bytearray(self._nbytes)))
            if (body := self._fill_body(stream)) is None:
                return False
            if self._reader:  # it may be in `_scratch`
                self._scratch = memoryview(bytearray())
            self._set_aside(self._channel, self._tag, body)

    def _begin_body(self, reader: Stream | None, body: memoryview) -> None:
        self._reader, self._body, self._header_nbytes, self._body_nbytes = reader, body, 0, 0

    def _fill_body(self, stream: Stream) -> memoryview | None:
        """Returns it once it is whole."""
        body = self._body
        assert body is not None
        if missing := len(body) - self._body_nbytes:
            count = self._read([body[self._body_nbytes :], self._header])
            if count < missing:
                self._body_nbytes += count
                self._block(stream, missing - count)
                return None
            self._header_nbytes = count - missing
        self._body = None
        return body

    def _block(self, stream: Stream, nbytes: int) -> None:
        self.can_receive, self._wanted_nbytes = False, max(1, min(nbytes, stream.low_water_nbytes))
