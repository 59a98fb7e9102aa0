"""The records that `Pool.stats()` returns."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from math import inf
from typing import TypeVar

from gpupool.protocol.gpus import GpuStats, read_gpus

K = TypeVar("K", int, str)

# The upper bounds of a histogram's buckets, in seconds.
BOUNDS = (1e-4, 2.5e-4, 5e-4, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, inf)
FUNCTIONS = "functions"  # the name under which the calls that go to no resident are counted


@dataclass(frozen=True)
class Histogram:
    """How long a number of events took, counted in the buckets of `BOUNDS`."""

    counts: list[int]  # for each of BOUNDS, the events that took longer than the previous bound, and at most this one
    seconds: float  # the sum of all the times

    @property
    def count(self) -> int:
        return sum(self.counts)

    @property
    def mean(self) -> float:
        return self.seconds / max(self.count, 1)

    @property
    def buckets(self) -> dict[float, int]:
        """For each bound in seconds, the number of events that took no longer."""
        return dict(zip(BOUNDS, accumulate(self.counts), strict=True))

    def plus(self, other: "Histogram", times: int = 1) -> "Histogram":
        """Returns the sum of the two, or with `times=-1` their difference."""
        counts = [own + times * its for own, its in zip(self.counts, other.counts, strict=True)]
        return Histogram(counts, self.seconds + times * other.seconds)


@dataclass(frozen=True)
class ResidentStats:
    """The calls to one resident, or to all plain functions. Each item of a map counts as a call."""

    calls: int  # that have ended, in any way
    errors: dict[str, int]  # by kind: raised, lost, timeout, overloaded, cancelled, startup or invalid
    queued: int  # at this moment
    running: int  # at this moment
    batch_sizes: dict[int, int]  # how many batches have had each number of rows
    max_batch: int | None  # the most rows that a batch may have; None until one has run
    queue_time: Histogram  # of each call, from reaching the coordinator until a worker took it
    copy_time: Histogram  # of each call or batch: the worker's reading of arguments and writing of results
    model_time: Histogram  # of each call or batch: the model's run, or the user's code
    loaded_in: list[int]  # the indices of the workers that now have the resident, with none of its sessions freed
    reload_time: Histogram  # of each time that a worker has loaded a freed session again

    @property
    def mean_rows(self) -> float:
        return mean_rows_of(self.batch_sizes)

    def plus(self, other: "ResidentStats", times: int = 1) -> "ResidentStats":
        """Returns the sum of the two, or with `times=-1` what has been counted since `other`."""
        return ResidentStats(
            self.calls + times * other.calls,
            sum_counts(self.errors, other.errors, times),
            self.queued + max(times, 0) * other.queued,
            self.running + max(times, 0) * other.running,
            sum_counts(self.batch_sizes, other.batch_sizes, times),
            self.max_batch or other.max_batch,
            self.queue_time.plus(other.queue_time, times),
            self.copy_time.plus(other.copy_time, times),
            self.model_time.plus(other.model_time, times),
            self.loaded_in,
            self.reload_time.plus(other.reload_time, times),
        )


@dataclass(frozen=True)
class WorkerStats:
    """One worker process at one moment."""

    index: int  # which its replacement takes over
    pid: int
    device: str
    state: str  # starting, loading, idle, busy or stopping
    completed: int  # items that have returned or raised in this worker
    busy_seconds: float = field(compare=False)  # spent with calls in hand
    # The address of the pool that this worker has been waiting on for a while, if any.
    waiting_on: str | None
    running: str | None  # the method or function that the worker is running, or the resident that it is building
    running_seconds: float = field(compare=False)  # spent so far in `running`


@dataclass(frozen=True)
class BatchStats:
    """All the batches that a pool has run."""

    count: int
    mean_rows: float
    sizes: dict[int, int]  # how many batches have had each number of rows
    padding_share: float  # the share of their cells that was padding
    failed_checks: int  # residents that failed a check after they had given merged or padded answers
    too_large: int  # batches that failed although their halves succeeded


@dataclass(frozen=True)
class PoolStats:
    """A pool at one moment. Counts are of items: a single call is one item."""

    coordinator_pid: int
    workers: list[WorkerStats]
    queued: int  # received by the coordinator, and not yet running
    running: int
    completed: int  # returned or raised
    failed: int  # ended by the pool: lost, timed out, refused or cancelled
    restarts: int  # workers that have been replaced
    lost_devices: list[str]  # one for each worker that was given up after it kept failing to start
    name: str  # a shared pool's, or else the program that started it
    is_shared: bool
    callers: int  # processes that are connected to the pool
    residents: list[str]  # their names
    # Seconds from reaching the coordinator to being answered, over the last 1,000 calls: p50, p95 and p99.
    latency: dict[str, float]
    batches: BatchStats
    by_resident: dict[str, ResidentStats]  # by name; calls to plain functions are under "functions"
    gpu_uuids: dict[str, str]  # by device
    failed_residents: dict[str, str] = field(default_factory=dict)  # by name, why new workers cannot build each

    @cached_property
    def gpus(self) -> list[GpuStats]:
        """The memory and use of the pool's GPUs. Reading this runs `nvidia-smi`, and it is empty if that fails."""
        return read_gpus(self.gpu_uuids)


def mean_rows_of(sizes: dict[int, int]) -> float:
    """Returns the mean size of a batch, from how many batches have had each size."""
    return sum(rows * times for rows, times in sizes.items()) / max(sum(sizes.values()), 1)


def sum_counts(counts: dict[K, int], others: dict[K, int], times: int = 1) -> dict[K, int]:
    """Adds `others` to `counts`, or with `times=-1` subtracts them. Keys with no count left are dropped."""
    total = Counter(counts)
    total.update({key: times * count for key, count in others.items()})
    return dict(sorted((+total).items()))
