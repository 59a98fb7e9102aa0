"""Counts each resident's calls, and reads the core's state into the records of `Pool.stats()`."""

from bisect import bisect_left
from collections import Counter, defaultdict, deque
from collections.abc import Iterable

from gpupool.coordinator.core.residents import Resident
from gpupool.coordinator.core.state import ENDING, SERVES_PINS, STARTING, Flight, OpenCall, Worker
from gpupool.protocol.journal import Phase
from gpupool.protocol.messages import INITIALIZER, BatchSize, CallKind, Finished, Submit, Update
from gpupool.protocol.stats import BOUNDS, FUNCTIONS, BatchStats, Histogram, ResidentStats, WorkerStats, mean_rows_of

Names = dict[int | None, str]  # by resident, where None stands for plain functions


class Times:
    """A histogram that is being filled."""

    __slots__ = ("counts", "seconds")

    def __init__(self) -> None:
        self.counts = [0] * len(BOUNDS)
        self.seconds = 0.0

    def add(self, seconds: float, count: int) -> None:
        """Counts `count` events that took `seconds` each."""
        self.counts[bisect_left(BOUNDS, seconds)] += count
        self.seconds += seconds * count

    def read(self) -> Histogram:
        return Histogram(self.counts.copy(), self.seconds)


class Meter:
    """The counts for one resident, which `ResidentStats` explains."""

    __slots__ = ("batch_sizes", "calls", "copies", "errors", "max_batch", "model", "queue", "reloads")

    def __init__(self) -> None:
        self.calls = 0
        self.errors: Counter[str] = Counter()
        self.batch_sizes: Counter[int] = Counter()
        self.max_batch: int | None = None
        self.queue, self.copies, self.model, self.reloads = Times(), Times(), Times(), Times()

    def read(self, queued: int, running: int, loaded_in: list[int]) -> ResidentStats:
        errors, sizes = dict(sorted(self.errors.items())), dict(sorted(self.batch_sizes.items()))
        times = self.queue.read(), self.copies.read(), self.model.read()
        return ResidentStats(
            self.calls, errors, queued, running, sizes, self.max_batch, *times, loaded_in, self.reloads.read()
        )


class Meters:
    """All the pool's counts. They count whole dispatches where they can, as each step here slows every call."""

    def __init__(self) -> None:
        self.by_resident: defaultdict[int | None, Meter] = defaultdict(Meter)
        # The totals outlast the meters of unloaded residents.
        self.completed = self.failed = 0
        self.latencies: deque[float] = deque(maxlen=1000)
        self._batch_sizes: Counter[int] = Counter()
        self._cells = self._padding = 0
        self.too_large = 0  # batches that failed although their halves succeeded

    def count_runs(self, resident: int | None, report: Finished) -> None:
        meter = self.by_resident[resident]
        if runs := report.runs:
            for times, seconds in ((meter.model, report.run_seconds), (meter.copies, report.copy_seconds)):
                times.counts[bisect_left(BOUNDS, seconds / runs)] += runs
                times.seconds += seconds
        if report.raised:
            meter.errors["raised"] += report.raised

    def count_reload(self, resident: int | None, seconds: float) -> None:
        self.by_resident[resident].reloads.add(seconds, 1)

    def count_failure(self, resident: int | None, kind: str, items: int) -> None:
        self.failed += items
        self.by_resident[resident].calls += items
        self.by_resident[resident].errors[kind] += items

    def count_batch(self, request: Submit, size: BatchSize) -> None:
        assert request.batching is not None
        meter = self.by_resident[request.target.resident]
        meter.batch_sizes[size.rows] += 1
        meter.max_batch = request.batching.max_batch
        self._batch_sizes[size.rows] += 1
        self._cells += size.cells
        self._padding += size.padding

    def forget_all_but(self, residents: Iterable[int]) -> None:
        for key in self.by_resident.keys() - {None, *residents}:
            del self.by_resident[key]

    def read_latency(self) -> dict[str, float]:
        ordered = sorted(self.latencies)
        return {f"p{percent}": ordered[len(ordered) * percent // 100] for percent in (50, 95, 99) if ordered}

    def read_batches(self, failed_checks: int) -> BatchStats:
        sizes, padding_share = dict(sorted(self._batch_sizes.items())), self._padding / max(self._cells, 1)
        return BatchStats(sum(sizes.values()), mean_rows_of(sizes), sizes, padding_share, failed_checks, self.too_large)

    def read_residents(
        self, calls: Iterable[OpenCall], workers: list[Worker], names: Names
    ) -> dict[str, ResidentStats]:
        queued: Counter[int | None] = Counter()
        running: Counter[int | None] = Counter()
        for call in calls:
            queued[call.resident] += call.unfinished * call.weight
        for worker in workers:
            for flight in worker.flights:
                begun, under_way = _count_items(worker, flight)
                queued[flight.call.resident] -= begun
                running[flight.call.resident] += under_way
        return {
            name: self.by_resident[key].read(queued[key], running[key], _loaded_in(key, workers))
            for key, name in names.items()
            if key != INITIALIZER
        }


def _loaded_in(key: int | None, workers: list[Worker]) -> list[int]:
    have_it = (worker for worker in workers if key is None or (key in worker.built and key not in worker.freed))
    return sorted({worker.index for worker in have_it})


def distinct_names(residents: Iterable[Resident]) -> Names:
    """Names every resident. Of several with one name, the later ones get a number."""
    keys: dict[str, int | None] = {FUNCTIONS: None}
    for resident in residents:
        name, number = resident.name, 1
        while name in keys:
            number += 1
            name = f"{resident.name} #{number}"
        keys[name] = resident.key
    return {key: name for name, key in keys.items()}


def worker_stats(worker: Worker, names: Names, now: float) -> WorkerStats:
    if worker.state is STARTING:
        state = "starting"
    elif worker.state in ENDING:
        state = "stopping"
    elif worker.flights:
        state = "busy"
    else:
        state = "idle" if worker.state in SERVES_PINS else "loading"
    busy = worker.busy_seconds + (now - worker.flights[0].since if worker.flights else 0)
    what, since = _activity(worker, names, now)
    return WorkerStats(
        worker.index, worker.pid, worker.device, state, worker.completed, busy, worker.waiting_on, what, now - since
    )


def _activity(worker: Worker, names: Names, now: float) -> tuple[str | None, float]:
    """Returns what the worker is doing, and since when."""
    if worker.chore_resident is not None:
        note = " (an update)" if isinstance(worker.chore, Update) else ""
        return f"{names.get(worker.chore_resident)}{note}", worker.chore_since
    if not worker.flights:
        return None, now
    positions = [(flight, flight.page.progress()) for flight in worker.flights]
    running = [(flight, position.since) for flight, position in positions if position.phase != Phase.BETWEEN]
    flight, since = running[0] if running else (worker.flights[0], worker.flights[0].since)
    target = flight.call.request.target
    if target.resident is None:
        return target.method or "a function", min(since, now)
    method = "an attribute" if target.call_kind is CallKind.ATTRIBUTE else target.method or "__call__"
    return f"{names.get(target.resident)}: {method}", min(since, now)


def _count_items(worker: Worker, flight: Flight) -> tuple[int, int]:
    """Returns how many of the flight's items have begun, and how many of those are running."""
    position, weight = flight.page.progress(), len(flight.pieces) * flight.call.weight
    unrecorded = flight.unrecorded(position)
    least = 1 if flight is worker.flights[0] else 0  # a worker that is between two items still counts as running one
    running = min(max(position.under_way, least), unrecorded)
    return (len(flight.pieces[0]) - unrecorded + running) * weight, running * weight
