"""Fails the calls of a worker that waits on itself through other pools, where it would otherwise wait for ever.

A worker *waits on* a pool while it has a call open there and computes nothing. That covers every way of waiting.
A thread tells the worker's own coordinator of that, and follows such notes from pool to pool. If they lead back to
its own pool, and every worker on the way is waiting too, nothing can end.
"""

import time
from contextlib import suppress
from functools import cache, partial

from gpupool import context
from gpupool.client.connection.connection import Connection
from gpupool.client.connection.link import connection_to, connections
from gpupool.client.monitoring import pool_stats
from gpupool.errors import PoolBroken
from gpupool.protocol.messages import Failure, Waiting
from gpupool.protocol.stats import WorkerStats
from gpupool.reentry import start_thread

_ROUND = 0.5  # seconds between looks
_ROUNDS_STUCK = 3  # in a row, before it counts as a deadlock
_MOST_COMPUTING = 0.25  # the share of a core below which a worker counts as waiting
_DEADLOCK = Failure(
    "deadlock",
    "deadlock: this call waits for a pool whose workers are all waiting, directly or through other pools, for this "
    "worker's own pool. Let calls between pools go one way only.",
)


@cache
def watch_for_deadlocks() -> None:
    """Starts the watch, in a worker that is about to call a pool."""
    assert context.worker is not None
    start_thread(partial(_watch, context.worker), may_be_greenlet=False)


def _watch(worker: context.WorkerContext) -> None:
    told = None
    rounds: list[dict[str, list[WorkerStats]] | None] = []
    while True:
        waited_on = _wait_a_round()
        with suppress(PoolBroken, OSError):
            address = waited_on.address if waited_on else None
            if address != told:
                connection_to(worker.address).send(Waiting(worker.peer, address))
                told = address
            stuck = _stuck_workers(waited_on.address, worker.address) if waited_on else None
            rounds = [*rounds, stuck][-_ROUNDS_STUCK:]
            if waited_on and stuck and rounds == [stuck] * _ROUNDS_STUCK:
                waited_on.give_up(_DEADLOCK)
                rounds = []


def _wait_a_round() -> Connection | None:
    """Sleeps, and returns a connection that this worker has been waiting on all the while."""
    before, computed = {each: each.open_calls() for each in connections()}, time.process_time()
    time.sleep(_ROUND)
    if time.process_time() - computed > _MOST_COMPUTING * _ROUND:
        return None
    return next((each for each, calls in before.items() if calls & each.open_calls()), None)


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
