"""Numbers a group's calls, tuned or not, and keeps a digest after each, for ranks to compare."""

from array import array

# More than an interval's calls, which is the furthest that one rank can be ahead of another.
KEPT = 1 << 14


class Digests:
    def __init__(self) -> None:
        self.count = self.latest = 0
        self._kept = array("q", [0])

    def add(self, signature: int) -> None:
        self.count += 1
        self.latest = (self.latest * 0x2545F4914F6CDD1D + signature + 1) % (2**61 - 1)
        if (place := self.count % KEPT) == len(self._kept):
            self._kept.append(self.latest)
        else:
            self._kept[place] = self.latest

    def undo(self) -> None:
        self.count -= 1
        self.latest = self._kept[self.count % KEPT]

    def after(self, count: int) -> int | None:
        return self._kept[count % KEPT] if 0 <= self.count - count < KEPT - 1 else None
