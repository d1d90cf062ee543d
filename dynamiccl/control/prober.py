"""The coordinator's part in a probe: has hosts measure between them, and works out their rates."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import count, islice

import numpy as np
from numpy.typing import NDArray

from dynamiccl.constants import TUNING
from dynamiccl.control.coordinator import Coordinator
from dynamiccl.control.link_server import MeasureBandwidth, MeasureLatency, PrepareTest
from dynamiccl.debug import logger
from dynamiccl.network.flows import Flow, Pair
from dynamiccl.network.topology import LONG_SECONDS

TEST_SECONDS = 0.02
# The start shows a shaper's burst and TCP's ramp, and not the link's rate.
IGNORED_SHARE = 0.25
LEAST_SHARED = 0.4
# A near flow's window is fixed and small, so that it leaves no long queue for the next test.
LEAST_WINDOW_NBYTES = 64 << 10
# Flows take turns on a slow link, so it is tested until each has moved about a window.
LONGEST_SECONDS = 0.25
ATTEMPTS = 3
LEAST_RATE = 1e3
LONG_LINK_CONNECTIONS = 8
# A long link is full only for a while, between TCP's ramp and its first losses. It is read over this span.
SPAN_ROUND_TRIPS, LEAST_SPAN_SECONDS = 2, 0.05


class Prober:
    """The meter of one discovery. `entries` are for the rank of each host, whose ports are open."""

    def __init__(
        self,
        coordinator: Coordinator,
        rank_of_host: Sequence[int],
        entries: Mapping[int, dict],
        interfaces: int,
    ) -> None:
        self._coordinator, self._rank_of_host, self._entries = coordinator, rank_of_host, entries
        self._interfaces = interfaces
        self._latencies: dict[int, dict[int, float]] = defaultdict(dict)
        self._seconds, self._fastest = TEST_SECONDS, 0.0
        # Another group may be probing too, so the connections' numbers start anywhere.
        self._numbers = count(int.from_bytes(os.urandom(3)))
        self.nbytes = 0

    def latencies(self, pairs: list[Pair]) -> list[float]:
        peers, ranks = defaultdict(list), self._rank_of_host
        for a, b in pairs:
            peers[a].append(b)
        retry_seconds = self._coordinator.retry_seconds
        answers = self._coordinator.ask(
            {
                ranks[a]: MeasureLatency(tuple(self._entries[ranks[b]] for b in each), retry_seconds)
                for a, each in peers.items()
            }
        )
        for a, each in peers.items():
            for b, latency in zip(each, answers[ranks[a]], strict=True):
                self._latencies[a][b] = self._latencies[b][a] = latency
        return [self._latencies[a][b] for a, b in pairs]

    def flows(self, pairs: list[Pair], one_way: bool = False) -> list[list[Flow]]:
        round_trip = 2 * self._longest_latency(pairs)
        if round_trip < 2 * LONG_SECONDS:
            samples = [self._near_flows(pairs, one_way, round_trip)]
        else:
            connections = self._interfaces * -(-LONG_LINK_CONNECTIONS // len(pairs))
            span = max(SPAN_ROUND_TRIPS * round_trip, LEAST_SPAN_SECONDS)
            seconds = max(TUNING.test_round_trips * round_trip, 2 * span)
            curves, limited = self._test(pairs, one_way, connections, seconds, None)
            first, last = min(curve[0, 0] for curve in curves), max(curve[-1, 0] for curve in curves)
            starts = np.linspace(first, max(first, last - span), 2 * round(TUNING.test_round_trips))
            samples = [_flows(curves, limited, start, start + span) for start in starts]
        logger.debug("a test between hosts %s gives %s", pairs, samples)
        return samples

    def _near_flows(self, pairs: list[Pair], one_way: bool, round_trip: float) -> list[Flow]:
        for _ in range(ATTEMPTS):
            seconds = self._seconds / 2 if one_way else self._seconds
            window_nbytes = max(LEAST_WINDOW_NBYTES, int(4 * self._fastest * round_trip))
            curves, limited = self._test(pairs, one_way, self._interfaces, seconds, window_nbytes)
            # Flows that share a link add up to its rate only over a time when all of them ran.
            began = max(curve[0, 0] for curve in curves) + IGNORED_SHARE * seconds
            ended = min(curve[-1, 0] for curve in curves)
            flows = _flows(curves, limited, began, max(ended, began + LEAST_SHARED * seconds))
            self._fastest = max(self._fastest, *(flow.rate for flow in flows))
            slowest = min(flow.rate for flow in flows)
            needed = min(LEAST_WINDOW_NBYTES / slowest, LONGEST_SECONDS)
            if needed > 2 * self._seconds:
                self._seconds = min(2 * self._seconds, LONGEST_SECONDS)
            elif (lacking := LEAST_SHARED * seconds - (ended - began)) > 0:  # some started late
                self._seconds = min(self._seconds + 2 * lacking, 2 * self._seconds, LONGEST_SECONDS)
            elif 2 * self._fastest * round_trip < window_nbytes:
                break
        return flows

    def _longest_latency(self, pairs: list[Pair]) -> float:
        if unknown := [(a, b) for a, b in pairs if b not in self._latencies[a]]:
            self.latencies(unknown)
        return max(self._latencies[a][b] for a, b in pairs)

    def _test(
        self, pairs: list[Pair], one_way: bool, connections: int, seconds: float, window_nbytes: int | None
    ) -> tuple[list[NDArray], list[bool]]:
        """Readings on our clock, there and back for each pair in turn, and whether a core limited it."""
        peers, ranks = defaultdict(list), self._rank_of_host
        for a, b in pairs:
            numbers = tuple(islice(self._numbers, connections))
            peers[ranks[a]].append((self._entries[ranks[b]], numbers, True))
            peers[ranks[b]].append((self._entries[ranks[a]], numbers, not one_way))
        # In two steps, or the last flows would have to connect through the queues of the first.
        ask, retry_seconds = self._coordinator.ask, self._coordinator.retry_seconds
        ask({rank: PrepareTest(tuple(each), window_nbytes, retry_seconds) for rank, each in peers.items()})
        answers = ask(dict.fromkeys(peers, MeasureBandwidth(seconds)))
        readings = {rank: iter(answer[0]) for rank, answer in answers.items()}
        offsets, ends = self._coordinator.clocks.offsets, [(ranks[b], ranks[a]) for a, b in pairs]
        curves = [np.array(next(readings[rank])) - [offsets[rank], 0] for pair in ends for rank in pair]
        limited = [any(answers[rank][1] for rank in pair) for pair in ends]
        self.nbytes += int(sum(curve[-1, 1] for curve in curves))
        return curves, limited


def _flows(curves: list[NDArray], limited: list[bool], began: float, ended: float) -> list[Flow]:
    """The slope of each curve over this time."""
    moments = np.linspace(began, ended, 32)
    nbytes = np.array([np.interp(moments, *curve.T) for curve in curves])
    rates = np.maximum(np.polyfit(moments - began, nbytes.T, 1)[0], LEAST_RATE).tolist()
    return list(map(Flow, rates[::2], rates[1::2], limited))
