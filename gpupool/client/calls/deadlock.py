"""Fails the calls of a worker that waits on itself through other pools, where it would otherwise wait for ever.

A worker *waits on* a pool while it has a call open there and computes nothing. That covers every way of waiting.
A thread in the worker reports the wait to the worker's own coordinator, and follows other workers' reports from pool
to pool. It is a deadlock if they lead back to this worker, and every worker on the way is waiting or idle. An idle
worker is no help: it would have taken the call by now, unless that is pinned elsewhere or needs every worker.
"""

import os
import time
from contextlib import suppress
from functools import cache, partial

from gpupool import context
from gpupool.client.connection.connection import Connection
from gpupool.client.connection.link import connection_to, connections
from gpupool.client.monitoring import pool_stats
from gpupool.errors import PoolBroken
from gpupool.protocol.messages import Failure, Waiting, WorkerSetup
from gpupool.protocol.stats import WorkerStats
from gpupool.reentry import start_thread

_ROUND = 0.5  # seconds between looks
_ROUNDS_STUCK = 3  # in a row, before it counts as a deadlock
# The share of a core below which a worker counts as waiting. A loop that sleeps and polls takes less, and a worker
# that computes gets more, even on a crowded machine.
_MOST_COMPUTING = 0.1
_CYCLE = (
    "deadlock: this call waits for a pool whose workers are waiting, directly or through other pools, for this "
    "worker's own pool. Let calls between pools go one way only."
)
_CALL_IS_STUCK = Failure("deadlock", _CYCLE)
_QUESTION_IS_STUCK = Failure("deadlock", f"{_CYCLE} A broadcast still takes effect once those workers are free.")


@cache
def watch_for_deadlocks() -> None:
    """Starts the watch, in a worker that is about to call a pool."""
    assert context.worker is not None
    start_thread(partial(_watch, context.worker.setup), may_be_greenlet=False)


def _watch(worker: WorkerSetup) -> None:
    reported, stuck_before, rounds_stuck = None, None, 0
    while True:
        waited_on = _wait_a_round()
        with suppress(PoolBroken, OSError):
            address = waited_on.address if waited_on else None
            if address != reported:
                connection_to(worker.address).send(Waiting(worker.peer, address))
                reported = address
            stuck = _stuck_workers(waited_on.address, worker.address) if waited_on else None
            rounds_stuck = rounds_stuck + 1 if stuck == stuck_before else 1
            stuck_before = stuck
            if waited_on and stuck and rounds_stuck % _ROUNDS_STUCK == 0:
                waited_on.fail_calls(_CALL_IS_STUCK)
                # A broadcast cannot be taken back, so it fails only if failing the calls has freed no worker.
                if rounds_stuck > _ROUNDS_STUCK:
                    waited_on.fail_questions(_QUESTION_IS_STUCK)


def _wait_a_round() -> Connection | None:
    """Sleeps, and returns a connection that this worker has been waiting on all the while."""
    before, computed = {each: each.open_calls() for each in connections()}, time.process_time()
    time.sleep(_ROUND)
    if time.process_time() - computed > _MOST_COMPUTING * _ROUND:
        return None
    return next((each for each, calls in before.items() if calls & each.open_calls()), None)


def _stuck_workers(start: str, own_pool: str) -> dict[str, list[WorkerStats]] | None:
    """Gives the workers of each pool on the way from `start` back to this worker, or None if any of them can go on."""
    seen: dict[str, list[WorkerStats]] = {}
    unvisited, leads_here = {start}, False
    while unvisited:
        address = unvisited.pop()
        try:
            seen[address] = pool_stats(connection_to(address)).workers
        except PoolBroken:
            return None
        for worker in seen[address]:
            if worker.state == "idle":
                continue
            if worker.waiting_on is None or worker.state not in ("busy", "loading"):
                return None
            leads_here |= address == own_pool and worker.pid == os.getpid()
            unvisited |= {worker.waiting_on} - seen.keys()
    return seen if leads_here else None
