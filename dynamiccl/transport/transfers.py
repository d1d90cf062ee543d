"""Moves one call's chunks over its links, whichever chunk can move next.

Where a peer has several connections, each starts with one chunk, and takes the next whenever it has room.
So a slow one carries less. Each still carries its chunks in the program's order, and so cannot deadlock.
"""

from collections.abc import Callable, Mapping, Sequence
from select import POLLIN
from time import perf_counter
from typing import cast

from dynamiccl.plans.program import Program, Transfer
from dynamiccl.transport.executor import POLL_SECONDS, Steps
from dynamiccl.transport.links import ABORT, Link, LinkError, SocketLink, Stream

Links = Mapping[int, Sequence[Link]]
"""By the peer's rank."""
Combine = Callable[[Transfer, memoryview], None]


class _End:
    """One connection's part in one direction of the traffic with a peer."""

    __slots__ = "link", "own", "queue", "stream", "transfer"

    def __init__(self, link: Link, stream: Stream, transfer: Transfer, queue: list[Transfer]) -> None:
        self.link, self.stream = link, stream
        link.can_send = link.can_receive = True
        self.transfer: Transfer | None = transfer
        self.queue = queue
        """The transfers that no connection has taken, with the next one last."""
        self.own = queue if type(self) is _End else []
        """The same, if no other connection can take them."""

    def take(self) -> Transfer | None:
        self.transfer = self.queue.pop()
        return self.transfer


class _StripedSender(_End):
    """A chunk's tag says which it is: the call's, plus the number of chunks that follow it."""

    __slots__ = ("tag",)
    tag: int

    def take(self) -> Transfer | None:
        self.stream.tag = (self.tag + len(self.queue) - 1) % ABORT
        return super().take()


class _StripedReceiver(_End):
    __slots__ = "expected", "open"
    expected: dict[int, Transfer]
    """By tag."""
    open: set["_StripedReceiver"]
    """Those of the peer's connections that may yet bring some."""

    def take(self) -> Transfer | None:
        try:
            if (tag := cast(SocketLink, self.link).next_tag(self.stream)) is None:
                return None
        except LinkError as error:
            if not error.orderly:
                raise
            tag = ABORT  # a peer may leave after its last call, whose end is still on other connections
        if tag in self.expected:
            self.stream.tag, self.transfer = tag, self.expected.pop(tag)
            self.queue.pop()  # only its length matters
            return self.transfer
        self.queue = []
        self.open.discard(self)
        if not self.open:
            self.link.receive(self.stream, 0, None)  # raises what is wrong
        return None


class Transfers:
    def __init__(self, program: Program, links: Links, stream: Stream) -> None:
        self._program, self._stream = program, stream
        self._sending = _ends(program.sends, links, stream, _StripedSender)
        self._receiving = _ends(program.receipts, links, stream, _StripedReceiver)
        self.moved = perf_counter()
        """When a chunk last came or went."""
        self.awaited: Mapping[Link, int] = {}
        self._sent = 0

    @property
    def unsent_share(self) -> float:
        chunks = sum(map(len, self._program.sends.values()))
        return chunks and 1 - self._sent / chunks

    def forget(self) -> None:
        """The call has failed."""
        for end in self._sending + self._receiving:
            end.link.forget(end.stream)

    def steps(self, source: memoryview, target: memoryview, combine: Combine) -> Steps:
        """A chunk is read from `source` until something has been received into it, and then from `target`."""
        left, turns, looked = self._program.transfers, [0] * self._program.chunks, self.moved
        while before := left:
            writers, masks = [], {}
            for end in self._sending:
                transfer = end.transfer or (end.queue[-1] if end.queue else None)
                if transfer is None or turns[transfer.chunk] < transfer.turn:
                    continue
                if end.link.can_send:
                    if end.transfer is None:
                        end.take()
                    data = (target if transfer.turn else source)[transfer.start : transfer.stop]
                    if end.link.send(end.stream, data, transfer):
                        end.transfer = end.own.pop() if end.own else None
                        left, self._sent = left - 1, self._sent + 1
                        continue
                writers.append(end)
            for end in self._receiving:
                link, transfer = end.link, end.transfer
                if transfer is None and end.queue and (transfer := end.take()) is None and end.queue:
                    masks[link] = POLLIN
                if transfer is None or turns[transfer.chunk] != transfer.turn:
                    continue
                if link.can_receive or link.early:
                    start, stop, chunk, _, combines, _ = transfer
                    received = link.receive(
                        end.stream, stop - start, None if combines else target[start:stop]
                    )
                    if received is not None:
                        if combines:
                            combine(transfer, received)
                        link.release()
                        turns[chunk] += 1
                        end.transfer = end.own.pop() if end.own else None
                        left -= 1
                        continue
                masks[link] = POLLIN
            if left < before:
                self.moved = looked = perf_counter()
            elif perf_counter() - looked >= POLL_SECONDS:
                looked = perf_counter()
                for link in masks:  # an abort is too short to wake us
                    link.wake()
                for end in writers:
                    end.link.look_for_abort(self._stream.channel)
            elif writers and _queue_for_turns(writers, masks):
                yield None
            else:
                self.awaited = masks or self.awaited
                yield masks


def _queue_for_turns(writers: list[_End], masks: dict[Link, int]) -> bool:
    """Adds what they wait for to `masks`. Returns whether one of them can go on already."""
    ready = False
    for end in writers:
        link = end.link
        if end.transfer:  # or another connection may take the chunk
            link.queue(end.stream)
        masks[link] = masks.get(link, 0) | link.send_event
        # It heard so while receiving, or it is another's turn.
        ready |= link.can_send and link.send_event == POLLIN
    return ready


def _ends(
    by_peer: Mapping[int, list[Transfer]], links: Links, stream: Stream, striped: type[_End]
) -> list[_End]:
    ends = []
    for peer, transfers in by_peer.items():
        queue = transfers[::-1]
        if len(links[peer]) == 1 or len(queue) == 1:
            ends.append(_End(links[peer][0], stream, queue.pop(), queue))
        else:
            ends += _striped_ends(queue, links[peer], stream, striped)
    return ends


def _striped_ends(
    queue: list[Transfer], links: Sequence[Link], stream: Stream, kind: type[_End]
) -> list[_End]:
    ends: list = []
    for link in links[: len(queue)]:
        ends.append(
            kind(link, Stream(stream.channel, (stream.tag + len(queue) - 1) % ABORT), queue.pop(), queue)
        )
    expected, every = {(stream.tag + number) % ABORT: each for number, each in enumerate(queue)}, set(ends)
    for end in ends:
        if kind is _StripedSender:
            end.tag = stream.tag
        else:
            end.expected, end.open = expected, every
    return ends
