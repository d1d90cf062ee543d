"""Runs any plan for any message, moving whichever chunk can move."""

import select
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import lru_cache
from time import perf_counter
from zlib import crc32

from dynamiccl.debug import ignored
from dynamiccl.plans import Planner
from dynamiccl.plans.program import Program, compile_program
from dynamiccl.runtime.gloo.buffers import Arithmetic, arithmetic, bytes_of, is_flat, pack, scratch, unpack
from dynamiccl.runtime.messages import Message
from dynamiccl.transport.executor import POLL_SECONDS, Steps
from dynamiccl.transport.links import ABORT, Link, LinkError, Stream, blame

CACHED_PROGRAMS = 128
FLUSH_SECONDS = 2.0


class Plans:
    """What a group needs to run the plans for one map of the network."""

    def __init__(self, planner: Planner, rank: int, links: Mapping[int, Link], chunk_nbytes: int) -> None:
        self.rank, self.size, self.links = rank, planner.topology.size, links

        @lru_cache(CACHED_PROGRAMS)
        def program(arm: str, collective: str, root: int, nbytes: int, itemsize: int) -> tuple[Program, int]:
            plan = planner.plan(arm, collective, root)
            plan = replace(plan, chunk_nbytes=min(plan.chunk_nbytes, chunk_nbytes))
            return compile_program(plan, rank, nbytes // itemsize, itemsize), crc32(arm.encode())

        self.program = program


def announce_loss(channel: int, links: Iterable[Link], lost_rank: int) -> Steps:
    """Tells the peers that wait for this rank. The coordinator would too, but it may be the lost one."""
    deadline, waiting = perf_counter() + FLUSH_SECONDS, list(links)
    for link in waiting:
        link.abort(channel, lost_rank)
    while perf_counter() < deadline:
        links, waiting = waiting, []
        for link in links:
            with ignored(LinkError):
                waiting += [] if link.flush() else [link]
        if not waiting:
            return
        yield dict.fromkeys(waiting, select.POLLOUT)


class PlanRun:
    """One call. `digest` stands for it and for all of the group's calls before it."""

    def __init__(self, plans: Plans, arm: str, message: Message, channel: int, digest: int) -> None:
        self._plans, self._arm, self._message = plans, arm, message
        self._stream = Stream(channel, digest)
        self._awaited: Mapping[Link, int] = {}
        self.started = self.moved = 0.0
        """When it began, and when a chunk last came or went."""
        self.cold = False
        """One of its links had yet to carry a message near this size, so its time says little of the arm."""

    @property
    def awaited(self) -> list[int]:
        return [peer for peer, link in self._plans.links.items() if link in self._awaited]

    def steps(self, owns_inputs: bool) -> Steps:
        """With `owns_inputs`, the message's inputs are copies, which may be overwritten."""
        self.moved = perf_counter()
        plans, message = self._plans, self._message
        collective, inputs, outputs = message.collective, message.inputs, message.outputs
        nbytes, rank = message.nbytes, plans.rank
        program, code = plans.program(self._arm, collective, message.root, nbytes, message.itemsize)
        for peer in program.receipts:
            if nbytes > 2 * (link := plans.links[peer]).largest_message_nbytes:
                link.largest_message_nbytes, self.cold = nbytes, True
        self.started = perf_counter()  # compiling is done once, and is not the arm's time
        self._stream.tag = (self._stream.tag ^ code) % ABORT
        math = arithmetic(inputs[0].dtype, message.op) if message.op else None
        shard = slice(nbytes // plans.size * rank, nbytes // plans.size * (rank + 1))

        if collective == "all_gather":
            in_place = is_flat(outputs)
            source = target = bytes_of(outputs[0]) if in_place else scratch(nbytes)
            pack(inputs, source[shard])
        else:
            in_place = is_flat(inputs)
            source = target = bytes_of(inputs[0]) if in_place else pack(inputs, scratch(nbytes))
            if collective == "reduce_scatter" or (collective == "reduce" and rank != message.root):
                # The input must survive, so partial sums go elsewhere.
                target = scratch(nbytes) if in_place and not owns_inputs else source
                in_place, outputs = False, outputs if collective == "reduce_scatter" else ()
        try:
            yield from self._move(program, source, target, math)
        except BaseException as error:
            for link in plans.links.values():
                link.forget(self._stream)
            if isinstance(error, LinkError):
                raise blame(error, plans.links) from None
            raise
        if not in_place:
            unpack(target[shard] if collective == "reduce_scatter" else target, outputs)

    def _move(
        self, program: Program, source: memoryview, target: memoryview, math: Arithmetic | None
    ) -> Steps:
        links, stream = self._plans.links, self._stream
        # Each queue is reversed, so that its next transfer is its last.
        sending = [(links[peer], transfers[::-1]) for peer, transfers in program.sends.items()]
        receiving = [(links[peer], transfers[::-1]) for peer, transfers in program.receipts.items()]
        for link, _ in sending + receiving:
            link.wake()
        turns = [0] * program.chunks
        left, looked = program.transfers, 0.0
        while left:
            before = left
            for link, queue in sending:
                if queue and link.can_send:
                    start, stop, chunk, turn, _, _ = transfer = queue[-1]
                    if turns[chunk] >= turn and link.send(
                        stream, (target if turn else source)[start:stop], transfer
                    ):
                        queue.pop()
                        left -= 1
            for link, queue in receiving:
                if queue and (link.can_receive or link.early):
                    start, stop, chunk, turn, combine, final = queue[-1]
                    if turns[chunk] != turn:
                        continue
                    place = target[start:stop]
                    if (data := link.receive(stream, stop - start, None if combine else place)) is None:
                        continue
                    if combine:
                        assert math is not None
                        out = math.typed(place)
                        own = out if turn or source is target else math.typed(source[start:stop])
                        math.combine(own, math.typed(data), out=out)
                        if final and math.divide:
                            math.divide(out, self._plans.size, out=out)
                    link.release()
                    turns[chunk] += 1
                    queue.pop()
                    left -= 1
            if left < before:
                self.moved = perf_counter()
                continue
            sends = [link for link, queue in sending if queue and turns[queue[-1].chunk] >= queue[-1].turn]
            reads = [link for link, queue in receiving if queue and turns[queue[-1].chunk] == queue[-1].turn]
            if perf_counter() - max(self.moved, looked) >= POLL_SECONDS:
                looked = perf_counter()
                for link in reads:  # an abort is too short to wake us
                    link.wake()
                for link in sends:
                    link.look_for_abort(stream.channel)
            else:
                for link in sends:
                    link.queue(stream)
                masks = _masks(sends, reads)
                self._awaited = masks or self._awaited
                yield masks


def _masks(sends: list[Link], reads: list[Link]) -> dict[Link, int] | None:
    """What to poll for, or None if a link can go on already."""
    masks = {}
    for link in sends:
        if (
            link.can_send and link.send_event == select.POLLIN
        ):  # it heard so while receiving, or it is another's turn
            return None
        masks[link] = link.send_event
    for link in reads:
        masks[link] = masks.get(link, 0) | select.POLLIN
    return masks
