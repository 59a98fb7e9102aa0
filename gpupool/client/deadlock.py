"""Makes a worker that waits on itself through other pools raise, where it would otherwise wait for ever.

A worker that has waited a while tells its own coordinator what it waits on. It then follows those notes from
pool to pool. If they lead back to its own pool, and every worker on the way is waiting too, nothing can end.
"""

from collections.abc import Callable
from contextlib import suppress

from gpupool import context
from gpupool.client.connection import Connection
from gpupool.client.link import connection_to
from gpupool.client.monitoring import pool_stats
from gpupool.errors import GpuPoolError, PoolBroken
from gpupool.protocol.messages import Waiting
from gpupool.protocol.stats import WorkerStats

_PATIENCE = 0.25
_MOST_PATIENCE = 2.0

_waits: list[str] = []  # the pools that this worker's threads have been waiting on for a while


def wait_on(connection: Connection, block: Callable[[float | None], bool], timeout: float | None) -> bool:
    """Calls `block(timeout)`, which waits for the pool behind `connection`. A worker also watches for a deadlock."""
    if connection.inherited:
        connection.raise_if_ended()
    worker = context.worker
    if worker is None or timeout is not None:
        return block(timeout)
    if block(_PATIENCE):
        return True
    _waits.append(connection.address)
    try:
        _tell_own_pool(worker)
        before, patience = None, _PATIENCE
        while not block(patience):
            stuck = _stuck_workers(connection.address, worker.address)
            if stuck is not None and stuck == before:
                raise GpuPoolError(
                    "deadlock: this call waits for a pool whose workers are all waiting, directly or through "
                    "other pools, for this worker's own pool. Let calls between pools go one way only."
                )
            before, patience = stuck, _PATIENCE if stuck else min(2 * patience, _MOST_PATIENCE)
        return True
    finally:
        _waits.remove(connection.address)
        _tell_own_pool(worker)


def _tell_own_pool(worker: context.WorkerContext) -> None:
    """Reports what this worker waits on. It looks again after sending, as another thread's newer note may have gone
    first.
    """
    told = None
    with suppress(PoolBroken):
        while told != (first := _waits[:1]):
            connection_to(worker.address).send(Waiting(worker.peer, first[0] if first else None))
            told = first


def _stuck_workers(start: str, own: str) -> dict[str, list[WorkerStats]] | None:
    """Gives the workers of each pool on the way from `start` back to `own`, or None if any of them can still go on."""
    seen: dict[str, list[WorkerStats]] = {}
    unvisited = {start}
    while unvisited:
        address = unvisited.pop()
        try:
            seen[address] = pool_stats(connection_to(address)).workers
        except PoolBroken:
            return None
        if not seen[address]:
            return None
        for worker in seen[address]:
            if worker.waiting_on is None or worker.state not in ("busy", "loading"):
                return None
            unvisited |= {worker.waiting_on} - seen.keys()
    return seen if own in seen else None
