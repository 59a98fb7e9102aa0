"""The coordinator without its I/O: messages and exits come in, and `outbox` holds what to do about them."""

import logging
import os
from itertools import count

from gpupool.coordinator import measures, timeouts
from gpupool.coordinator.calls import Calls
from gpupool.coordinator.loading import UNLOADED, Loading
from gpupool.coordinator.residents import Request, Residents
from gpupool.coordinator.scheduler import Scheduler
from gpupool.coordinator.state import Announce, Caller, Command, Lane, Pin, ProtocolError, Send, Stage, Worker
from gpupool.coordinator.supervisor import Supervisor
from gpupool.coordinator.tenancy import Tenancy
from gpupool.coordinator.versions import Versions
from gpupool.wire import messages as m
from gpupool.wire.stats import PoolStats

_TERMINATE_GRACE = 1.0
_REVIVE_AFTER = 5.0
_CLOSED = m.Failure("invalid", "Pool not running")


class Core:
    def __init__(
        self, devices: list[str], limits: m.Limits, has_initializer: bool, tenancy: Tenancy | None = None
    ) -> None:
        """A shared pool has a `tenancy`, and any other has an owner: its first caller."""
        self.outbox: list[Command] = []
        self.workers: dict[int, Worker] = {}
        self.callers: dict[int, Caller] = {}
        self.owner: Caller | None = None
        self.name = ""
        self.tenancy = tenancy
        self._has_leavers = False
        self._versions = Versions()
        self._limits = limits
        self._keys = count(1)  # peers, their segments and recipes share one numbering
        self._residents = Residents(self.workers, has_initializer, self.outbox)
        self.calls = Calls(len(devices), limits, self.outbox)
        self.scheduler = Scheduler(self.workers, self.calls, self.outbox)
        self.supervisor = Supervisor(
            self.workers, devices, self.calls, self.scheduler, self._residents, limits, self._keys, self.outbox
        )
        self.loading = Loading(self._residents, self.supervisor, self._keys, self.outbox)
        self._closing: set[Caller] = set()
        self.is_ending = False
        self._unsettled = True  # the supervisor has something to look at
        self._reconcile_at: float | None = None
        self._idle_since: float | None = None

    @property
    def has_ended(self) -> bool:
        return self.is_ending and not self.workers

    # Callers

    def join(self, request: m.Join) -> Caller:
        caller = Caller(next(self._keys), request.origin, request.parent, request.is_observer)
        self.callers[caller.peer] = caller
        if self.tenancy is None and self.owner is None:
            self.owner = caller
        return caller

    def leave(self, caller: Caller, now: float) -> None:
        del self.callers[caller.peer]
        self._closing.discard(caller)
        self.scheduler.caller_gone(caller)
        self.loading.caller_left(caller.peer)
        if self.tenancy is not None and not caller.is_observer:
            self.tenancy.caller_left(caller, now)
            self._has_leavers = True
        if caller is self.owner:
            self.terminate(now)
        self._unsettled = True

    def terminate(self, now: float) -> None:
        self.is_ending, self.supervisor.wanted, self._unsettled = True, False, True
        self.supervisor.awaiting_reload.clear()
        for worker in self.workers.values():
            self.scheduler.take_back_all(worker)
            self.supervisor.stop(worker, now, _TERMINATE_GRACE)

    def from_caller(self, caller: Caller, message: m.FromCaller, now: float) -> None:
        match message:
            case m.Submit():
                if message.call in caller.calls or (message.lane is not None and message.lane not in caller.lanes):
                    raise ProtocolError("a call was repeated, or names a map that is not open")
                if message.batching is not None and len(message.traits) != len(message.items):
                    raise ProtocolError("a batched call lacks a trait for each item")
                self._revive_if_due(now)
                self.calls.submit(caller, message, self._refusal(caller, message), now)
            case m.Release():
                self.calls.ledger.release(caller, message.loans)
            case m.OpenLane():
                caller.lanes.setdefault(message.lane, Lane())
            case m.CloseLane() if message.lane in caller.lanes:
                self.scheduler.close_lane(caller, message.lane)
            case m.OpenPin():
                caller.pins.setdefault(message.pin, Pin(caller, message.pin))
            case m.ClosePin() if message.pin in caller.pins:
                self.scheduler.close_pin(caller, message.pin)
            case m.Cancel():
                if message.call in caller.calls:
                    self.scheduler.cancel(caller.calls[message.call])
                else:
                    self.outbox.append(Send(caller.peer, m.NoSuchCall(message.call)))
                if message.request is not None:
                    self.outbox.append(Request(caller.peer, message.request).answer())
            case m.Waiting() if message.worker in self.workers:
                self.workers[message.worker].waiting_on = message.address
            case m.Close():
                self._closing.add(caller)
            case m.AskStarted():
                call = caller.calls.get(message.call)
                has_started = call is not None and self.scheduler.has_started(call)
                self.outbox.append(Request(caller.peer, message.request).answer(m.pack(has_started)))
            case m.AskStats():
                self.outbox.append(Request(caller.peer, message.request).answer(m.pack(self._stats(now))))
            case m.Describe():
                self.loading.describe(Request(caller.peer, message.request), message.resident)
            case m.Load() | m.Hold() | m.AwaitReady() | m.Unload() | m.Reload():
                self._change(Request(caller.peer, message.request), message)
                self._unsettled = True

    def _revive_if_due(self, now: float) -> None:
        """A server has nobody to call `reload`, and what kept its workers from starting may have passed."""
        if self.supervisor.broken and self.tenancy is not None and now >= self.supervisor.broken_at + _REVIVE_AFTER:
            self.supervisor.revive()
            self._unsettled = True

    def _refusal(self, caller: Caller, request: m.Submit) -> m.Failure | None:
        if self.is_ending or (self.owner in self._closing and (caller is not self.owner or request.lane is None)):
            return _CLOSED
        if request.target.resident is not None and not self._residents.is_usable(request.target.resident):
            return UNLOADED
        pin = None if request.pin is None else caller.pins.get(request.pin)
        return self.supervisor.broken if pin is None or pin.worker is None else None

    def _change(self, asker: Request, change: m.Load | m.Hold | m.AwaitReady | m.Unload | m.Reload) -> None:
        if isinstance(change, m.Load | m.Hold):
            self.loading.load(asker, change, _CLOSED if self.is_ending else self.supervisor.broken)
        elif isinstance(change, m.AwaitReady):
            self.supervisor.awaiting_start.append(asker)
        elif self.is_ending:
            self.outbox.append(asker.answer(failure=_CLOSED))
        elif isinstance(change, m.Reload):
            self.supervisor.awaiting_reload.append(asker)
        else:
            self.loading.unload(asker, change.resident)

    # Workers

    def from_worker(self, worker: Worker, message: m.FromWorker, now: float) -> None:
        if isinstance(message, m.Finished):
            self.scheduler.finished(worker, message, now)
            self.supervisor.seats[worker.index].failures = 0
            if message.retire is None:
                return
            level = logging.INFO if message.device_error is None else logging.WARNING
            self.supervisor.retire(worker, message.retire, level)
        elif isinstance(message, m.Event):
            self.supervisor.log(message.level, f"{worker}: {message.message}")
        elif isinstance(message, m.Sources):
            self._note_sources(worker, message)
        elif isinstance(message, m.Built):
            self.supervisor.built(worker, message, now)
            if message.broke_device and worker.stage is not Stage.STOPPING:
                self.supervisor.kill(worker, now, "a factory broke its GPU context")
        elif isinstance(message, m.Dropped):
            self.calls.queue.batches.costs.pop(message.resident, None)
            self.supervisor.dropped(worker, message.resident)
        else:
            self.supervisor.hello(worker)
        self._unsettled = True

    def _note_sources(self, worker: Worker, sources: m.Sources) -> None:
        changed, supervisor = self._versions.record(worker, sources.stamps), self.supervisor
        if changed is not None and worker.generation == supervisor.generation:
            others = [other for other in self.workers.values() if other.stage is Stage.UP and other is not worker]
            if any(other.stamps.get(changed, stamp := worker.stamps[changed]) != stamp for other in others):
                supervisor.awaiting_reload.append(Request(0, 0))
            name = changed.decode(errors="backslashreplace")
            supervisor.log(logging.WARNING, f"{name} has changed, so the pool is moving to the new version")
            self.outbox.append(Announce(m.Reloaded()))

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
        workers = self.workers.values()
        for worker in workers:
            self._unsettled |= not worker.serving
        # Most steps only move calls along, and every line here adds to each call's latency.
        wake_at = self._supervise(now) if self._needs_supervision() else []
        wake_at.append(self.scheduler.assign(now))
        if self.calls.ledger.untold:
            self.calls.ledger.tell_lenders()
        for worker in workers:
            if worker.flights and not worker.killed:
                request = worker.flights[0].pieces[0].call.request
                if request.divisible:
                    wake_at.append(self.scheduler.share_out(worker, now))
                if request.timeout is not None:
                    wake_at.append(timeouts.next_check(worker, request.timeout, self._limits.startup_timeout, now))
                if worker.overdue is not None:
                    self.supervisor.kill(worker, now, f"its call {worker.overdue[2]}")
                    wake_at.append(now)
        return min(filter(None, wake_at), default=None)

    def _needs_supervision(self) -> bool:
        return bool(
            self._unsettled or self._reconcile_at or self._closing or self._has_leavers or self._limits.idle_timeout
        )

    def _supervise(self, now: float) -> list[float | None]:
        bridged_until, sleep_at = self._watch_callers(now), self._watch_idleness(now)
        if self._unsettled or (self._reconcile_at is not None and now >= self._reconcile_at):
            self._reconcile_at = self.supervisor.reconcile(now)
            self._unsettled = self._residents.are_changing
            if self.supervisor.broken:
                self.calls.fail_unplaced(self.supervisor.broken)
            sleep_at = self._watch_idleness(now)
        again = now if self._unsettled and not self._residents.are_changing else None
        return [bridged_until, sleep_at, self._reconcile_at, again]

    def _watch_callers(self, now: float) -> float | None:
        """Sees off callers that have closed, and lets go of what nobody holds. Returns when to look again."""
        for caller in [c for c in self._closing if c is not self.owner and not c.calls and not c.lanes]:
            self._closing.remove(caller)
            self.outbox.append(Send(caller.peer, m.Goodbye()))
        if self.tenancy is None or not self._has_leavers:
            return None
        bridged_until = self.tenancy.bridged_until(now)
        if bridged_until is None:
            self._has_leavers, self._unsettled = False, True
            self._residents.release_unheld()
            if all(caller.is_observer for caller in self.callers.values()):
                self.terminate(now)
        return bridged_until

    def _watch_idleness(self, now: float) -> float | None:
        """Puts the workers to sleep, wakes them, or ends a closed pool. Returns when to look again."""
        supervisor, wake_at = self.supervisor, None
        if self.calls.open or self._residents.are_changing or supervisor.is_reloading:
            self._idle_since, wanted = None, True
        elif self.owner is not None and self.owner in self._closing and not self.owner.lanes:
            self.is_ending, wanted = True, False
        elif self._limits.idle_timeout is None or not supervisor.started or any(w.pins for w in self.workers.values()):
            self._idle_since, wanted = None, True
        else:
            if self._idle_since is None:
                self._idle_since = now
            sleep_at = self._idle_since + self._limits.idle_timeout
            wanted = now < sleep_at
            wake_at = sleep_at if wanted else None
        wanted &= not self.is_ending
        self._unsettled |= wanted != supervisor.wanted
        supervisor.wanted = wanted
        return wake_at

    def _stats(self, now: float) -> PoolStats:
        workers = sorted(self.workers.values(), key=lambda worker: (worker.index, worker.generation))
        calls = self.calls
        return PoolStats(
            coordinator_pid=os.getpid(),
            workers=[measures.worker_stats(worker, now) for worker in workers],
            queued=calls.queue.items
            + calls.queue.unripe
            + calls.pins.items
            + sum(map(measures.unstarted_items, workers)),
            running=sum(map(measures.running_items, workers)),
            completed=calls.completed,
            failed=calls.failed,
            restarts=self.supervisor.restarts,
            lost_devices=[seat.device for seat in self.supervisor.seats if seat.lost],
            name=self.name,
            is_shared=self.tenancy is not None,
            callers=sum(not caller.is_observer for caller in self.callers.values()),
            residents=[r.name for r in self._residents.all.values() if r.key != m.INITIALIZER and not r.unloading],
            latency=measures.percentiles(calls.latencies),
            batches=calls.queue.batches.stats(),
        )
