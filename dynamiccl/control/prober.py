"""The coordinator's part in a probe: runs bandwidth tests between hosts, and works out their rates."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from dynamiccl.control.coordinator import Coordinator
from dynamiccl.control.link_server import MeasureBandwidth
from dynamiccl.network.discovery import Flow, Pair

TEST_SECONDS = 0.02
# TCP needs some round trips to reach a link's rate.
TEST_ROUND_TRIPS = 12
# Uplinks decide how a plan shares out the work, so they are measured for longer.
PRECISE_FACTOR = 2.5
# The start shows a shaper's burst and TCP's ramp, and not the link's rate.
IGNORED_SHARE = 0.25
LEAST_SHARED = 0.4
ATTEMPTS = 3
GUESSED_RATE = 100e6


class Prober:
    """Its `measure` serves one discovery."""

    def __init__(self, coordinator: Coordinator, rank_of_host: Sequence[int]) -> None:
        self._coordinator, self._rank_of_host = coordinator, rank_of_host
        self._latency = 0.0
        self._rates: dict[frozenset[int], float] = {}
        self.nbytes = 0

    def measure(self, pairs: list[Pair], precise: bool) -> list[Flow]:
        ranks = [(self._rank_of_host[a], self._rank_of_host[b]) for a, b in pairs]
        for _ in range(ATTEMPTS):
            seconds = self._test_seconds(precise)
            curves, latencies = self._test(ranks, seconds)
            # Flows that share a link add up to its rate only over a time when all of them ran.
            began = max(curve[0, 0] for curve in curves) + IGNORED_SHARE * seconds
            ended = min(min(curve[-1, 0], curve[0, 0] + seconds) for curve in curves)
            together = ended - began >= LEAST_SHARED * seconds
            if together and self._test_seconds(precise) < 2 * seconds:
                break
        rates = [_rate(curve, *((began, ended) if together else ()), seconds=seconds) for curve in curves]
        flows = [Flow(rates[2 * n], rates[2 * n + 1], latency) for n, latency in enumerate(latencies)]
        for pair, flow in zip(map(frozenset, ranks), flows, strict=True):
            self._rates[pair] = max(self._rates.get(pair, 0.0), flow.there, flow.back)
        return flows

    def _test_seconds(self, precise: bool) -> float:
        return max(TEST_SECONDS, 2 * self._latency * TEST_ROUND_TRIPS) * (PRECISE_FACTOR if precise else 1)

    def _test(self, pairs: list[Pair], seconds: float) -> tuple[list[NDArray], list[float]]:
        """Readings on our clock, there and back for each pair in turn, and each pair's latency."""
        peers: dict[int, list[tuple[int, float]]] = defaultdict(list)
        for a, b in pairs:
            # With room to spare: an earlier flow may have shared its link.
            rate = 2 * self._rates.get(frozenset((a, b)), GUESSED_RATE / 2)
            peers[a].append((b, rate))
            peers[b].append((a, rate))
        answers = self._coordinator.ask(
            {rank: MeasureBandwidth(tuple(each), seconds) for rank, each in peers.items()}
        )
        curves, latency = {}, {}
        for rank, each in peers.items():
            for (peer, _), (readings, seconds_away) in zip(each, answers[rank], strict=True):
                latency[peer, rank] = seconds_away
                curves[peer, rank] = np.array(readings) - [self._coordinator.clocks.offsets[rank], 0]
                self.nbytes += readings[-1][1]
        latencies = [min(latency[a, b], latency[b, a]) for a, b in pairs]
        self._latency = max(self._latency, *latencies)
        return [curves[way] for a, b in pairs for way in ((a, b), (b, a))], latencies


def _rate(curve: NDArray, *span: float, seconds: float) -> float:
    """The slope of the readings over the span, or else their average over the whole test."""
    times, nbytes = curve.T
    whole = float(nbytes[-1] / max(times[-1] - times[0], seconds))
    if not span:
        return whole
    moments = np.linspace(span[0], span[1], 32)
    slope = np.polyfit(moments - span[0], np.interp(moments, times, nbytes), 1)[0]
    return max(float(slope), whole / 100)
