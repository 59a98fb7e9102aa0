"""A prometheus_client collector: `REGISTRY.register(PoolCollector())`."""

import weakref
from collections.abc import Iterator, Mapping
from itertools import count
from typing import Any

from gpupool.client.pool import Pool
from gpupool.client.shared.pool import SharedPool, shared_pools
from gpupool.errors import GpuPoolError
from gpupool.protocol.host import resident_memory
from gpupool.protocol.stats import ResidentStats

try:
    from prometheus_client.core import Metric
    from prometheus_client.registry import Collector
    from prometheus_client.utils import floatToGoString
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("gpupool.prometheus needs prometheus_client: pip install prometheus_client") from error

_DEFAULT = "default"  # the name of the first pool that has none of its own
# These are exported from 0, so that a rate sees the first error of each kind.
_ERROR_KINDS = ("raised", "lost", "timeout", "overloaded", "cancelled")
_ROW_BOUNDS = (*(1 << power for power in range(11)), float("inf"))
_FAMILIES = {
    "up": ("gauge", "Whether the pool answers"),
    "queued": ("gauge", "Items waiting for a worker"),
    "running": ("gauge", "Items running"),
    "lost_workers": ("gauge", "Workers given up"),
    "failed_residents": ("gauge", "Residents that new workers cannot build"),
    "completed": ("counter", "Items that returned or raised"),
    "failed": ("counter", "Items lost, timed out, refused or cancelled"),
    "restarts": ("counter", "Workers replaced"),
    "batches_too_large": ("counter", "Batches that failed although their halves succeeded"),
    "latency_seconds": ("gauge", "Over the last 1,000 calls"),
    "worker_busy_seconds": ("counter", "Time spent on calls"),
    "worker_memory_bytes": ("gauge", "Resident memory"),
    "resident_calls": ("counter", "Calls that have ended, in any way"),
    "resident_errors": ("counter", "Calls that raised, or that the pool ended"),
    "resident_queued": ("gauge", "Calls waiting for a worker"),
    "resident_running": ("gauge", "Calls running"),
    "resident_batch_rows": ("histogram", "Rows in a batch"),
    "resident_queue_seconds": ("histogram", "A call's wait for a worker"),
    "resident_copy_seconds": ("histogram", "A worker's copying of arguments and results, for a call or batch"),
    "resident_model_seconds": ("histogram", "Time in the model or method, for a call or batch"),
    "resident_loaded": ("gauge", "Workers in which it is loaded"),
    "resident_reload_seconds": ("histogram", "A worker's loading of a session that it had freed"),
    "gpu_memory_used_bytes": ("gauge", "Memory in use on the GPU, by all processes"),
    "gpu_memory_total_bytes": ("gauge", "The GPU's memory"),
    "gpu_utilization_ratio": ("gauge", "The share of recent time in which the GPU ran a kernel"),
}

Labels = dict[str, str]
Sample = tuple[str, str, Labels, float | None]  # the family, the suffix, the labels, and the value if it is known

_given_names: weakref.WeakKeyDictionary[Pool, str] = weakref.WeakKeyDictionary()


class PoolCollector(Collector):
    """Exports a pool, a dict of pools by name, or by default every shared pool that this process has used.

    The figures are the whole pool's, so it does not matter which web worker is scraped. Neither registering nor
    scraping starts a pool.

    The `pool` label is a shared pool's name, or the dict's key. Pools with no name get "default", "pool 2" and so on.
    Prefer one collector to several: each repeats the metrics' headers, which strict parsers refuse.
    """

    def __init__(self, pools: Pool | Mapping[str, Pool] | None = None) -> None:
        named = {_name_of(pools): pools} if isinstance(pools, Pool) else pools
        is_valid = isinstance(named, Mapping) and all(
            isinstance(name, str) and isinstance(pool, Pool) for name, pool in named.items()
        )
        if named is not None and not is_valid:
            raise TypeError(f"PoolCollector takes a pool, or a dict of pools by name, not {pools!r}")
        self._pools = None if named is None else dict(named)

    def describe(self) -> list[Metric]:
        """Claims the metrics' names only for the default pool, as a registry refuses two claims to one name."""
        return list(_families().values()) if self._pools is None or _DEFAULT in self._pools else []

    def collect(self) -> Iterator[Metric]:
        families = _families()
        pools = {_name_of(pool): pool for pool in shared_pools()} if self._pools is None else self._pools
        for name, pool in pools.items():
            for family, suffix, labels, value in _samples(pool):
                if name != _DEFAULT or family.startswith(("resident_", "gpu_")):  # the default's totals have no label
                    labels = {"pool": name, **labels}
                if value is not None:
                    families[family].add_sample(f"gpupool_{family}{suffix}", labels, value)
        return (family for family in families.values() if family.samples)


def _name_of(pool: Pool) -> str:
    """A shared pool's own name, or else the first of "default", "pool 2" and so on that no running pool has."""
    if isinstance(pool, SharedPool) and pool._link.name:
        return pool._link.name
    if pool not in _given_names:
        taken = {name for other, name in _given_names.items() if other._is_running}
        names = (_DEFAULT if number == 1 else f"pool {number}" for number in count(1))
        _given_names[pool] = next(name for name in names if name not in taken)
    return _given_names[pool]


def _families() -> dict[str, Metric]:
    return {name: Metric(f"gpupool_{name}", text, kind) for name, (kind, text) in _FAMILIES.items()}


def _samples(pool: Pool) -> Iterator[Sample]:
    try:
        stats = pool._stats_unless_ended()
    except GpuPoolError:
        yield "up", "", {}, 0
        return
    yield "up", "", {}, 1
    yield "queued", "", {}, stats.queued
    yield "running", "", {}, stats.running
    yield "lost_workers", "", {}, len(stats.lost_devices)
    yield "failed_residents", "", {}, len(stats.failed_residents)
    yield "completed", "_total", {}, stats.completed
    yield "failed", "_total", {}, stats.failed
    yield "restarts", "_total", {}, stats.restarts
    yield "batches_too_large", "_total", {}, stats.batches.too_large
    for rank, seconds in stats.latency.items():
        yield "latency_seconds", "", {"quantile": str(int(rank[1:]) / 100)}, seconds
    # During a reload an index has two workers, and the later one is the newer.
    for worker in {worker.index: worker for worker in stats.workers}.values():
        labels = {"worker": str(worker.index), "device": worker.device}
        yield "worker_busy_seconds", "_total", labels, worker.busy_seconds
        yield "worker_memory_bytes", "", labels, resident_memory(worker.pid)
    for gpu in stats.gpus:
        yield "gpu_memory_used_bytes", "", {"device": gpu.device}, gpu.memory_used
        yield "gpu_memory_total_bytes", "", {"device": gpu.device}, gpu.memory_total
        yield "gpu_utilization_ratio", "", {"device": gpu.device}, gpu.utilization
    for name, resident in stats.by_resident.items():
        yield from _resident_samples({"resident": name}, resident)


def _resident_samples(labels: Labels, stats: ResidentStats) -> Iterator[Sample]:
    yield "resident_calls", "_total", labels, stats.calls
    for kind, errors in (dict.fromkeys(_ERROR_KINDS, 0) | stats.errors).items():
        yield "resident_errors", "_total", {**labels, "kind": kind}, errors
    yield "resident_queued", "", labels, stats.queued
    yield "resident_running", "", labels, stats.running
    yield "resident_loaded", "", labels, len(stats.loaded_in)
    sizes = stats.batch_sizes.items()
    buckets = {bound: sum(times for rows, times in sizes if rows <= bound) for bound in _ROW_BOUNDS}
    yield from _histogram("resident_batch_rows", labels, buckets, sum(rows * times for rows, times in sizes))
    times = {"queue": stats.queue_time, "copy": stats.copy_time, "model": stats.model_time, "reload": stats.reload_time}
    for stage, histogram in times.items():
        yield from _histogram(f"resident_{stage}_seconds", labels, histogram.buckets, histogram.seconds)


def _histogram(family: str, labels: Labels, buckets: Mapping[Any, int], total: float) -> Iterator[Sample]:
    for bound, so_far in buckets.items():
        yield family, "_bucket", {**labels, "le": floatToGoString(bound)}, so_far  # type: ignore[no-untyped-call]
    yield family, "_count", labels, buckets[float("inf")]
    yield family, "_sum", labels, total
