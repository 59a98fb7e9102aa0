"""Counts each resident's calls. A dispatch is counted as a whole where it can be, as every call pays for this."""

from bisect import bisect_left, bisect_right
from collections import Counter

from gpupool.protocol.stats import BOUNDS, Histogram, ResidentStats


class Times:
    """A histogram that is being filled."""

    __slots__ = ("_counts", "_seconds")

    def __init__(self) -> None:
        self._counts = [0] * len(BOUNDS)
        self._seconds = 0.0

    def add(self, seconds: float, count: int) -> None:
        """`count` events, which took `seconds` each."""
        self._counts[bisect_left(BOUNDS, seconds)] += count
        self._seconds += seconds * count

    def add_since(self, starts: list[float], end: float) -> None:
        """Events that ended together. It sorts `starts`."""
        starts.sort()
        left, bucket = len(starts), bisect_left(BOUNDS, end - starts[-1])
        self._seconds += end * left - sum(starts)
        while left:
            longer = bisect_right(starts, end - BOUNDS[bucket], 0, left)
            self._counts[bucket] += left - longer
            left, bucket = longer, bucket + 1

    def read(self) -> Histogram:
        return Histogram(self._counts.copy(), self._seconds)


class Meter:
    __slots__ = ("batch_sizes", "calls", "copies", "errors", "max_batch", "model", "queue")

    def __init__(self) -> None:
        self.calls = 0
        self.errors: Counter[str] = Counter()
        self.batch_sizes: Counter[int] = Counter()
        self.max_batch: int | None = None
        self.queue, self.copies, self.model = Times(), Times(), Times()

    def read(self, queued: int, running: int) -> ResidentStats:
        errors, sizes = dict(sorted(self.errors.items())), dict(sorted(self.batch_sizes.items()))
        times = self.queue.read(), self.copies.read(), self.model.read()
        return ResidentStats(self.calls, errors, queued, running, sizes, self.max_batch, *times)
