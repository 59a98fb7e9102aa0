"""Counts each resident's calls, and reads the core's state into the records of `Pool.stats()`."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Collection, Iterable, Mapping

from gpupool.coordinator.core.residents import Resident
from gpupool.coordinator.core.state import Flight, OpenCall, Stage, Worker
from gpupool.protocol.journal import Phase
from gpupool.protocol.messages import INITIALIZER, CallKind
from gpupool.protocol.stats import BOUNDS, FUNCTIONS, Histogram, ResidentStats, WorkerStats

Names = dict[int | None, str]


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


def distinct_names(residents: Iterable[Resident]) -> Names:
    """By key. Of several residents with one name, the later ones get a number."""
    keys: dict[str, int | None] = {FUNCTIONS: None}
    for resident in residents:
        name, number = resident.name, 1
        while name in keys:
            name = f"{resident.name} #{(number := number + 1)}"
        keys[name] = resident.key
    return {key: name for name, key in keys.items()}


def resident_stats(
    calls: Iterable[OpenCall], meters: Mapping[int | None, Meter], workers: Iterable[Worker], names: Names
) -> dict[str, ResidentStats]:
    queued: Counter[int | None] = Counter()
    running: Counter[int | None] = Counter()
    for call in calls:
        queued[call.request.target.resident] += call.unfinished * call.weight
    for worker in workers:
        for flight in worker.flights:
            key, (begun, under_way) = flight.pieces[0].call.request.target.resident, _count_items(worker, flight)
            queued[key] -= begun
            running[key] += under_way
    return {name: meters[key].read(queued[key], running[key]) for key, name in names.items() if key != INITIALIZER}


def worker_stats(worker: Worker, names: Mapping[int | None, str], now: float) -> WorkerStats:
    if worker.stage in (Stage.STARTING, Stage.STOPPING):
        state = str(worker.stage.value)
    else:
        state = "busy" if worker.flights else "idle" if worker.serves_pins else "loading"
    busy = worker.busy_seconds + (now - worker.flights[0].since if worker.flights else 0)
    what, since = _activity(worker, names, now)
    return WorkerStats(
        worker.index, worker.pid, worker.device, state, worker.completed, busy, worker.waiting_on, what, now - since
    )


def percentiles(samples: Collection[float]) -> dict[str, float]:
    ordered = sorted(samples)
    return {f"p{rank}": ordered[len(ordered) * rank // 100] for rank in (50, 95, 99) if ordered}


def _activity(worker: Worker, names: Mapping[int | None, str], now: float) -> tuple[str | None, float]:
    """What the worker is doing, and since when."""
    if worker.chore is not None:
        return f"{names.get(worker.chore)}{'' if worker.update is None else ' (an update)'}", worker.chore_since
    if not worker.flights:
        return None, now
    positions = [(flight, worker.pages[flight.page].progress()) for flight in worker.flights]
    running = [(flight, position.since) for flight, position in positions if position.phase != Phase.BETWEEN]
    flight, since = running[0] if running else (worker.flights[0], worker.flights[0].since)
    target = flight.pieces[0].call.request.target
    if target.resident is None:
        return target.method or "a function", min(since, now)
    method = "an attribute" if target.call_kind is CallKind.ATTRIBUTE else target.method or "__call__"
    return f"{names.get(target.resident)}: {method}", min(since, now)


def _count_items(worker: Worker, flight: Flight) -> tuple[int, int]:
    """How many of the flight's items have begun, and how many of those are running."""
    position, weight = worker.pages[flight.page].progress(), len(flight.pieces) * flight.pieces[0].call.weight
    unrecorded = flight.unrecorded(position)
    running = min(max(position.under_way, flight is worker.flights[0]), unrecorded)
    return (len(flight.pieces[0]) - unrecorded + running) * weight, running * weight
