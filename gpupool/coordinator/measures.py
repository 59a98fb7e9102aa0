"""Turns the coordinator's state into `PoolStats` figures."""

from collections.abc import Collection

from gpupool.coordinator.state import Stage, Worker
from gpupool.wire.stats import WorkerStats


def worker_stats(worker: Worker, now: float) -> WorkerStats:
    if worker.stage in (Stage.STARTING, Stage.STOPPING):
        state = str(worker.stage.value)
    else:
        state = "busy" if worker.flights else "idle" if worker.serves_pins else "loading"
    busy = worker.busy_seconds + (now - worker.flights[0].since if worker.flights else 0)
    return WorkerStats(worker.index, worker.pid, worker.device, state, worker.completed, busy, worker.waiting_on)


def unstarted_items(worker: Worker) -> int:
    """Those that it has been sent, less those that have finished or are running."""
    return sum(flight.unfinished(worker.pages[flight.page]) for flight in worker.flights) - running_items(worker)


def running_items(worker: Worker) -> int:
    return sum(min(flight.unfinished(worker.pages[flight.page]), len(flight.pieces)) for flight in worker.flights[:1])


def percentiles(samples: Collection[float]) -> dict[str, float]:
    ordered = sorted(samples)
    return {f"p{rank}": ordered[len(ordered) * rank // 100] for rank in (50, 95, 99) if ordered}
