"""Lets a resident that cannot be built again fail alone, and brings it back when it can be built.

A loaded resident *fails* when no worker has it and new workers cannot build it. Its calls then fail with the cause, and
the workers serve all other calls. Now and then one worker tries to build it. Once that succeeds, the other workers must
build it too.
"""

import logging
from collections.abc import Iterable

from gpupool.coordinator.core.calls import Calls
from gpupool.coordinator.core.residents import AT_ONCE, Asker, Resident, Residents
from gpupool.coordinator.core.state import KILLED, UP, PoolState, Send, Worker
from gpupool.coordinator.core.updates import Updates
from gpupool.protocol.messages import Failure, Reloaded, Unavailable

_LEAST_PAUSE = 5.0  # seconds
_MOST_DOUBLED = 300.0  # the pause doubles, up to this, while attempts kill their workers


def pause_after(seconds: float) -> float:
    """Returns how long to wait after a failed attempt that took this long, as its worker served nothing meanwhile."""
    return max(_LEAST_PAUSE, 10 * seconds)


class Outages:
    """Keeps `PoolState.failures`, and times the attempts to build those residents again."""

    def __init__(self, pool: PoolState, residents: Residents, updates: Updates, calls: Calls) -> None:
        self._pool = pool
        self._workers = pool.workers
        self._residents = residents
        self._updates = updates
        self._calls = calls
        self.askers: list[tuple[Asker, int | None]] = []  # the reloads that wait for an attempt, and their residents

    def is_served(self, key: int, generation: int) -> bool:
        """Returns whether a worker of that generation has this resident, with its broadcasts."""
        workers = (w for w in self._workers.values() if w.state in UP and w.generation == generation)
        return any(key in worker.built and self._updates.is_up_to_date(worker, key) for worker in workers)

    def fail(self, resident: Resident, worker: Worker, failure: Failure, now: float) -> None:
        """Notes that this worker has failed to build the resident, and sets the time of the next attempt."""
        has_died = worker.peer not in self._workers or worker.state is KILLED
        doubled = min(2 * resident.pause, _MOST_DOUBLED) if has_died else 0
        resident.pause = max(pause_after(now - worker.chore_since), doubled)
        resident.retry_at = now + resident.pause
        if resident.key not in self._pool.failures:
            message = f"the pool serves without {resident.name} until it can be built: {failure.message}"
            self._pool.log(logging.ERROR, message)
        self._pool.failures[resident.key] = failure
        self._calls.fail_stranded()
        self.tell(self._workers.values())

    def tell(self, workers: Iterable[Worker]) -> None:
        """Tells workers why each failed resident is missing, for any code there that uses its handle."""
        news = [Unavailable(r.key, r.token, self._pool.failures[r.key]) for r in self._residents.failed()]
        self._pool.outbox += [Send(w.peer, each) for w in workers if w.state in UP for each in news]

    def retry_now(self, asker: Asker, key: int | None) -> None:
        """Has a failed resident built once more, and then answers the reload with the outcome.

        With no `key` every failed resident is tried, and the reload succeeds whatever comes of that.
        """
        for resident in self._residents.failed():
            if key in (None, resident.key):
                resident.retry_at = AT_ONCE
        self.askers.append((asker, key))

    def next_attempt(self, now: float) -> Resident | None:
        """Returns a failed resident whose next attempt is due, and that no worker is building."""
        up = [worker for worker in self._workers.values() if worker.state in UP]
        taken = {key for worker in up for key in (worker.chore_resident, *worker.built)}
        return next((r for r in self._residents.failed() if now >= r.retry_at and r.key not in taken), None)

    def settle(self, generation: int, is_broken: bool, now: float) -> None:
        """Ends the outages of residents that are served again, and answers the reloads whose attempt is over."""
        for resident in self._residents.all.values():
            if resident.pause and self.is_served(resident.key, generation):
                resident.pause = 0.0
                self._pool.failures.pop(resident.key, None)
                self._pool.announce(Reloaded())
                self._pool.log(logging.WARNING, f"{resident.name} has been built again")
        due = {resident.key for resident in self._residents.failed() if now >= resident.retry_at and not is_broken}
        for asker, key in list(self.askers):
            if not due or (key is not None and key not in due):
                self.askers.remove((asker, key))
                self._pool.outbox.append(asker.answer(failure=None if key is None else self._residents.refusal(key)))
