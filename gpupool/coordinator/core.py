"""The coordinator without its I/O: messages and exits come in, and `outbox` holds what to do about them."""

import logging
from itertools import count

from gpupool.coordinator import timeouts
from gpupool.coordinator.residents import Request, Resident, Residents
from gpupool.coordinator.scheduler import Scheduler
from gpupool.coordinator.state import Caller, Command, Discard, Lane, Stage, Worker
from gpupool.coordinator.supervisor import Supervisor
from gpupool.wire import messages as m
from gpupool.wire.stats import PoolStats, WorkerStats

_TERMINATE_GRACE = 1.0
_CLOSED = m.Failure("invalid", "Pool not running")
_UNLOADED = m.Failure("invalid", "this resident has been unloaded")


class ProtocolError(Exception):
    """A caller sent something that gpupool's client never would."""


class Core:
    def __init__(self, pid: int, devices: list[str], limits: m.Limits, has_initializer: bool) -> None:
        self.outbox: list[Command] = []
        self.workers: dict[int, Worker] = {}
        self.callers: dict[int, Caller] = {}
        self._pid = pid
        self._limits = limits
        self._keys = count(1)  # peers, their segments and recipes share one numbering
        self._deposits: dict[int, int] = {}  # recipes that are not loaded yet, and whose they are
        self._residents = Residents(self.workers, has_initializer, self.outbox)
        self.scheduler = Scheduler(self.workers, len(devices), limits, self.outbox)
        self.supervisor = Supervisor(
            self.workers, devices, self.scheduler, self._residents, limits, self._keys, self.outbox
        )
        self._closer: Caller | None = None
        self._ending = False
        self._unsettled = True  # the supervisor has something to look at
        self._reconcile_at: float | None = None
        self._idle_since: float | None = None

    @property
    def has_ended(self) -> bool:
        return self._ending and not self.workers

    # Callers

    def join(self, origin: int) -> Caller:
        caller = Caller(next(self._keys), origin)
        self.callers[caller.peer] = caller
        return caller

    def deposit(self, caller: Caller) -> int:
        key = next(self._keys)
        self._deposits[key] = caller.peer
        return key

    def leave(self, caller: Caller) -> None:
        del self.callers[caller.peer]
        self.scheduler.caller_gone(caller)
        for key in [key for key, peer in self._deposits.items() if peer == caller.peer]:
            del self._deposits[key]
            self.outbox.append(Discard(key))
        for resident in self._residents.all.values():
            if resident.loader is not None and resident.loader.peer == caller.peer:
                self._residents.fail_load(resident, _CLOSED)
        self._unsettled = True

    def terminate(self, now: float) -> None:
        self._ending, self.supervisor.wanted, self._unsettled = True, False, True
        self.supervisor.awaiting_reload.clear()
        for worker in self.workers.values():
            self.scheduler.take_back_all(worker)
            self.supervisor.stop(worker, now, _TERMINATE_GRACE)

    def from_caller(self, caller: Caller, message: m.FromCaller) -> None:
        match message:
            case m.Submit():
                if message.call in caller.calls or (message.lane is not None and message.lane not in caller.lanes):
                    raise ProtocolError("a call was repeated, or names a map that is not open")
                self.scheduler.submit(caller, message, self._refusal(caller, message))
            case m.Release():
                self.scheduler.ledger.release(caller, message.loans)
            case m.OpenLane():
                caller.lanes.setdefault(message.lane, Lane())
            case m.CloseLane() if message.lane in caller.lanes:
                self.scheduler.close_lane(caller, message.lane)
            case m.Cancel():
                if message.call in caller.calls:
                    self.scheduler.cancel(caller.calls[message.call])
                if message.request is not None:
                    self.outbox.append(Request(caller.peer, message.request).answer())
            case m.Waiting() if message.worker in self.workers:
                self.workers[message.worker].waiting_on = message.address
            case m.Close():
                self._closer = caller
            case m.AskStarted() | m.AskStats() | m.Describe():
                self._tell(caller, Request(caller.peer, message.request), message)
            case m.AwaitReady() | m.Load() | m.Unload() | m.Reload():
                self._change(Request(caller.peer, message.request), message)
                self._unsettled = True

    def _refusal(self, caller: Caller, request: m.Submit) -> m.Failure | None:
        if self._ending or (self._closer is not None and (caller is not self._closer or request.lane is None)):
            return _CLOSED
        if request.target.resident is not None and not self._residents.is_usable(request.target.resident):
            return _UNLOADED
        return self.supervisor.broken

    def _tell(self, caller: Caller, asker: Request, question: m.AskStarted | m.AskStats | m.Describe) -> None:
        if isinstance(question, m.AskStats):
            answer = asker.answer(m.pack(self._stats()))
        elif isinstance(question, m.AskStarted):
            call = caller.calls.get(question.call)
            answer = asker.answer(m.pack(call is not None and self.scheduler.has_started(call)))
        elif self._residents.is_usable(question.resident) and self._residents.all[question.resident].seats:
            resident = self._residents.all[question.resident]
            answer = asker.answer(self._residents.describe(resident, self.supervisor.generation))
        else:
            answer = asker.answer(failure=_UNLOADED)
        self.outbox.append(answer)

    def _change(self, asker: Request, change: m.AwaitReady | m.Load | m.Unload | m.Reload) -> None:
        supervisor, residents = self.supervisor, self._residents
        if isinstance(change, m.AwaitReady):
            supervisor.awaiting_start.append(asker)
        elif isinstance(change, m.Load):
            if self._deposits.get(change.resident) != asker.peer:
                raise ProtocolError("a load names a recipe that was not deposited")
            del self._deposits[change.resident]
            resident = residents.all[change.resident] = Resident(change.resident, change.name, asker)
            if failure := (_CLOSED if self._ending else supervisor.broken):
                residents.fail_load(resident, failure)
        elif self._ending:
            self.outbox.append(asker.answer(failure=_CLOSED))
        elif isinstance(change, m.Reload):
            supervisor.awaiting_reload.append(asker)
        elif change.resident in residents.all and residents.all[change.resident].loader is None:
            residents.all[change.resident].unloading = True
            residents.all[change.resident].unloaders.append(asker)
            supervisor.revive()
        else:
            self.outbox.append(asker.answer())

    # Workers

    def from_worker(self, worker: Worker, message: m.FromWorker, now: float) -> None:
        if isinstance(message, m.Finished):
            self.scheduler.finished(worker, message, now)
            self.supervisor.seats[worker.index].failures = 0
            if message.retire is None:
                return
            level = logging.INFO if message.device_error is None else logging.WARNING
            self.supervisor.retire(worker, message.retire, level)
        elif isinstance(message, m.Built):
            self.supervisor.built(worker, message, now)
        elif isinstance(message, m.Dropped):
            self.supervisor.dropped(worker, message.resident)
        else:
            self.supervisor.hello(worker)
        self._unsettled = True

    def worker_hung_up(self, worker: Worker, now: float) -> None:
        """It is usually exiting, and its own status says more than our SIGKILL would, so it gets a moment."""
        if worker.stage is not Stage.STOPPING:
            worker.mute_since, self._unsettled = now, True

    def worker_gone(self, worker: Worker, cause: str, now: float) -> None:
        if worker.peer in self.workers:
            self.supervisor.gone(worker, cause, now)
            self._unsettled = True

    # Decisions

    def step(self, now: float) -> float | None:
        """Acts on all that has come in. Returns when it must be called again, if nothing else comes."""
        wake_at = self._watch_idleness(now)
        for worker in self.workers.values():
            self._unsettled |= not worker.serving
        if self._unsettled or (self._reconcile_at is not None and now >= self._reconcile_at):
            self._reconcile_at = self.supervisor.reconcile(now)
            self._unsettled = self._residents.are_changing
            if self.supervisor.broken:
                self.scheduler.fail_queue(self.supervisor.broken)
            wake_at = self._watch_idleness(now)
        self.scheduler.assign(now)
        self.scheduler.ledger.tell_lenders()
        wake_at += [now] if self._unsettled and not self._residents.are_changing else []
        for worker in self.workers.values():
            if worker.flights and not worker.killed:
                check_at = timeouts.next_check(worker, self._limits.startup_timeout, now)
                if worker.overdue is not None:
                    self.supervisor.kill(worker, now, f"its call {worker.overdue[2]}")
                    self._unsettled, check_at = True, now
                if check_at is not None:
                    wake_at.append(check_at)
        if self._reconcile_at is not None:
            wake_at.append(self._reconcile_at)
        return min(wake_at, default=None)

    def _watch_idleness(self, now: float) -> list[float]:
        """Puts the workers to sleep, wakes them, or ends a closed pool. Returns when to look again."""
        supervisor, wake_at = self.supervisor, []
        if self.scheduler.calls or self._residents.are_changing or supervisor.is_reloading:
            self._idle_since, wanted = None, True
        elif self._closer is not None and not self._closer.lanes:
            self._ending, wanted = True, False
        elif self._limits.idle_timeout is None or not supervisor.started:
            wanted = True
        else:
            if self._idle_since is None:
                self._idle_since = now
            sleep_at = self._idle_since + self._limits.idle_timeout
            wanted = now < sleep_at
            wake_at = [sleep_at] if wanted else []
        wanted &= not self._ending
        self._unsettled |= wanted != supervisor.wanted
        supervisor.wanted = wanted
        return wake_at

    def _stats(self) -> PoolStats:
        workers = sorted(self.workers.values(), key=lambda worker: (worker.index, worker.generation))
        running = sum(bool(worker.flights) for worker in workers)
        in_flight = sum(
            len(flight.piece) - worker.pages[flight.page].progress().done
            for worker in workers
            for flight in worker.flights
        )
        return PoolStats(
            coordinator_pid=self._pid,
            workers=[WorkerStats(w.index, w.pid, w.device, _state(w), w.completed, w.waiting_on) for w in workers],
            queued=self.scheduler.queue.items + max(in_flight - running, 0),
            running=running,
            completed=self.scheduler.completed,
            failed=self.scheduler.failed,
            restarts=self.supervisor.restarts,
            lost_devices=[seat.device for seat in self.supervisor.seats if seat.lost],
        )


def _state(worker: Worker) -> str:
    if worker.stage in (Stage.STARTING, Stage.STOPPING):
        return str(worker.stage.value)
    if worker.flights:
        return "busy"
    return "idle" if worker.serving else "loading"
