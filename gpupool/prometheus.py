"""A prometheus_client collector: `REGISTRY.register(PoolCollector(gpupool.shared()))`."""

from collections.abc import Iterator

from gpupool.client.pool import Pool
from gpupool.errors import GpuPoolError
from gpupool.protocol.host import resident_memory

try:
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
    from prometheus_client.registry import Collector
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("gpupool.prometheus needs prometheus_client: pip install prometheus_client") from error


class PoolCollector(Collector):
    """The figures are the whole pool's, so it does not matter which web worker is scraped."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool

    def collect(self) -> Iterator[Metric]:
        try:
            stats = self._pool.stats()
        except GpuPoolError:
            stats = None
        yield GaugeMetricFamily("gpupool_up", "Whether the pool answers", int(stats is not None))
        if stats is None:
            return
        yield GaugeMetricFamily("gpupool_queued", "Items waiting for a worker", stats.queued)
        yield GaugeMetricFamily("gpupool_running", "Items running", stats.running)
        yield GaugeMetricFamily("gpupool_lost_workers", "Workers given up for good", len(stats.lost_devices))
        yield CounterMetricFamily("gpupool_completed", "Items that returned or raised", stats.completed)
        yield CounterMetricFamily("gpupool_failed", "Items lost, timed out, refused or cancelled", stats.failed)
        yield CounterMetricFamily("gpupool_restarts", "Workers replaced", stats.restarts)

        latency = GaugeMetricFamily("gpupool_latency_seconds", "Over the last 1,000 calls", labels=["quantile"])
        for rank, seconds in stats.latency.items():
            latency.add_metric([str(int(rank[1:]) / 100)], seconds)
        labels = ["worker", "device"]
        busy = CounterMetricFamily("gpupool_worker_busy_seconds", "Time spent on calls", labels=labels)
        memory = GaugeMetricFamily("gpupool_worker_memory_bytes", "Resident memory", labels=labels)
        # During a reload an index has two workers, and the later one is the newer.
        for worker in {worker.index: worker for worker in stats.workers}.values():
            busy.add_metric([str(worker.index), worker.device], worker.busy_seconds)
            memory.add_metric([str(worker.index), worker.device], resident_memory(worker.pid))
        yield from (latency, busy, memory)
