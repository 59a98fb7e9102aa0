"""Decides which workers should exist, and what each must build before it serves.

Each seat has one worker of the current generation. Events only record what has happened; `reconcile` then compares that
with what should be, and gives the commands.

- A replacement starts when its predecessor has exited, so the GPU never holds both. The exception is a retired worker
  that still serves pins.
- A reload starts the next generation beside the current one, which serves until all the new workers are ready.
- Workers that hold an outdated file are replaced as soon as a worker that holds the new version can serve.
- If a seat's workers keep failing to start, the pauses between them grow, and then the seat is given up.
- If they fail to build a resident that no other worker has, that resident is given up instead: see outages.py.
"""

import logging
import math
from collections.abc import Iterator
from functools import partial
from typing import Literal

from msgspec import Struct

from gpupool.coordinator.core.calls import Calls
from gpupool.coordinator.core.outages import Outages, pause_after
from gpupool.coordinator.core.residents import Asker, Resident, Residents
from gpupool.coordinator.core.scheduler import Scheduler
from gpupool.coordinator.core.state import (
    DRAINING,
    ENDING,
    KILLED,
    LOADING,
    RETIRED,
    SERVING,
    STARTING,
    STOPPING,
    TIDYING,
    UP,
    Kill,
    PoolState,
    Send,
    Spawn,
    Worker,
)
from gpupool.coordinator.core.updates import Updates
from gpupool.coordinator.core.versions import MOST_MOVES, MOVES_WITHIN, Versions
from gpupool.protocol import messages as m
from gpupool.protocol.messages import INITIALIZER, Failure

START_ATTEMPTS = 5  # in a row, before a seat is given up
BUILD_ATTEMPTS = 3  # before a resident fails alone; calls to the other residents may be waiting meanwhile
_FIRST_BACKOFF = 0.1  # seconds; it doubles with each attempt
_STOP_GRACE = 10.0  # seconds for a worker's atexit handlers
_HANG_UP_GRACE = 2.0  # seconds for a worker whose channel has closed to exit by itself
_KILL_GRACE = 5.0  # a process that is stuck in a driver cannot be reaped, but will never run again


class Seat(Struct):
    """A place for one worker, which its replacement takes over."""

    device: str
    failures: int = 0  # how many of its workers in a row have failed to start
    not_before: float = 0.0  # when its next worker may start
    lost: Failure | None = None  # why it has been given up
    is_retried: bool = False  # it was given up because a resident's build failed, so it is tried again now and then


class Supervisor:
    """Starts, replaces and stops the workers, and gives them their chores."""

    def __init__(
        self, pool: PoolState, devices: list[str], calls: Calls, scheduler: Scheduler, residents: Residents
    ) -> None:
        self._pool = pool
        self._workers = pool.workers
        self._outbox = pool.outbox
        self._calls = calls
        self._scheduler = scheduler
        self._residents = residents
        self.seats = [Seat(device) for device in devices]
        self.versions = Versions(pool.workers.values())
        self.updates = Updates(pool, residents, partial(self.retire, level=logging.WARNING), self._rebuilt)
        self.outages = Outages(pool, residents, self.updates, calls)
        self.generation = 0  # the generation that serves
        self.restarts = 0
        self._restarts_for_files = 0
        self.started = False  # every seat has had a ready worker
        self.wanted = True  # False while the pool sleeps or ends
        self.broken_at = 0.0
        self.awaiting_start: list[Asker] = []  # the callers that wait for `started`
        self.awaiting_reload: list[Asker] = []  # the callers whose reload has not begun
        self._reloading: list[Asker] = []  # the callers that wait for the generation that is being built
        self._newest_generation = 0  # the last to be started, though it may have failed

    # Events

    def hello(self, worker: Worker) -> None:
        if worker.state is STARTING:
            worker.move_to(LOADING)
            worker.deadline = None
            self.outages.tell([worker])

    def chore_done(self, worker: Worker, report: m.ChoreDone, now: float) -> None:
        chore, failure = worker.chore, report.failure
        if worker.state in ENDING or chore is None:
            return
        worker.chore, is_up_to_date = None, True
        if isinstance(chore, m.Drop):
            self._dropped(worker, chore.resident)
        elif not isinstance(chore, m.Build):
            is_up_to_date = self.updates.ended(worker, chore, report)
        elif failure is None:
            self._built(worker, self._residents.all[chore.resident], report)
        else:
            self._start_failed(worker, f"raised {failure.message}", failure.cause, now)
        if not is_up_to_date and failure is not None:
            self._start_failed(worker, f"repeated a broadcast, which raised {failure.message}", failure.cause, now)
        worker.chore_resident = None
        if worker.state in ENDING:
            return
        worker.deadline = None
        if not is_up_to_date and worker.state in UP:  # the resident has failed alone
            # A ready worker drops the resident. A new worker stops, as it may have built others from that one.
            if worker.was_ready:
                self._begin_chore(worker, m.Drop(chore.resident), now)
            else:
                self.stop(worker, now)
        if report.broke_device and worker.state not in ENDING:
            culprit = "a factory" if isinstance(chore, m.Build) else "an update"
            self.replace(worker, now, f"{culprit} broke its GPU context")

    def _built(self, worker: Worker, resident: Resident, report: m.ChoreDone) -> None:
        self._calls.findings.tell_refuted(worker, resident.key)
        worker.built.add(resident.key)
        worker.overlaps[resident.key] = report.overlaps
        resident.needs |= report.needs
        resident.seats.add(worker.index)
        self._residents.keep_models(resident, report.models)
        # During a reload two generations have a description. Older ones are dropped.
        resident.descriptions = {g: text for g, text in resident.descriptions.items() if g == self.generation}
        resident.descriptions[worker.generation] = report.value

    def _dropped(self, worker: Worker, key: int) -> None:
        worker.built.discard(key)
        worker.overlaps.pop(key, None)
        self.updates.dropped(worker, key)
        self._calls.findings.forget(key)
        self._calls.meters.forget_all_but(self._residents.all)

    def retire(self, worker: Worker, reason: str, level: int) -> None:
        """Has a worker replaced once it has finished what it has begun."""
        if worker.state in UP:
            self._drain(worker)
            self.restarts += 1
            self._pool.log(level, f"{worker} is being replaced: {reason}")

    def gone(self, worker: Worker, cause: str, now: float) -> None:
        """Notes that a worker has exited. `cause` goes on from "worker 0 ...", such as "was killed"."""
        self._lose_update(worker, "lost", cause)
        had_work = bool(worker.flights)
        blamed = self._scheduler.worker_gone(worker, cause, now)
        del self._workers[worker.peer]
        if worker.state in ENDING:
            return
        seat = self.seats[worker.index]
        if worker.died_capturing:
            cause = f"died while it captured a graph, so the pool goes on without. It {cause}"
        elif not worker.was_ready or (had_work and not blamed and not worker.completed):
            # This counts as a failed start. If such workers were replaced without limit, calls could wait for ever.
            self._start_failed(worker, cause, None, now)
            return
        elif worker.chore_resident is not None and not self._residents.is_required(worker.chore_resident):
            self._start_failed(worker, cause, None, now)
        self.restarts += 1
        seat.failures, seat.not_before = 0, worker.born + 2 * _FIRST_BACKOFF
        self._pool.log(logging.WARNING, f"{worker} {cause}")

    def revive(self) -> None:
        """Gives lost seats another chance, as what made them fail may have gone."""
        self._pool.broken = None
        for seat in self.seats:
            seat.lost, seat.failures, seat.not_before = None, 0, 0.0

    def reload_resident(self, asker: Asker, key: int) -> None:
        if key in self._pool.failures:
            self.outages.retry_now(asker, key)
        else:
            self.updates.rebuild(asker, key)

    def replace(self, worker: Worker, now: float, why: str) -> None:
        """Kills a worker for a fault, which counts as a restart and is logged."""
        self.restarts += 1
        self._pool.log(logging.WARNING, f"{worker} is being replaced: {why}")
        self._kill(worker, now, why)

    def _kill(self, worker: Worker, now: float, why: str) -> None:
        worker.move_to(KILLED)
        worker.killed_for, worker.deadline = why, now + _KILL_GRACE
        self._outbox.append(Kill(worker))

    def stop(self, worker: Worker, now: float, grace: float = _STOP_GRACE) -> None:
        """Asks an idle worker to exit within `grace` seconds, and kills a busy one at once."""
        is_running = any(not flight.call.is_close for flight in worker.flights)  # closing a stream may still finish
        if worker.state in ENDING:
            worker.deadline = min(worker.deadline or now, now + grace)
        elif worker.state is STARTING or worker.chore_resident is not None or is_running:
            self._kill(worker, now, "it was busy when it had to stop")
        else:
            worker.move_to(STOPPING)
            worker.deadline = now + grace
            self._outbox.append(Send(worker.peer, m.Stop()))

    # Decisions

    @property
    def is_reloading(self) -> bool:
        """Whether a reload or an update has been asked for and not answered."""
        return bool(self._reloading or self.awaiting_reload or self.outages.askers or self.updates.are_pending)

    def reconcile(self, now: float) -> float:
        """Gives the commands that bring the workers to what they should be. Returns when to look again."""
        for worker in list(self._workers.values()):
            if worker.deadline is not None and now >= worker.deadline:
                self._expire(worker, now)
            elif worker.hung_up_at is not None and now >= worker.hung_up_at + _HANG_UP_GRACE:
                worker.hung_up_at, worker.killed_for = None, "it had closed its connection to the pool"
                self._outbox.append(Kill(worker))
        if not self.wanted:  # a call that wakes the pool must wait for a new attempt, and not get an old failure
            self._pool.failures.clear()
        while True:
            self._advance_reload(now)
            self.outages.settle(self.generation, self._pool.broken is not None, now)
            # The first worker makes a new resident's first build. Best is an idle one that has long had no chore.
            for worker in sorted(self._workers.values(), key=lambda worker: (len(worker.flights), worker.chore_since)):
                self._direct(worker, now)
            if not self.updates.is_switching and self._replace_outdated(now):
                continue
            live_seats = {index for index, seat in enumerate(self.seats) if seat.lost is None}
            if self.updates.settle(live_seats, self.generation, self._pool.broken):
                continue
            if not self._residents.settle(live_seats, self.generation, self._calls.in_use):
                break
        self._answer_start()
        wake_at = [worker.deadline for worker in self._workers.values() if worker.deadline is not None]
        wake_at += [w.hung_up_at + _HANG_UP_GRACE for w in self._workers.values() if w.hung_up_at is not None]
        wake_at += [resident.retry_at for resident in self._residents.failed() if resident.retry_at > now]
        return min([*wake_at, *self._fill_seats(now)], default=math.inf)

    def _replace_outdated(self, now: float) -> bool:
        """Retires the workers that hold an outdated file, and returns whether there were any."""
        ready = [worker for worker in self._alive_in(self.generation) if worker.state in UP and worker.was_ready]
        moves = list(self.versions.moves(ready, self.updates.is_broadcasting, now))
        if not moves:
            return False
        names = sorted({ascii(move.name)[1:-1] for move in moves})
        what = f"{names[0]} has" if len(names) == 1 else f"{names[0]} and {len(names) - 1} more have"
        self._pool.log(logging.WARNING, f"{what} changed, so the pool is moving to the new version")
        for worker in dict.fromkeys(worker for move in moves for worker in move.outdated):
            self.retire(worker, "it holds an outdated file", logging.INFO)
            self._restarts_for_files += 1
        for move in moves:
            if move.is_last:
                self._pool.log(
                    logging.WARNING,
                    f"{move.name!a} has changed {MOST_MOVES} times in {MOVES_WITHIN:g} s, so it counts as data from "
                    "now on: each worker keeps the version that it has read",
                )
        self._pool.announce(m.Reloaded())
        return any(move.outdated for move in moves)

    def _rebuilt(self, key: int) -> None:
        """Notes that every worker has switched to a new object for this resident."""
        self.versions.reloaded([worker for worker in self._workers.values() if worker.state in UP])
        self._calls.findings.forget(key)
        self._pool.announce(m.Reloaded())

    def _lose_update(self, worker: Worker, kind: Literal["lost", "timeout"], cause: str) -> None:
        """Fails the update that a dead worker was making, if any."""
        chore = worker.chore
        if isinstance(chore, m.Update):
            worker.chore = None
            failure = Failure(kind, f"the update was given up: {worker} {cause}")
            self.updates.ended(worker, chore, m.ChoreDone(failure=failure))

    def _expire(self, worker: Worker, now: float) -> None:
        """Deals with a worker whose deadline has passed."""
        if worker.state is KILLED:
            self.gone(worker, f"was killed by the pool, as {worker.killed_for}.", now)
            return
        if worker.state is STOPPING:
            self._kill(worker, now, "it did not exit when it was told to")
            return
        what = f"took longer than startup_timeout ({self._pool.limits.startup_timeout:g} s)"
        self._kill(worker, now, f"it {what}")
        self.restarts += worker.was_ready
        self._lose_update(worker, "timeout", what)
        if worker.chore_resident is None or not self._residents.all[worker.chore_resident].dropping:
            self._start_failed(worker, what, None, now)

    def _direct(self, worker: Worker, now: float) -> None:
        """Decides whether a worker serves, stops or begins a chore."""
        if worker.chore_resident is not None:
            return
        if not self.wanted or (worker.state in RETIRED and not worker.flights and not worker.pins):
            self.stop(worker, now)
        if worker.state is STARTING or worker.state in ENDING:
            return
        ready = self._is_complete(worker)
        if ready and not worker.was_ready:
            worker.was_ready = True
            if self.started and worker.generation == self.generation:
                self.seats[worker.index].lost = None  # a seat that was given up may have been tried again
                self._pool.broken = None
                self._pool.log(logging.INFO, f"{worker} is ready")
        is_current = worker.state in UP and worker.generation == self.generation
        resident = self._residents.next_chore(worker)
        if resident is None and self._pool.failures and is_current and worker.was_ready:
            resident = self.outages.next_attempt(now)
        update = None if resident is not None else self.updates.next_chore(worker)
        is_free = resident is None and update is None
        if worker.state in RETIRED:
            worker.move_to(DRAINING if is_free else TIDYING)
        else:
            worker.move_to(SERVING if is_free and ready and is_current else LOADING)
        if update is not None:  # before the test below, as a worker whose flights are taken back sends no message
            self._scheduler.take_back_all(worker)
        if worker.flights:
            return
        if resident is not None and resident.dropping:
            self._begin_chore(worker, m.Drop(resident.key), now)
        elif resident is not None:
            self._begin_chore(worker, m.Build(resident.key, resident.token, resident.variables, resident.kept), now)
        elif update is not None:
            self._begin_chore(worker, update, now)

    def _begin_chore(self, worker: Worker, chore: m.Chore, now: float) -> None:
        if isinstance(chore, m.Switch) and chore.to_candidate:
            worker.versions[chore.resident] = worker.versions.get(chore.resident, 0) + 1
        worker.chore, worker.chore_resident, worker.chore_since = chore, chore.resident, now
        worker.deadline = now + self._pool.limits.startup_timeout
        self._outbox.append(Send(worker.peer, chore))

    def _is_complete(self, worker: Worker) -> bool:
        """Returns whether the worker has every loaded resident and every broadcast."""
        return self._residents.has_all_loaded(worker) and self.updates.is_up_to_date(worker)

    def _drain(self, worker: Worker) -> None:
        """Retires a worker, and moves its staged work to other workers."""
        worker.move_to(DRAINING if worker.state is SERVING else TIDYING)
        self._scheduler.take_back_all(worker)

    def _fill_seats(self, now: float) -> Iterator[float]:
        """Starts a worker in each empty seat, and yields the times at which to look again."""
        # Pins may keep a retired worker for long, and other calls must not wait for that.
        seated = [w for w in self._workers.values() if not (w.state in RETIRED and w.pins)]
        taken = {(worker.index, worker.generation) for worker in seated}
        for index, seat in enumerate(self.seats):
            if self.wanted and (seat.lost is None or seat.is_retried) and (index, self.generation) not in taken:
                if now < seat.not_before:
                    yield seat.not_before
                else:
                    yield self._spawn(index, self.generation, now)

    def _spawn(self, index: int, generation: int, now: float) -> float:
        """Starts a worker, and returns its deadline."""
        restarts = self.restarts - self._restarts_for_files
        worker = Worker(next(self._pool.keys), index, self.seats[index].device, generation, now, restarts)
        worker.deadline = now + self._pool.limits.startup_timeout
        self._workers[worker.peer] = worker
        self._outbox.append(Spawn(worker))
        return worker.deadline

    def _answer_start(self) -> None:
        if not self.started:
            self.started = sum(worker.was_ready for worker in self._workers.values()) == len(self.seats)
        if self.started or self._pool.broken:
            self._outbox += [each.answer(failure=self._pool.broken) for each in self.awaiting_start]
            self.awaiting_start.clear()

    def _advance_reload(self, now: float) -> None:
        """Lets a new generation take over once it is ready, and starts the next reload if one is waiting."""
        new = self._alive_in(self._newest_generation)
        if self._reloading and all(w.state in UP and self._is_complete(w) for w in new):
            for worker in self._workers.values():
                if worker.generation == self.generation and worker.state in UP:
                    self._drain(worker)
                elif worker.generation == self.generation and worker.state is STARTING:
                    self.stop(worker, now)
            self.generation, self._pool.broken = self._newest_generation, None
            for worker in new:
                self.seats[worker.index] = Seat(worker.device)
            self.versions.reloaded(new)
            self._calls.findings.unbatchable.clear()
            self._pool.announce(m.Reloaded())
            for asker in self._reloading:
                self.outages.retry_now(asker, None)
            self._reloading = []
            self._pool.log(logging.INFO, "new workers have taken over")
        if self.awaiting_reload and not self._reloading:
            # A reload that is asked for during another runs afterwards, as files may have changed in between.
            self._reloading, self.awaiting_reload = self.awaiting_reload, []
            self._newest_generation += 1
            for index in range(len(self.seats)):
                self._spawn(index, self._newest_generation, now)

    def _alive_in(self, generation: int) -> list[Worker]:
        return [w for w in self._workers.values() if w.generation == generation and w.state not in ENDING]

    def _start_failed(self, worker: Worker, what: str, cause: bytes | None, now: float) -> None:
        """Charges a failed start or chore to the resident, the reload or the seat.

        `what` says what the worker did, and `cause` is its packed exception.
        """
        resident = None if worker.chore_resident is None else self._residents.all[worker.chore_resident]
        doing = "as it started" if resident is None else f"as it built {resident.name}"
        failure = Failure("startup", f"{doing}, {worker} {what}", cause)
        if resident is not None and (not resident.is_loaded or resident.dropping):
            self._residents.fail_load(resident, failure)
            # The fault is the resident's, and not the seat's. But a reload fails if one of its new workers has died.
            died = worker.peer not in self._workers or worker.state in ENDING
            if not died or worker.generation <= self.generation:
                return
        elif resident is not None and self._fails_alone(resident, worker):
            if resident.key not in self._pool.failures:
                self.revive()
            self.outages.fail(resident, worker, failure, now)
            return
        worker.chore_resident = None
        if worker.peer in self._workers:
            self.stop(worker, now)
        if worker.generation > self.generation:
            self._reload_failed(worker, failure, now)
        elif worker.generation == self.generation:
            seat = self.seats[worker.index]
            if seat.lost is None:
                seat.is_retried = resident is not None and resident.key != INITIALIZER
                self._seat_failed(seat, failure, now)
            if seat.lost is not None:
                seat.not_before = now + pause_after(now - worker.born)

    def _fails_alone(self, resident: Resident, worker: Worker) -> bool:
        """Returns whether to give up the resident rather than the seat.

        If another worker has the resident, this worker's device may be at fault, so the seat is charged.
        """
        if resident.key == INITIALIZER or worker.generation != self.generation:
            return False
        was_expected = resident.pause > 0 or not resident.needs.isdisjoint(self._pool.failures)
        is_last_attempt = was_expected or self.seats[worker.index].failures + 1 >= BUILD_ATTEMPTS
        return is_last_attempt and not self.outages.is_served(resident.key, self.generation)

    def _reload_failed(self, worker: Worker, failure: Failure, now: float) -> None:
        """Stops the new generation, and answers the reload with the failure."""
        others = self._alive_in(worker.generation)
        if self.seats[worker.index].lost and others:
            return  # a GPU that was lost already does not hold the others back
        for other in others:
            self.stop(other, now)
        self._outbox += [each.answer(failure=failure) for each in self._reloading]
        self._reloading = []
        self._pool.log(logging.WARNING, f"the reload failed, and the old workers carry on: {failure.message}")

    def _seat_failed(self, seat: Seat, failure: Failure, now: float) -> None:
        """Delays the seat's next worker, or gives the seat up. In the pool's first start, a failure ends every seat."""
        seat.failures += 1
        if self.started and seat.failures < START_ATTEMPTS:
            delay = _FIRST_BACKOFF * 2 ** (seat.failures - 1)
            seat.not_before = now + delay
            self._pool.log(logging.WARNING, f"trying again in {delay:g} s: {failure.message}")
            return
        for each in [seat] if self.started else self.seats:
            each.lost = failure
        left = sum(each.lost is None for each in self.seats)
        if self.started:
            until = "a later attempt succeeds" if seat.is_retried else "reload() is called"
            self._pool.log(
                logging.ERROR,
                f"gave up a worker on {seat.device} after {START_ATTEMPTS} attempts; the pool carries on with "
                f"{left} of {len(self.seats)} until {until}: {failure.message}",
            )
        if not left:
            self._pool.broken, self.broken_at = failure, now
            self._calls.fail_stranded()
            for resident in self._residents.all.values():
                if not resident.is_loaded:
                    self._residents.fail_load(resident, failure)
