"""Notices when the network has moved since stock was measured, so that comparing with it would mislead."""

from dynamiccl.tuning.events import Measured

# Noise alone can move a small message's estimate by half.
STALE_RATIO = 2.0
MAX_WORKLOADS = 1024
MAX_ARMS = 64


class Staleness:
    def __init__(self) -> None:
        self._anchors: dict[tuple[str, str, int], tuple[float, dict[str, float]]] = {}
        """For each workload, when stock was measured and each arm's first estimate since."""

    def check(self, event: Measured) -> bool:
        """Whether the best arm is now far faster or slower than it was when stock was measured."""
        if event.stock_time is None:
            return False
        key = (event.group, event.collective, event.size)
        stock_time, anchors = self._anchors.pop(key, (None, {}))
        if stock_time != event.stock_time or len(anchors) > MAX_ARMS:
            anchors = {}
        anchors = event.estimates | anchors
        self._anchors[key] = event.stock_time, anchors
        if len(self._anchors) > MAX_WORKLOADS:
            del self._anchors[next(iter(self._anchors))]
        now, then = event.estimates.get(event.best), anchors.get(event.best)
        return bool(now and then and max(now / then, then / now) > STALE_RATIO)
