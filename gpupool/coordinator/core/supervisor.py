"""Decides which workers should exist, and what each must build before it serves. It does no I/O.

Each seat (an index and its device) has one worker of the current generation. Events only record what has
happened; `reconcile` then compares that with what should be, and gives the commands.

- A replacement starts when its predecessor has exited, so the GPU never holds both.
- A reload starts the next generation beside the current one, which serves until all of the new are ready.
- Workers that hold an outdated file are replaced as soon as one that holds the new version can serve.
- A seat whose workers keep failing to start backs off, and is then given up.
"""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Literal

from gpupool.coordinator.core.calls import Calls
from gpupool.coordinator.core.residents import Request, Residents
from gpupool.coordinator.core.scheduler import Scheduler
from gpupool.coordinator.core.state import Announce, Command, Kill, Send, Spawn, Stage, Worker
from gpupool.coordinator.core.updates import Updates
from gpupool.coordinator.core.versions import MOST_MOVES, MOVES_WITHIN, Environment, Versions
from gpupool.protocol.messages import Build, Built, Drop, Event, Failure, Limits, Reloaded, Stop, Updated

START_ATTEMPTS = 5
_FIRST_BACKOFF = 0.1
_STOP_GRACE = 10.0  # for atexit handlers
_MUTE_GRACE = 2.0
_KILL_GRACE = 5.0  # a process that is stuck in a driver cannot be reaped, but will never run again


@dataclass(slots=True)
class Seat:
    device: str
    failures: int = 0
    not_before: float = 0.0
    lost: Failure | None = None


class Supervisor:
    def __init__(
        self,
        workers: dict[int, Worker],
        devices: list[str],
        calls: Calls,
        scheduler: Scheduler,
        residents: Residents,
        limits: Limits,
        keys: Iterator[int],
        outbox: list[Command],
        forget_findings: Callable[[int], None],
    ) -> None:
        """`forget_findings` drops what has been learnt of a resident's batches."""
        self._forget_findings = forget_findings
        self._workers = workers
        self._calls = calls
        self._scheduler = scheduler
        self._residents = residents
        self._limits = limits
        self._keys = keys
        self._outbox = outbox
        self.seats = [Seat(device) for device in devices]
        self.versions = Versions(workers.values())
        self.environment = Environment()
        self.updates = Updates(workers, residents, outbox, partial(self.retire, level=logging.WARNING), self._rebuilt)
        self.generation = 0
        self.restarts = 0
        self.started = False  # every seat has had a ready worker
        self.wanted = True  # False while the pool sleeps or ends
        self.broken: Failure | None = None  # why there is no seat left
        self.broken_at = 0.0
        self.awaiting_start: list[Request] = []
        self.awaiting_reload: list[Request] = []
        self._reloading: list[Request] = []  # who waits for the generation that is being built
        self._newest_generation = 0

    # Events

    def hello(self, worker: Worker) -> None:
        if worker.stage is Stage.STARTING:
            worker.stage, worker.deadline = Stage.UP, None

    def built(self, worker: Worker, report: Built, now: float) -> None:
        if worker.stage is Stage.STOPPING:
            return
        resident = self._residents.all[report.resident]
        if report.failure is not None:
            self._start_failed(worker, f"raised {report.failure.message}", report.failure.cause, now)
        else:
            worker.built.add(resident.key)
            worker.overlaps[resident.key] = report.overlaps
            resident.needs |= report.needs
            resident.seats.add(worker.index)
            kept = {self.generation: resident.descriptions.get(self.generation, b"")}
            resident.descriptions = {g: text for g, text in kept.items() if text}
            resident.descriptions[worker.generation] = report.description
        self._end_chore(worker)

    def updated(self, worker: Worker, report: Updated, now: float) -> None:
        if worker.stage is Stage.STOPPING:
            return
        if not self.updates.ended(worker, report) and report.failure is not None:
            what = f"repeated a broadcast, which raised {report.failure.message}"
            self._start_failed(worker, what, report.failure.cause, now)
        self._end_chore(worker)

    def dropped(self, worker: Worker, resident: int) -> None:
        worker.built.discard(resident)
        worker.overlaps.pop(resident, None)
        self._end_chore(worker)

    def retire(self, worker: Worker, reason: str, level: int) -> None:
        if worker.stage is Stage.UP:
            self._drain(worker)
            self.restarts += 1
            self.log(level, f"{worker} is being replaced: {reason}")

    def gone(self, worker: Worker, cause: str, now: float) -> None:
        self._lose_update(worker, "lost", cause)
        had_work = bool(worker.flights)
        blamed = self._scheduler.worker_gone(worker, cause, now)
        del self._workers[worker.peer]
        if worker.stage is Stage.STOPPING:
            return
        seat = self.seats[worker.index]
        if worker.died_capturing:
            cause = f"died while it captured a graph, so the pool goes on without. It {cause}"
        elif not worker.was_ready or (had_work and not blamed and not worker.completed):
            # It never did anything. Starting another without a bound could leave its calls waiting for ever.
            self._start_failed(worker, cause, None, now)
            return
        elif worker.chore is not None and not self._residents.all[worker.chore].is_loaded:
            self._start_failed(worker, cause, None, now)
        self.restarts += 1
        seat.failures, seat.not_before = 0, worker.born + 2 * _FIRST_BACKOFF
        self.log(logging.WARNING, f"{worker} {cause}")

    def revive(self) -> None:
        """Gives lost seats another chance, as what made them fail may have gone."""
        self.broken = None
        for seat in self.seats:
            seat.lost, seat.failures = None, 0

    def kill(self, worker: Worker, now: float, why: str | None = None) -> None:
        if why is not None:
            self.restarts += 1
            self.log(logging.WARNING, f"{worker} is being replaced: {why}")
        worker.stage, worker.killed = Stage.STOPPING, True
        worker.serving = worker.serves_pins = False
        worker.deadline = now + _KILL_GRACE
        self._outbox.append(Kill(worker))

    def stop(self, worker: Worker, now: float, grace: float = _STOP_GRACE) -> None:
        """Ends an idle worker in good order, and any other at once."""
        if worker.stage is Stage.STOPPING:
            worker.deadline = min(worker.deadline or now, now + grace)
        elif worker.stage is Stage.STARTING or worker.chore is not None or worker.flights:
            self.kill(worker, now)
        else:
            worker.stage, worker.deadline = Stage.STOPPING, now + grace
            worker.serving = worker.serves_pins = False
            self._outbox.append(Send(worker.peer, Stop()))

    # Decisions

    @property
    def is_reloading(self) -> bool:
        return bool(self._reloading or self.awaiting_reload or self.updates.are_pending)

    def reconcile(self, now: float) -> float | None:
        """Returns when it must be called again, if no event comes first."""
        for worker in list(self._workers.values()):
            if worker.deadline is not None and now >= worker.deadline:
                self._expire(worker, now)
            elif worker.mute_since is not None and now >= worker.mute_since + _MUTE_GRACE:
                worker.mute_since = None
                self._outbox.append(Kill(worker))
        while True:
            self._advance_reload(now)
            # Idle workers come first, so that one of them is the first to build a new resident.
            for worker in sorted(self._workers.values(), key=lambda worker: len(worker.flights)):
                self._direct(worker, now)
            if not self.updates.is_switching and self._replace_outdated(now):
                continue
            live_seats = {index for index, seat in enumerate(self.seats) if seat.lost is None}
            if self.updates.settle(live_seats, self.generation, self.broken):
                continue
            in_use = (call.request.target.resident for call in self._calls.open)
            if not self._residents.settle(live_seats, self.generation, in_use):
                break
        self._answer_start()
        wake_at = [worker.deadline for worker in self._workers.values() if worker.deadline is not None]
        wake_at += [w.mute_since + _MUTE_GRACE for w in self._workers.values() if w.mute_since is not None]
        return min([*wake_at, *self._fill_seats(now)], default=None)

    def _replace_outdated(self, now: float) -> bool:
        """Returns whether it has retired a worker."""
        serving = [w for w in self._workers.values() if w.stage is Stage.UP and w.generation == self.generation]
        moves = list(self.versions.moves([worker for worker in serving if worker.was_ready], now))
        if not moves:
            return False
        names = sorted({ascii(move.name)[1:-1] for move in moves})
        what = f"{names[0]} has" if len(names) == 1 else f"{names[0]} and {len(names) - 1} more have"
        self.log(logging.WARNING, f"{what} changed, so the pool is moving to the new version")
        for move in moves:
            for worker in move.outdated:
                self.retire(worker, "it holds an outdated file", logging.INFO)
            if move.is_last:
                self.log(
                    logging.WARNING,
                    f"{move.name!a} has changed {MOST_MOVES} times in {MOVES_WITHIN:g} s, so it counts as data from "
                    "now on: each worker keeps the version that it has read",
                )
        self._outbox.append(Announce(Reloaded()))
        return any(move.outdated for move in moves)

    def _rebuilt(self, key: int) -> None:
        self.versions.follow([worker for worker in self._workers.values() if worker.stage is Stage.UP])
        self._forget_findings(key)
        self._outbox.append(Announce(Reloaded()))

    def _lose_update(self, worker: Worker, kind: Literal["lost", "timeout"], cause: str) -> None:
        if worker.update is not None:
            failure = Failure(kind, f"the update was given up: {worker} {cause}")
            self.updates.ended(worker, Updated(failure=failure))

    def _expire(self, worker: Worker, now: float) -> None:
        if worker.killed:
            self.gone(worker, "was killed", now)
            return
        was_stopping = worker.stage is Stage.STOPPING
        self.kill(worker, now)
        if not was_stopping:
            self.restarts += worker.was_ready
            limit = self._limits.startup_timeout
            self._lose_update(worker, "timeout", f"took longer than startup_timeout ({limit:g} s)")
            if worker.chore is None or not self._residents.all[worker.chore].dropping:
                self._start_failed(worker, f"took longer than startup_timeout ({limit:g} s)", None, now)

    def _direct(self, worker: Worker, now: float) -> None:
        if worker.chore is not None:
            return
        if not self.wanted or (worker.stage is Stage.DRAINING and not worker.flights and not worker.pins):
            self.stop(worker, now)
        if worker.stage not in (Stage.UP, Stage.DRAINING):
            return
        resident = self._residents.next_chore(worker)
        update = None if resident is not None else self.updates.next_chore(worker)
        ready = self._is_complete(worker)
        if ready and not worker.was_ready:
            worker.was_ready = True
            if self.started and worker.generation == self.generation:
                self.log(logging.INFO, f"{worker} is ready")
        worker.serves_pins = resident is None and update is None and (ready or worker.stage is Stage.DRAINING)
        worker.serving = worker.serves_pins and worker.stage is Stage.UP and worker.generation == self.generation
        if update is not None:  # first, as a worker that is left with nothing sends no word
            self._scheduler.take_back_all(worker)
        if resident is not None and not worker.flights:
            worker.chore, worker.deadline = resident.key, now + self._limits.startup_timeout
            worker.chore_since = now
            chore = (
                Drop(resident.key)
                if resident.dropping
                else Build(resident.key, resident.token, self.environment.variables)
            )
            self._outbox.append(Send(worker.peer, chore))
        elif update is not None and not worker.flights:
            worker.chore, worker.deadline = update.resident, now + self._limits.startup_timeout
            worker.chore_since = now
            self.updates.begin(worker, update)
            self._outbox.append(Send(worker.peer, update))

    def _is_complete(self, worker: Worker) -> bool:
        return self._residents.has_all_loaded(worker) and self.updates.is_up_to_date(worker)

    def _end_chore(self, worker: Worker) -> None:
        worker.chore = None
        if worker.stage is not Stage.STOPPING:
            worker.deadline = None

    def _drain(self, worker: Worker) -> None:
        if worker.stage is not Stage.STOPPING:
            worker.stage, worker.serving = Stage.DRAINING, False
            self._scheduler.take_back_all(worker)

    def _fill_seats(self, now: float) -> Iterator[float]:
        """Spawns what is missing, and yields the times at which it must act again."""
        # Pins may keep a retired worker for long, and other calls must not wait for that.
        seated = [w for w in self._workers.values() if not (w.stage is Stage.DRAINING and w.pins)]
        taken = {(worker.index, worker.generation) for worker in seated}
        for index, seat in enumerate(self.seats):
            if self.wanted and seat.lost is None and (index, self.generation) not in taken:
                if now < seat.not_before:
                    yield seat.not_before
                else:
                    yield self._spawn(index, self.generation, now)

    def _spawn(self, index: int, generation: int, now: float) -> float:
        worker = Worker(next(self._keys), index, self.seats[index].device, generation, now)
        worker.deadline = now + self._limits.startup_timeout
        self._workers[worker.peer] = worker
        self._outbox.append(Spawn(worker))
        return worker.deadline

    def _answer_start(self) -> None:
        if not self.started:
            self.started = sum(worker.was_ready for worker in self._workers.values()) == len(self.seats)
        if self.started or self.broken:
            self._outbox += [each.answer(failure=self.broken) for each in self.awaiting_start]
            self.awaiting_start.clear()

    def _advance_reload(self, now: float) -> None:
        new = [worker for worker in self._workers.values() if worker.generation == self._newest_generation]
        new = [worker for worker in new if worker.stage is not Stage.STOPPING]
        if self._reloading and all(w.stage is Stage.UP and self._is_complete(w) for w in new):
            for worker in self._workers.values():
                if worker.generation == self.generation:
                    self._drain(worker)
            self.generation, self.broken = self._newest_generation, None
            for worker in new:
                self.seats[worker.index] = Seat(worker.device)
            self.versions.take_over(new)
            self._calls.unbatchable.clear()
            self._outbox += [Announce(Reloaded()), *(each.answer() for each in self._reloading)]
            self._reloading = []
            self.log(logging.INFO, "new workers have taken over")
        if self.awaiting_reload and not self._reloading:
            # One that is asked for during another gets its own turn: files may have changed in between.
            self._reloading, self.awaiting_reload = self.awaiting_reload, []
            self._newest_generation += 1
            for index in range(len(self.seats)):
                self._spawn(index, self._newest_generation, now)

    def _start_failed(self, worker: Worker, what: str, cause: bytes | None, now: float) -> None:
        resident = None if worker.chore is None else self._residents.all[worker.chore]
        doing = "as it started" if resident is None else f"as it built {resident.name}"
        failure = Failure("startup", f"{doing}, {worker} {what}", cause)
        if resident is not None and (not resident.is_loaded or resident.dropping):
            self._residents.fail_load(resident, failure)
            died = worker.peer not in self._workers or worker.stage is Stage.STOPPING
            if not died or worker.generation <= self.generation:
                return
        worker.chore = None
        if worker.peer in self._workers:
            self.stop(worker, now)
        if worker.generation > self.generation:
            self._reload_failed(worker, failure, now)
        elif worker.generation == self.generation:
            self._seat_failed(self.seats[worker.index], failure, now)

    def _reload_failed(self, worker: Worker, failure: Failure, now: float) -> None:
        others = [w for w in self._workers.values() if w.generation == worker.generation]
        others = [other for other in others if other.stage is not Stage.STOPPING]
        if self.seats[worker.index].lost and others:
            return  # a GPU that was lost already does not hold the others back
        for other in others:
            self.stop(other, now)
        self._outbox += [each.answer(failure=failure) for each in self._reloading]
        self._reloading = []
        self.log(logging.WARNING, f"the reload failed, and the old workers carry on: {failure.message}")

    def _seat_failed(self, seat: Seat, failure: Failure, now: float) -> None:
        seat.failures += 1
        if self.started and seat.failures < START_ATTEMPTS:
            delay = _FIRST_BACKOFF * 2 ** (seat.failures - 1)
            seat.not_before = now + delay
            self.log(logging.WARNING, f"trying again in {delay:g} s: {failure.message}")
            return
        for each in [seat] if self.started else self.seats:
            each.lost = failure
        left = sum(each.lost is None for each in self.seats)
        if self.started:
            self.log(
                logging.ERROR,
                f"gave up a worker on {seat.device} after {START_ATTEMPTS} attempts; the pool carries on with "
                f"{left} of {len(self.seats)} until reload() is called: {failure.message}",
            )
        if not left:
            self.broken, self.broken_at = failure, now
            self._calls.fail_unplaced(failure)
            for resident in self._residents.all.values():
                if not resident.is_loaded:
                    self._residents.fail_load(resident, failure)

    def log(self, level: int, message: str) -> None:
        self._outbox.append(Announce(Event(level, message)))
