"""Takes the place of the GPU and of NCCL. The engine, the agreement and the C plugin stay real.

A call asks the plugin as NCCL does, does its arithmetic on Gloo at once, and is booked on a make-believe
stream for as long as its arm takes. Events read that stream, on a clock of their own.
"""

import os
import time

import torch
import torch.distributed as dist

from dynamiccl.nccl.plugin import LIBRARY
from dynamiccl.runtime import torch_api
from dynamiccl.runtime.nccl import gpu
from tests.nccl.caller import CELLS, Communicator

COSTS = {"ring/ll": 10, "ring/simple": 15, "tree/simple": 20}
STOCK_CHOICE = "ring/ll"
CONNECT_SECONDS = 0.1
COLLECTIVES = {"allreduce_": "all_reduce", "broadcast_": "broadcast", "_allgather_base_": "all_gather"}


class Stream:
    def __init__(self):
        self.free_at = 0.0
        self.clock_offset = 1000.0 * os.getpid()


class Event:
    def __init__(self, stream):
        self.record(stream)

    def record(self, stream):
        self.time = stream.free_at = max(stream.free_at, time.perf_counter())
        self.reading = self.time + stream.clock_offset

    def query(self):
        return time.perf_counter() >= self.time

    def synchronize(self):
        time.sleep(max(0.0, self.time - time.perf_counter()))

    def elapsed_time(self, other):
        assert self.query() and other.query()
        return 1000 * (other.reading - self.reading)


class StandIn:
    def __init__(self):
        self.stream = Stream()
        self.costs = dict(COSTS)
        self.seconds = {}
        self.usual_seconds = 0.012
        self.asks_plugin = True
        self.capturing = False
        self.free_nbytes = 10 << 30
        self.completes = True
        self.cuda_calls = 0
        self.choices = []
        """What NCCL would have run, for every call."""
        self._opening_event = None
        self._communicators, self._finishes, self._connected = {}, {}, set()

    def install(self):
        stock_of = torch_api.stock_of
        torch_api.stock_of = lambda name: self._wrap(name, stock_of(name))
        gpu.is_nccl = lambda backend: isinstance(backend, dist.ProcessGroupGloo)
        gpu.capturing = self._begin_call
        gpu.record_event = self._record_event
        gpu.prepare_reader = lambda device: None
        gpu.is_completed = self._is_completed
        gpu.free_nbytes = lambda device: self.free_nbytes

    def _begin_call(self, device):
        """The engine asks about capture first, so an event from here on belongs to the call."""
        self._opening_event = None
        self.cuda_calls += 1
        return self.capturing

    def _record_event(self, device):
        self._opening_event = Event(self.stream)
        self.cuda_calls += 1
        return self._opening_event

    def _is_completed(self, boxed):
        self.cuda_calls += 1
        return self.completes and time.perf_counter() >= self._finishes[id(boxed)]

    def _choose(self, group, collective, nbytes):
        if os.environ.get("NCCL_TUNER_PLUGIN") != str(LIBRARY.resolve()) or not self.asks_plugin:
            return STOCK_CHOICE, 0
        if group not in self._communicators:
            self._communicators[group] = Communicator(int(group.group_name) + 77, group.size())
        return self._communicators[group].ask(nbytes, collective, self.costs)

    def _wrap(self, name, stock):
        if name not in COLLECTIVES:
            return stock

        def call(keys, args):
            gather = name == "_allgather_base_"
            group = torch_api.unbox_group(args[2 if gather else 1])
            pair, channels = self._choose(
                group, COLLECTIVES[name], (args[0] if gather else args[0][0]).nbytes
            )
            choice = f"{pair}/{channels}" if channels else pair
            if self.capturing:
                assert choice == STOCK_CHOICE
                return args[0], torch_api.finished_work()
            self.choices.append(choice)

            # Straight to the backend, so that dynamiccl does not see it.
            everyone = torch.zeros(group.size(), 2)
            everyone[group.rank()] = torch.tensor([CELLS.index(pair), channels])
            torch_api.backend_of(group, "cpu").allreduce([everyone]).wait()
            assert everyone.eq(everyone[0]).all(), "the ranks chose differently, so NCCL hangs"
            if not gather and args[0][0].dtype is torch.float8_e4m3fn:  # which Gloo lacks
                args = [args[0][0].view(torch.uint8)], *args[1:]
            result = stock(keys, args)
            torch_api.unbox_work(result[1]).wait()

            # The stream reaches the call only now, so that a busy machine does not change an arm's time.
            opening = self._opening_event or Event(self.stream)
            opening.record(self.stream)
            self._opening_event = None
            self.stream.free_at += self.seconds.get(choice, self.usual_seconds)
            self.stream.free_at += 0 if pair in self._connected else CONNECT_SECONDS
            self._connected.add(pair)
            self._finishes[id(result[1])] = self.stream.free_at
            return result

        return call
