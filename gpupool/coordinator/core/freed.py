"""Keeps calls away from the workers that have freed their session, so that several GPUs can hold different models.

A worker that has freed a session *shuns* that session's calls: it leaves them to a worker that has the session loaded.
It stops shunning them, and so loads the session again, in these cases:

- No worker has the session loaded. One whose running call has taken several times as long as a load does not count.
- The worker has idled beside such calls for as long as the load takes. So waiting never costs more than loading would.
"""

import logging
import math
from collections.abc import Iterable

from msgspec import Struct

from gpupool.coordinator.core.queue import Lane
from gpupool.coordinator.core.state import SERVING, PoolState, Worker
from gpupool.protocol.messages import Freed

_LEAST_SLEEP = 1e-3  # seconds
_STUCK_AFTER = 4  # a worker whose call has run for this many loads' time is not waited for
# The time that a worker spends on reloads is judged over at least this many seconds and reloads.
_PERIOD, _FEWEST_RELOADS = 10.0, 4
_LOG_EVERY = 600.0  # seconds between warnings


class _Reloads(Struct):
    """How often and how long one seat's workers have loaded freed sessions again, since some time."""

    since: float
    count: int = 0
    seconds: float = 0.0


class FreedSessions:
    """What the scheduler knows of the sessions that workers have freed."""

    def __init__(self, pool: PoolState) -> None:
        self._workers = pool.workers
        self._log = pool.log
        self.are_any = False  # some worker has freed a session; until then, no call pays for any of this
        self.standing_by: list[Worker] = []  # the idle workers that have left waiting calls to others
        self._now = 0.0  # when the last round of decisions began
        self._reloads: dict[int, _Reloads] = {}  # by seat
        self._logged_at = -math.inf

    def note(self, worker: Worker, news: Freed, now: float) -> None:
        """Takes a worker's `Freed`. Time that the worker has spent loading counts against no call's timeout."""
        if worker.loading_since is not None:
            worker.loaded_at = now
            for flight in worker.flights:
                if flight.page.claimed_at():
                    flight.loading_seconds += now - worker.loading_since
        worker.freed = news.residents
        worker.loading_since = now if news.is_loading else None
        self.are_any |= bool(news.residents)
        if news.reloaded is not None:
            self._watch_reloads(worker, news.reloaded[1], now)

    def _watch_reloads(self, worker: Worker, seconds: float, now: float) -> None:
        """Warns if a worker spends over half of its time loading sessions that it had freed."""
        recent = self._reloads.setdefault(worker.index, _Reloads(now - seconds))
        recent.count, recent.seconds = recent.count + 1, recent.seconds + seconds
        period = now - recent.since
        if period >= _PERIOD and recent.count >= _FEWEST_RELOADS:
            del self._reloads[worker.index]
            if recent.seconds > period / 2 and now >= self._logged_at + _LOG_EVERY:
                self._logged_at = now
                self._log(
                    logging.WARNING,
                    f"{worker} has spent {min(recent.seconds / period, 1):.0%} of the last {period:.0f} s loading "
                    f"sessions that it had freed, {recent.count} times. Serve fewer models on each GPU, or if you have "
                    "set unload_after, raise it.",
                )

    def begin_round(self, now: float) -> None:
        """Begins a round of the scheduler's decisions, and adds to the time for which workers have stood by."""
        for worker in self.standing_by:
            worker.stood_by += now - self._now
        self.standing_by, self._now = [], now

    def shuns(self, worker: Worker, resident: int | None) -> bool:
        """Returns whether the worker should leave this resident's calls to another worker, in this round."""
        if _has(worker, resident) or worker.stood_by >= worker.freed[resident]:
            return False
        patience = _STUCK_AFTER * worker.freed[resident]
        holders = [other for other in self._workers.values() if other.state is SERVING and _has(other, resident)]
        return any(not each.flights or self._now < each.flights[0].since + patience for each in holders)

    def end_round(self, lanes: Iterable[Lane]) -> float:
        """Notes which workers idle beside calls that they shun. Returns when the first of them should stop shunning."""
        workers, wake_at = self._workers.values(), math.inf
        staged = [flight for worker in workers for flight in worker.flights[1:] if not flight.page.claimed_at()]
        waiting = {flight.call.resident for flight in staged if flight.call.pin is None}
        waiting.update(*(lane.by_resident for lane in lanes if lane.worker is None))
        for worker in workers:
            loads = [worker.freed[resident] for resident in waiting if self.shuns(worker, resident)]
            if loads and worker.state is SERVING and not worker.flights:
                self.standing_by.append(worker)
                wake_at = min(wake_at, self._now + max(min(loads) - worker.stood_by, _LEAST_SLEEP))
        return wake_at


def _has(worker: Worker, resident: int | None) -> bool:
    """Whether a worker has a resident's sessions loaded, or has been sent a call that will load them."""
    return resident not in worker.freed or any(flight.call.resident == resident for flight in worker.flights)
