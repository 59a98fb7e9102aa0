"""What `Pool.stats()` returns."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class WorkerStats:
    index: int
    pid: int
    device: str
    state: str  # starting, loading, idle, busy or stopping
    completed: int
    busy_seconds: float = field(compare=False)
    # The address of the pool that this worker has been waiting on for a while, if any.
    waiting_on: str | None


@dataclass(frozen=True)
class BatchStats:
    count: int
    mean_rows: float
    sizes: dict[int, int]  # how many batches have had each number of rows
    padding_share: float
    failed_checks: int  # residents that failed a check after they had given merged or padded answers


@dataclass(frozen=True)
class PoolStats:
    """A pool at one moment. Counts are of items: a single call is one item."""

    coordinator_pid: int
    workers: list[WorkerStats]
    queued: int  # received by the coordinator, and not yet running
    running: int
    completed: int  # returned or raised
    failed: int  # ended by the pool: lost, timed out, refused or cancelled
    restarts: int
    lost_devices: list[str]
    name: str  # a shared pool's, or else the program that started it
    is_shared: bool
    callers: int
    residents: list[str]
    # Seconds from reaching the coordinator to being answered, over the last 1,000 calls: p50, p95 and p99.
    latency: dict[str, float]
    batches: BatchStats
