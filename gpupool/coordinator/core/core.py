"""The coordinator without its I/O: messages and exits come in, and `outbox` holds what to do about them."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator
from itertools import count

from gpupool.coordinator.core.batches import Verdicts
from gpupool.coordinator.core.calls import Calls
from gpupool.coordinator.core.residents import UNLOADED, Request, Resident, Residents
from gpupool.coordinator.core.scheduler import Scheduler
from gpupool.coordinator.core.state import (
    Caller,
    Command,
    Discard,
    MapState,
    Pin,
    ProtocolError,
    Send,
    Stage,
    Worker,
)
from gpupool.coordinator.core.stats import distinct_names, percentiles, resident_stats, worker_stats
from gpupool.coordinator.core.supervisor import Supervisor
from gpupool.protocol import messages as m
from gpupool.protocol.messages import Failure, Hold, Load
from gpupool.protocol.stats import PoolStats

_TERMINATE_GRACE = 1.0
_REVIVE_AFTER = 5.0
_CLOSED = m.Failure("invalid", "Pool not running")
BRIDGE_SECONDS = 30.0
_POLL = 0.2

Process = tuple[int, int]


class Linger:
    """Keeps a shared pool alive for a while after a caller has left, to bridge a web worker's restart."""

    def __init__(self, is_alive: Callable[[Process], bool]) -> None:
        self._is_alive = is_alive
        self._bridges: dict[Process, float] = {}  # parents that may restart a caller, and until when
        self._look_at = 0.0
        self._can_be_found = True  # or else a restarted web worker would not come back here

    def expect_nobody(self) -> None:
        self._can_be_found = False
        self._bridges.clear()

    def caller_left(self, caller: Caller, now: float) -> None:
        if caller.parent is not None and self._can_be_found:
            self._bridges[caller.parent] = now + BRIDGE_SECONDS

    def bridged_until(self, now: float) -> float | None:
        """When to ask again, or None if nobody is expected back."""
        if self._bridges and now >= self._look_at:
            self._look_at = now + _POLL
            self._bridges = {p: until for p, until in self._bridges.items() if now < until and self._is_alive(p)}
        return self._look_at if self._bridges else None


class Core:
    def __init__(
        self, devices: list[str], limits: m.Limits, has_initializer: bool, linger: Linger | None = None
    ) -> None:
        """A shared pool has a `linger`, and any other has an owner: its first caller."""
        self.outbox: list[Command] = []
        self.workers: dict[int, Worker] = {}
        self.callers: dict[int, Caller] = {}
        self.owner: Caller | None = None
        self.name = ""
        self.gpu_uuids: dict[str, str] = {}
        self.linger = linger
        self._has_leavers = False
        self._verdicts = Verdicts(self.workers, self.outbox)
        self._limits = limits
        self._keys = count(1)  # peers, their segments and recipes share one numbering
        self._residents = Residents(self.workers, has_initializer, self.outbox)
        self.calls = Calls(len(devices), limits, self.outbox)
        self.scheduler = Scheduler(self.workers, self.calls, self.outbox)
        self.supervisor = Supervisor(
            self.workers,
            devices,
            self.calls,
            self.scheduler,
            self._residents,
            limits,
            self._keys,
            self.outbox,
            self._forget_findings,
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
        if self.linger is None and self.owner is None:
            self.owner = caller
        return caller

    def leave(self, caller: Caller, now: float) -> None:
        del self.callers[caller.peer]
        self._closing.discard(caller)
        self.scheduler.caller_gone(caller)
        self.loading.caller_left(caller.peer)
        if caller.listener is not None:
            self._tell_of_listeners(self.workers.values())
        if self.linger is not None and not caller.is_observer:
            self.linger.caller_left(caller, now)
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
                if message.call in caller.calls or (message.map_id is not None and message.map_id not in caller.maps):
                    raise ProtocolError("a call was repeated, or names a map that is not open")
                if (message.key or message.packed) and (len(message.items) != 1 or message.batching is None):
                    raise ProtocolError("a batched call must have one item, and its limits")
                self._revive_if_due(now)
                self.calls.submit(caller, message, self._refusal(caller, message), now)
                if message.map_id is not None:
                    self.scheduler.overflow.after_submit(caller.maps[message.map_id])
            case m.Release():
                self.calls.loans.release(caller, message.loans)
            case m.OpenMap():
                caller.maps.setdefault(message.map_id, MapState())
            case m.CloseMap() if message.map_id in caller.maps:
                self.scheduler.close_map(caller, message.map_id)
            case m.Resume() if message.map_id in caller.maps:
                self.scheduler.overflow.resume(caller.maps[message.map_id], message)
            case m.OpenPin():
                caller.pins.setdefault(message.pin, Pin(caller, message.pin))
            case m.ClosePin() if message.pin in caller.pins:
                self.scheduler.close_pin(caller, message.pin)
            case m.Cancel():
                if message.call in caller.calls:
                    self.scheduler.cancel(caller.calls[message.call], may_refuse=message.request is not None)
                else:
                    self.outbox.append(Send(caller.peer, m.NoSuchCall(message.call)))
                if message.request is not None:
                    self.outbox.append(Request(caller.peer, message.request).answer())
            case m.Waiting() if message.worker in self.workers:
                self.workers[message.worker].waiting_on = message.address
            case m.Imported():
                self.supervisor.versions.imported(message.paths)
                self._unsettled = True
            case m.Close():
                self._closing.add(caller)
            case m.AskStarted():
                call = caller.calls.get(message.call)
                has_started = call is not None and self.scheduler.has_started(call)
                self.outbox.append(Request(caller.peer, message.request).answer(m.pack(has_started)))
            case m.AskStats():
                self.outbox.append(Request(caller.peer, message.request).answer(m.pack(self._stats(now))))
            case m.AskReady():
                self.outbox.append(Request(caller.peer, message.request).answer(m.pack(self._is_ready())))
            case m.Label():
                if resident := self._residents.all.get(message.resident):
                    resident.name = message.name
                self.outbox.append(Request(caller.peer, message.request).answer(failure=None if resident else UNLOADED))
            case m.Listener() if message != caller.listener and not caller.is_observer:
                caller.listener = message
                self._tell_of_listeners(self.workers.values())
            case m.Refused():
                self.calls.count_failure(message.resident, "overloaded", 1)
            case m.Describe():
                self.loading.describe(Request(caller.peer, message.request), message.resident)
            case m.Broadcast():
                self.loading.take_deposit(caller.peer, message.recipe)
                self.supervisor.updates.broadcast(Request(caller.peer, message.request), message, caller.origin)
                self._unsettled = True
            case m.Load() | m.Hold() | m.AwaitReady() | m.Unload() | m.Reload():
                self._change(Request(caller.peer, message.request), message)
                self._unsettled = True

    def find_outdated(self, check: m.CheckSources) -> bytes | None:
        """A file or a variable that the workers have read in another version than a new load would."""
        supervisor = self.supervisor
        older = (worker for worker in self.workers.values() if worker.stage is Stage.UP and worker.born < check.since)
        if (changed := supervisor.versions.changed_on_disk(older)) or check.token is None or check.variables is None:
            return changed
        return supervisor.environment.take_on(check.token, check.variables, bool(self._residents.find(check.token)))

    def _revive_if_due(self, now: float) -> None:
        """A server has nobody to call `reload`, and what kept its workers from starting may have passed."""
        if self.supervisor.broken and self.linger is not None and now >= self.supervisor.broken_at + _REVIVE_AFTER:
            self.supervisor.revive()
            self._unsettled = True

    def _refusal(self, caller: Caller, request: m.Submit) -> m.Failure | None:
        if self.is_ending or (self.owner in self._closing and (caller is not self.owner or request.map_id is None)):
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
            self._reload(asker, change.resident)
        else:
            self.loading.unload(asker, change.resident)

    def _reload(self, asker: Request, resident: int | str | None) -> None:
        if resident is None:
            self.supervisor.awaiting_reload.append(asker)
        elif isinstance(resident, int):
            self.supervisor.updates.rebuild(asker, resident)
        elif key := {name: key for key, name in distinct_names(self._residents.all.values()).items()}.get(resident):
            self.supervisor.updates.rebuild(asker, key)
        else:
            self.outbox.append(asker.answer(failure=Failure("invalid", f"it has no resident {resident!r}")))

    def _tell_of_listeners(self, workers: Iterable[Worker]) -> None:
        """Lets workers know which log records each caller wants."""
        listeners = m.Listeners({peer: caller.listener for peer, caller in self.callers.items() if caller.listener})
        self.outbox += [Send(worker.peer, listeners) for worker in workers if worker.stage is not Stage.STARTING]

    def _forget_findings(self, resident: int) -> None:
        self._verdicts.forget(resident)
        self.calls.queue.batches.forget(resident)
        self.calls.unbatchable.discard(resident)

    # Workers

    def from_worker(self, worker: Worker, message: m.FromWorker, now: float) -> None:
        if isinstance(message, m.Finished):
            self.scheduler.finished(worker, message, now)
            self.supervisor.seats[worker.index].failures = 0
            if message.retire is None:
                return
            level = logging.INFO if message.device_error is None else logging.WARNING
            self.supervisor.retire(worker, message.retire, level)
        elif isinstance(message, m.Log):
            if message.caller in self.callers:
                self.outbox.append(Send(message.caller, message))
            return
        elif isinstance(message, m.Event):
            self.supervisor.log(message.level, f"{worker}: {message.message}")
        elif isinstance(message, m.Sources):
            self.supervisor.versions.record(worker, message)
        elif isinstance(message, m.Verdict):
            self._verdicts.note(worker, message)
            if m.MERGING in message.refuted and message.resident and worker.generation == self.supervisor.generation:
                self.calls.unbatchable.add(message.resident)
        elif isinstance(message, m.Built):
            self._verdicts.tell(worker, message.resident)
            self.supervisor.built(worker, message, now)
            if message.broke_device and worker.stage is not Stage.STOPPING:
                self.supervisor.kill(worker, now, "a factory broke its GPU context")
        elif isinstance(message, m.Updated):
            self.supervisor.updated(worker, message, now)
            if message.broke_device and worker.stage is not Stage.STOPPING:
                self.supervisor.kill(worker, now, "an update broke its GPU context")
        elif isinstance(message, m.Dropped):
            self._forget_findings(message.resident)
            self._forget_meters()
            self.supervisor.dropped(worker, message.resident)
        else:
            self.supervisor.hello(worker)
            self._tell_of_listeners([worker])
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
        workers = self.workers.values()
        for worker in workers:
            self._unsettled |= not worker.serving
        # Most steps only move calls along, and every line here adds to each call's latency.
        wake_at = self._supervise(now) if self._needs_supervision() else []
        wake_at.append(self.scheduler.assign(now))
        if self.calls.loans.untold:
            self.calls.loans.tell_lenders()
        for worker in workers:
            if worker.flights and not worker.killed:
                wake_at.append(self.scheduler.watch(worker, self._limits.startup_timeout, now))
                if worker.overdue is not None:
                    self.supervisor.kill(worker, now, f"its call {worker.overdue[2]}")
        return min(filter(None, wake_at), default=None)

    def _needs_supervision(self) -> bool:
        return bool(
            self._unsettled or self._reconcile_at or self._closing or self._has_leavers or self._limits.idle_timeout
        )

    def _supervise(self, now: float) -> list[float | None]:
        bridged_until, sleep_at = self._watch_callers(now), self._watch_idleness(now)
        if self._unsettled or (self._reconcile_at is not None and now >= self._reconcile_at):
            if self._residents.is_any_unloading:
                self.scheduler.overflow.refuse(self._residents.is_usable, UNLOADED)
            self._reconcile_at = self.supervisor.reconcile(now)
            self._unsettled = self._residents.are_changing
            if self.supervisor.broken:
                self.calls.fail_unplaced(self.supervisor.broken)
            sleep_at = self._watch_idleness(now)
        again = now if self._unsettled and not self._residents.are_changing else None
        return [bridged_until, sleep_at, self._reconcile_at, again]

    def _watch_callers(self, now: float) -> float | None:
        """Sees off callers that have closed, and lets go of what nobody holds. Returns when to look again."""
        for caller in [c for c in self._closing if c is not self.owner and not c.calls and not c.maps]:
            self._closing.remove(caller)
            self.outbox.append(Send(caller.peer, m.Goodbye()))
        if self.linger is None or not self._has_leavers:
            return None
        bridged_until = self.linger.bridged_until(now)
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
        elif self.owner is not None and self.owner in self._closing and not self.owner.maps:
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
        calls, names = self.calls, distinct_names(self._residents.all.values())
        by_resident = resident_stats(calls.open, calls.meters, workers, names)
        self._forget_meters()
        return PoolStats(
            coordinator_pid=os.getpid(),
            workers=[worker_stats(worker, names, now) for worker in workers],
            queued=sum(each.queued for each in by_resident.values()),
            running=sum(each.running for each in by_resident.values()),
            completed=calls.completed,
            failed=calls.failed,
            restarts=self.supervisor.restarts,
            lost_devices=[seat.device for seat in self.supervisor.seats if seat.lost],
            name=self.name,
            is_shared=self.linger is not None,
            callers=sum(not caller.is_observer for caller in self.callers.values()),
            residents=[r.name for r in self._residents.all.values() if r.key != m.INITIALIZER and not r.unloading],
            latency=percentiles(calls.latencies),
            batches=calls.queue.batches.stats(len(self._verdicts.failed)),
            by_resident=by_resident,
            gpu_uuids=self.gpu_uuids,
        )

    def _forget_meters(self) -> None:
        for key in self.calls.meters.keys() - self._residents.all.keys() - {None}:
            del self.calls.meters[key]

    def _is_ready(self) -> bool:
        """Whether a worker has every resident, or would be woken by a call."""
        if self.is_ending or self.owner in self._closing or self.supervisor.broken:
            return False
        generation = self.supervisor.generation
        return not self.supervisor.wanted or any(
            worker.stage is Stage.UP and worker.was_ready and worker.generation == generation
            for worker in self.workers.values()
        )


class Loading:
    def __init__(
        self, residents: Residents, supervisor: Supervisor, keys: Iterator[int], outbox: list[Command]
    ) -> None:
        self._residents = residents
        self._supervisor = supervisor
        self._keys = keys
        self._outbox = outbox
        self._deposits: dict[int, int] = {}  # recipes that are not loaded yet, and whose they are

    def deposit(self, peer: int) -> int:
        key = next(self._keys)
        self._deposits[key] = peer
        return key

    def take_deposit(self, peer: int, key: int) -> None:
        if self._deposits.get(key) != peer:
            raise ProtocolError("a request names a recipe that was not deposited")
        del self._deposits[key]

    def caller_left(self, peer: int) -> None:
        for key in [key for key, its_peer in self._deposits.items() if its_peer == peer]:
            del self._deposits[key]
            self._outbox.append(Discard(key))
        self._residents.caller_left(peer)

    def load(self, asker: Request, request: Load | Hold, refusal: Failure | None) -> None:
        """`refusal` is why no worker could build it, if it is not built yet."""
        resident = self._residents.find(request.token)
        if isinstance(request, Load):
            self.take_deposit(asker.peer, request.resident)
            if resident is None:
                resident = Resident(request.resident, request.name, request.token)
                self._residents.all[resident.key] = resident
            else:
                self._outbox.append(Discard(request.resident))
        if resident is None:
            self._outbox.append(asker.answer(failure=UNLOADED))
            return
        resident.loaders.append(asker)
        resident.holders.add(asker.peer)
        if not resident.is_loaded and refusal is not None:
            self._residents.fail_load(resident, refusal)

    def describe(self, asker: Request, key: int) -> None:
        if self._residents.is_usable(key) and (resident := self._residents.all[key]).seats:
            self._outbox.append(asker.answer(self._residents.describe(resident, self._supervisor.generation)))
        else:
            self._outbox.append(asker.answer(failure=UNLOADED))

    def unload(self, asker: Request, key: int) -> None:
        resident = self._residents.all.get(key)
        if resident is not None and resident.is_loaded:
            resident.holders.discard(asker.peer)
            if resident.token is None or not resident.holders:
                resident.unloading = True
                resident.unloaders.append(asker)
                self._supervisor.revive()
                return
        elif resident is not None:  # its loader was interrupted
            self._residents.let_go(resident, asker.peer)
        elif self._deposits.get(key) == asker.peer:  # a spare slot, or a recipe whose load was never sent
            del self._deposits[key]
            self._outbox.append(Discard(key))
        self._outbox.append(asker.answer())
