"""Finds the job's step in its sequence of calls, and cuts intervals into whole steps."""

from collections import deque
from itertools import count, pairwise

from dynamiccl.constants import TUNING
from dynamiccl.tuning.intervals import Key, Sample, Span, size_class


class StepDetector:
    def __init__(self) -> None:
        self._letters: dict[tuple[str, int], str] = {}
        self._history = ""
        """The latest calls, each as its letter."""
        self._depths = deque([1], TUNING.recent_rounds)
        self.step_calls = 1.0
        self.step_nbytes = self._slack_nbytes = 0
        self.recent_step_seconds = deque([0.0], TUNING.recent_rounds)
        self.nbytes_per_step: dict[Key, float] = {}

    def record(self, calls: list[tuple[str, int]], seconds: float, depth: int = 1) -> None:
        """`calls` are the collective and bytes of those made, in order, in the last `seconds`."""
        latest = calls[-TUNING.history_calls :]
        unused = (letter for letter in map(chr, count()) if letter not in self._history)
        letters = dict(zip(set(latest) - self._letters.keys(), unused, strict=False)) | self._letters
        self._history = (self._history + "".join(map(letters.__getitem__, latest)))[-TUNING.history_calls :]
        self._letters = {call: letter for call, letter in sorted(letters.items()) if letter in self._history}
        self._depths.append(depth)
        sizes = {letter: nbytes for (_, nbytes), letter in self._letters.items()}
        least = max(sizes.values()) // TUNING.minor_call_ratio
        major = self._history.translate({ord(letter): None for letter in sizes if sizes[letter] < least})
        period = _period(major)
        # Calls that are in flight together are one step, even if all are alike.
        repeats = (
            min(max(self._depths), TUNING.most_timed_calls) * len(major) // (period * len(self._history))
        )
        step = [sizes[letter] for letter in major[-period:]] * max(1, repeats)
        steps = len(major) / len(step)
        self.step_nbytes, self._slack_nbytes = sum(step), min(step) // 2
        self.step_calls = len(self._history) / steps
        self.recent_step_seconds.append(seconds / len(calls) * self.step_calls)
        self.nbytes_per_step = {}
        for (collective, nbytes), letter in self._letters.items():
            key, times = (collective, size_class(nbytes)), self._history.count(letter)
            self.nbytes_per_step[key] = self.nbytes_per_step.get(key, 0) + nbytes * times / steps

    def split(
        self, interval_seconds: float, busy_seconds: float, round_trip_seconds: float = 0.0
    ) -> tuple[int, int]:
        """The timed and the untimed steps of an interval of at most this length, if a round allows.

        `busy_seconds` is what a step's collectives should take, which is all there is to go by at first.
        """
        step_seconds = max(self.recent_step_seconds[-1], busy_seconds, 1e-6)
        timed = min(TUNING.timed_seconds / step_seconds, TUNING.most_timed_calls / self.step_calls)
        timed = max(1, int(timed))
        untimed = min(interval_seconds / step_seconds - timed, TUNING.most_untimed_calls / self.step_calls)
        if round_trip_seconds > TUNING.stall_share * timed * step_seconds:
            untimed = max(untimed, timed + min(round_trip_seconds / step_seconds, TUNING.most_timed_calls))
        return timed, max(0, int(untimed))

    def overhang(self, timed: list[Sample]) -> Span:
        """The first of these calls, if they ended a step, and so shared the links with untimed ones."""
        first = timed[: round(self.step_calls)] if max(self._depths) > 1 else []
        for ended, (earlier, later) in enumerate(pairwise(call.arrival for call in first), 1):
            if earlier and later and later - earlier > self.recent_step_seconds[-1] / 2 > 0:
                return Span(ended, sum(call.nbytes for call in first[:ended]))
        return Span(0, 0)

    def span(self, steps: int) -> Span:
        """Counted in bytes, so that a stray small call does not shift it. The calls are a safeguard."""
        if not steps:
            return Span(0, 0)
        return Span(int(2 * steps * self.step_calls) + 4, steps * self.step_nbytes - self._slack_nbytes)


def _period(letters: str) -> int:
    """The period of the longest recent stretch that repeats at least twice."""
    while len(letters) >= 2:
        period = letters.find(letters[: (len(letters) + 1) // 2], 1)
        if period > 0 and letters[period:] == letters[:-period]:
            return period
        if len(letters) <= TUNING.aperiodic_calls:
            break
        letters = letters[len(letters) // 4 :]
    return TUNING.aperiodic_calls
