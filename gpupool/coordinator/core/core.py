"""The core's entry point. It hands each event to the right part, and decides when the pool sleeps or ends."""

import logging
import math
import os
from collections.abc import Callable, Iterable

from gpupool.coordinator.core.calls import CANCELLED, Calls
from gpupool.coordinator.core.residents import UNLOADED, Asker, Residents
from gpupool.coordinator.core.scheduler import Scheduler
from gpupool.coordinator.core.state import (
    ENDING,
    KILLED,
    SERVING,
    STARTING,
    UP,
    Caller,
    MapState,
    Pin,
    PoolState,
    ProtocolError,
    Send,
    Worker,
)
from gpupool.coordinator.core.stats import distinct_names, worker_stats
from gpupool.coordinator.core.supervisor import Supervisor
from gpupool.protocol import messages as m
from gpupool.protocol.stats import PoolStats

_TERMINATE_GRACE = 1.0  # seconds for an idle worker to exit, when the pool is ended at once
_REVIVE_AFTER = 5.0  # seconds after which a call makes a broken shared pool try again
_BRIDGE_SECONDS = 30.0  # how long a shared pool waits for a web worker's successor
_LOOK_EVERY = 0.2  # seconds between checks, meanwhile, that the server is still alive

_CLOSED = m.Failure("invalid", "Pool not running")

Process = tuple[int, int]  # a pid, and when that process started


class Linger:
    """Keeps a shared pool, and the residents of a caller that has left, until that caller's successor can arrive.

    Such a wait is a *bridge*. Without it, each restart of a web worker could load every model again.
    """

    def __init__(self, is_alive: Callable[[Process], bool]) -> None:
        self._is_alive = is_alive
        self.bridges: dict[int, tuple[Process, float]] = {}  # by caller that has left: its parent, and a deadline
        self.look_at = math.inf  # when the bridges must be checked
        self._can_be_found = True  # a restarted web worker would come back to this pool

    def expect_nobody(self) -> None:
        """Notes that the pool has given up its name, so no new caller will find it."""
        self._can_be_found = False
        self.bridges.clear()

    def caller_left(self, caller: Caller, now: float) -> None:
        self.look_at = now
        if caller.parent is not None and self._can_be_found:
            self.bridges[caller.peer] = caller.parent, now + _BRIDGE_SECONDS

    def look(self, now: float) -> None:
        """Ends the bridges whose time is over, or whose parent process has died."""
        alive = set(filter(self._is_alive, {parent for parent, _ in self.bridges.values()}))
        for peer, (parent, until) in list(self.bridges.items()):
            if now >= until or parent not in alive:
                del self.bridges[peer]
        self.look_at = now + _LOOK_EVERY if self.bridges else math.inf


class Core:
    """Takes callers' and workers' messages and exits. After `step`, its `outbox` holds what to do about them."""

    def __init__(
        self, devices: list[str], limits: m.Limits, has_initializer: bool, linger: Linger | None = None
    ) -> None:
        """A shared pool has a `linger`. A private pool has an owner instead: its first caller."""
        self.pool = pool = PoolState(limits)
        self.outbox, self.workers, self.callers = pool.outbox, pool.workers, pool.callers
        self.owner: Caller | None = None
        self.linger = linger
        self.name = ""  # this and the next are only for `PoolStats`
        self.gpu_uuids: dict[str, str] = {}
        self.is_ending = False  # the pool has ended once this is set and it has no workers
        self._idle_timeout = limits.idle_timeout
        self.residents = Residents(pool, has_initializer)
        self.calls = Calls(pool, len(devices), self._name_of)
        self.scheduler = Scheduler(pool, self.calls)
        self.supervisor = Supervisor(pool, devices, self.calls, self.scheduler, self.residents)
        self._closing: set[Caller] = set()  # the callers that have sent `Close`, and wait for their `Goodbye`
        self._unsettled = True  # something has changed that the supervisor must look at
        self._reconcile_at = math.inf  # when the supervisor must look, even if nothing changes
        self._supervise_at = math.inf  # the same for `_supervise` as a whole
        self._idle_since: float | None = None

    # Callers

    def join(self, request: m.Join) -> Caller:
        caller = Caller(next(self.pool.keys), request.origin, request.parent, request.is_observer)
        self.callers[caller.peer] = caller
        if self.linger is None and self.owner is None:
            self.owner = caller
        return caller

    def leave(self, caller: Caller, now: float) -> None:
        del self.callers[caller.peer]
        self._closing.discard(caller)
        self.scheduler.caller_gone(caller)
        self.residents.caller_left(caller.peer)
        if caller.listener is not None:
            self._tell_of_listeners(self.workers.values())
        if self.linger is not None and not caller.is_observer:
            self.linger.caller_left(caller, now)
        if caller is self.owner:
            self._terminate(now)
        self._unsettled = True

    def _terminate(self, now: float) -> None:
        """Ends the pool without finishing its calls."""
        self.is_ending, self.supervisor.wanted, self._unsettled = True, False, True
        self.supervisor.awaiting_reload.clear()
        for worker in self.workers.values():
            self.scheduler.take_back_all(worker)
            self.supervisor.stop(worker, now, _TERMINATE_GRACE)

    def from_caller(self, caller: Caller, message: m.FromCaller, now: float) -> None:
        match message:
            case m.Submit() if message.map_id is not None and message.map_id not in caller.maps:
                # One of the caller's threads has closed the map while another was sending.
                failed = m.Failed(message.call, message.first, len(message.items), CANCELLED)
                self.outbox.append(Send(caller.peer, failed))
            case m.Submit():
                if message.call in caller.calls:
                    raise ProtocolError("a call was repeated")
                if message.call < 0 or message.target.call_kind is m.CallKind.CLOSE:
                    raise ProtocolError("only the pool closes a stream, and numbers its calls below 0")
                if (message.key or message.packed) and (len(message.items) != 1 or message.batching is None):
                    raise ProtocolError("a batched call must have one item, and its limits")
                piece = self.calls.admit(caller, message, self._refusal(caller, message, now), now)
                if piece is not None and (self._unsettled or not self.scheduler.start_at_once(piece, now)):
                    self.calls.push(piece)
            case m.Release():
                self.calls.loans.release(caller, message.loans)
            case m.OpenMap():
                caller.maps.setdefault(message.map_id, MapState(credit=message.credit))
            case m.CloseMap():
                if message.map_id in caller.maps:
                    self.scheduler.close_map(caller, message.map_id)
            case m.Credit():
                if its_map := caller.maps.get(message.map_id):
                    its_map.renew(message)
                    if its_map.credit <= 0 or its_map in self.calls.paused:
                        self.calls.follow_credit(its_map)
            case m.OpenPin():
                caller.pins.setdefault(message.pin, Pin(caller, message.pin))
            case m.ClosePin():
                if message.pin in caller.pins:
                    self.calls.close_pin(caller.pins[message.pin])
            case m.Cancel():
                if message.call in caller.calls:
                    self.scheduler.cancel(caller.calls[message.call], may_refuse=message.request is not None)
                else:
                    self.outbox.append(Send(caller.peer, m.NoSuchCall(message.call)))
                if message.request is not None:
                    self.outbox.append(Send(caller.peer, m.Answer(message.request)))
            case m.Hello():
                self.outbox.append(Send(caller.peer, message))
            case m.Waiting():
                if message.worker in self.workers:
                    self.workers[message.worker].waiting_on = message.address
            case m.Imported():
                self.supervisor.versions.imported(message.paths)
                self._unsettled = True
            case m.Listener():
                if message != caller.listener and not caller.is_observer:
                    caller.listener = message
                    self._tell_of_listeners(self.workers.values())
            case m.Receipt():
                self.pool.take_receipt(caller, message)
            case m.Close():
                self._closing.add(caller)
            case _:
                self._answer(caller, Asker(caller.peer, message.request), message, now)

    def _answer(self, caller: Caller, asker: Asker, request: m.FromCaller, now: float) -> None:
        """Answers a request at once, or passes it to the part that will answer later."""
        supervisor = self.supervisor
        match request:
            case m.AskStarted():
                call = caller.calls.get(request.call)
                self.outbox.append(asker.answer(m.pack(call is not None and self.scheduler.has_started(call))))
            case m.Ask(topic="stats"):
                self.outbox.append(asker.answer(m.pack(self._stats(now))))
            case m.Ask(topic="files"):
                self.outbox.append(asker.answer(m.pack(supervisor.versions.files_read())))
            case m.Ask(topic="readiness"):
                self.outbox.append(asker.answer(m.pack(self._is_ready())))
            case m.Label():
                if resident := self.residents.all.get(request.resident):
                    resident.name = request.name
                self.outbox.append(asker.answer(failure=None if resident else UNLOADED))
            case m.Describe():
                self.residents.describe(asker, request.resident, supervisor.generation)
            case m.Load() | m.Hold():
                refusal = _CLOSED if self.is_ending else self.pool.broken
                self.residents.load(asker, request, refusal, supervisor.versions.is_current)
            case m.Broadcast():
                self.residents.take_deposit(caller.peer, request.recipe)
                supervisor.updates.broadcast(asker, request, caller.origin)
            case m.AwaitReady():
                supervisor.awaiting_start.append(asker)
            case m.Reload() | m.Unload() if self.is_ending:
                self.outbox.append(asker.answer(failure=_CLOSED))
            case m.Reload():
                self._reload(asker, request)
            case m.Unload():
                if self.residents.unload(asker, request.share):
                    supervisor.revive()  # that resident may be what kept workers from starting
        self._unsettled |= not isinstance(request, m.AskStarted | m.Ask)

    def why_outdated(self, check: m.CheckSources) -> str | None:
        """Names a file or a variable that the workers have read in another version than a new load would.

        If there is none, the pool takes on the load's variables.
        """
        self._unsettled = True
        if changed := self.supervisor.versions.changed_on_disk(check):
            return (
                f"{os.fsdecode(changed)} has changed since the running pool read it. To keep to one pool, call "
                "reload() after such a change and before the next load"
            )
        if check.token is None or check.variables is None:
            return None
        if name := self.residents.take_on(check.token, check.variables, check.latest):
            return (
                f"the running pool has another value of the variable {os.fsdecode(name)}. Set it alike in every "
                "process, or list it in GPUPOOL_IGNORE if the workers do not need it"
            )
        return None

    def _refusal(self, caller: Caller, request: m.Submit, now: float) -> m.Failure | None:
        """Returns why the pool cannot take this call, if it cannot."""
        # An owner that has closed its pool may still send the rest of its maps.
        if self.is_ending or (self.owner in self._closing and (caller is not self.owner or request.map_id is None)):
            return _CLOSED
        supervisor, key = self.supervisor, request.target.resident
        if self.pool.broken and self.linger is not None and now >= supervisor.broken_at + _REVIVE_AFTER:
            supervisor.revive()  # a server has nobody to call `reload`, and the cause may have passed
            self._unsettled = True
        if key is not None and (key not in self.residents.all or self.residents.all[key].unloading):
            return UNLOADED
        if self.pool.broken and request.pin in caller.pins and caller.pins[request.pin].worker is not None:
            return None  # a retired worker still serves its pins
        return self.pool.broken

    def _reload(self, asker: Asker, request: m.Reload) -> None:
        """Starts a reload of the resident that is named by its token, key or name, or else of the whole pool."""
        keys = {name: key for key, name in distinct_names(self.residents.all.values()).items() if key}
        if found := self.residents.find(request.token):
            self.supervisor.reload_resident(asker, found.key)
        elif request.token is not None:  # an older pool of a server need not have that resident
            self.outbox.append(asker.answer())
        elif request.resident is None:
            self.supervisor.awaiting_reload.append(asker)
        elif isinstance(request.resident, int):
            self.supervisor.reload_resident(asker, request.resident)
        elif request.resident in keys:
            self.supervisor.reload_resident(asker, keys[request.resident])
        else:
            self.outbox.append(asker.answer(failure=m.Failure("invalid", f"it has no resident {request.resident!r}")))

    def _tell_of_listeners(self, workers: Iterable[Worker]) -> None:
        """Lets workers know which log records each caller wants."""
        listeners = m.Listeners(self.pool.listeners())
        self.outbox += [Send(worker.peer, listeners) for worker in workers if worker.state is not STARTING]

    def _name_of(self, resident: int | None) -> str:
        return "" if resident is None else distinct_names(self.residents.all.values()).get(resident, "")

    # Workers

    def from_worker(self, worker: Worker, message: m.FromWorker, now: float) -> None:
        supervisor = self.supervisor
        match message:
            case m.Finished():
                self.scheduler.finished(worker, message, now)
                supervisor.seats[worker.index].failures = 0
                if message.retire is None:
                    return
                supervisor.retire(worker, message.retire, logging.WARNING if message.device_error else logging.INFO)
            case m.Log():
                if message.caller in self.callers:
                    self.pool.forward(self.callers[message.caller], message)
                return
            case m.Freed():
                self.scheduler.freed.note(worker, message, now)
                if message.reloaded is not None:
                    self.calls.meters.count_reload(*message.reloaded)
                return
            case m.Event():
                self.pool.log(message.level, f"{worker}: {message.message}")
            case m.Sources():
                supervisor.versions.record(worker, message)
            case m.Verdict():
                self.calls.findings.note_verdict(worker, message, supervisor.generation)
                self.calls.meters.too_large += message.too_large
            case m.ChoreDone():
                supervisor.chore_done(worker, message, now)
            case m.Hello():
                supervisor.hello(worker)
                self._tell_of_listeners([worker])
        self._unsettled = True

    def worker_hung_up(self, worker: Worker, now: float) -> None:
        """Notes that a worker's channel has closed. It is not killed at once, as its exit status tells the cause."""
        if worker.state not in ENDING:
            worker.hung_up_at, self._unsettled = now, True

    def worker_gone(self, worker: Worker, cause: str, now: float) -> None:
        if worker.peer in self.workers:
            self.supervisor.gone(worker, cause, now)
            self._unsettled = True

    # Decisions

    def step(self, now: float) -> float | None:
        """Acts on all that has come in. Returns when it must be called again, or None if only after another event."""
        workers, calls, has_staged = self.workers.values(), self.calls, False
        for worker in workers:
            self._unsettled |= worker.state is not SERVING
            has_staged |= len(worker.flights) > 1
        # Most steps only move calls along, and every line here adds to each call's latency.
        if self._unsettled or now >= self._supervise_at or self._closing or self._idle_timeout:
            self._supervise_at = self._supervise(now)
        wake_at = self._supervise_at
        if calls.queue.size or calls.deadlines.pending or has_staged or self.scheduler.freed.standing_by:
            wake_at = min(wake_at, self.scheduler.assign(now))
        if calls.loans.released:
            calls.loans.tell_lenders()
        for worker in workers:
            if worker.flights and worker.state is not KILLED:
                wake_at = min(wake_at, self.scheduler.watch(worker, now))
                if worker.overdue is not None:
                    self.supervisor.replace(worker, now, f"its call {worker.overdue.what}")
        return None if wake_at == math.inf else wake_at

    def _supervise(self, now: float) -> float:
        """Makes the decisions that are not about single calls. Returns when to look again."""
        bridged_until, sleep_at = self._watch_callers(now), self._watch_idleness(now)
        if self._unsettled or now >= self._reconcile_at:
            for call in self.calls.awaiting_credit():  # an unload must not wait for the reader of a paused map
                if call.resident is not None and not self.residents.is_usable(call.resident):
                    self.calls.fail_waiting(call, UNLOADED)
            self._reconcile_at = self.supervisor.reconcile(now)
            self._unsettled = self.residents.are_changing
            sleep_at = self._watch_idleness(now)
        if self._unsettled and not self.residents.are_changing:  # the workers have just become wanted, or unwanted
            return now
        return min(bridged_until, sleep_at, self._reconcile_at)

    def _watch_callers(self, now: float) -> float:
        """Says `Goodbye` to callers that have closed, and frees the residents, or the shared pool, that no caller
        holds.

        Returns when to look again.
        """
        if self.owner in self._closing:  # the owner's `join` must not wait for the reader of another process's map
            for call in self.calls.awaiting_credit():
                if call.caller is not self.owner:
                    self.calls.fail_waiting(call, _CLOSED)
        for caller in [c for c in self._closing if c is not self.owner and not c.calls and not c.maps]:
            self._closing.remove(caller)
            self.outbox.append(Send(caller.peer, m.Goodbye()))
        if (linger := self.linger) is None:
            return math.inf
        if now >= linger.look_at:
            linger.look(now)
            self.residents.release_unheld(linger.bridges.keys())
            self._unsettled = True
            if not linger.bridges and all(caller.is_observer for caller in self.callers.values()):
                self._terminate(now)
        return linger.look_at

    def _watch_idleness(self, now: float) -> float:
        """Decides whether workers are wanted: not after `idle_timeout`, nor once a closed pool has no work left.

        Returns when to look again.
        """
        supervisor, sleep_at = self.supervisor, math.inf
        has_calls = self.calls.queue.size or any(worker.flights for worker in self.workers.values())
        has_work = has_calls or self.residents.are_changing or supervisor.is_reloading
        if self.owner in self._closing and not (has_work or self.calls.open or self.owner.maps):
            self.is_ending = True
        has_pins = any(worker.pins for worker in self.workers.values())
        if has_work or has_pins or not self._idle_timeout or not supervisor.started:
            self._idle_since = None
        else:
            if self._idle_since is None:
                self._idle_since = now
            sleep_at = self._idle_since + self._idle_timeout
        wanted = now < sleep_at and not self.is_ending
        self._unsettled |= wanted != supervisor.wanted
        supervisor.wanted = wanted
        return sleep_at if wanted else math.inf

    # Reports

    def _stats(self, now: float) -> PoolStats:
        workers = sorted(self.workers.values(), key=lambda worker: (worker.index, worker.generation))
        meters, names = self.calls.meters, distinct_names(self.residents.all.values())
        by_resident = meters.read_residents(self.calls.open, workers, names)
        meters.forget_all_but(self.residents.all)
        return PoolStats(
            coordinator_pid=os.getpid(),
            workers=[worker_stats(worker, names, now) for worker in workers],
            queued=sum(each.queued for each in by_resident.values()),
            running=sum(each.running for each in by_resident.values()),
            completed=meters.completed,
            failed=meters.failed,
            restarts=self.supervisor.restarts,
            lost_devices=[seat.device for seat in self.supervisor.seats if seat.lost],
            name=self.name,
            is_shared=self.linger is not None,
            callers=sum(not caller.is_observer for caller in self.callers.values()),
            residents=[r.name for r in self.residents.all.values() if r.key != m.INITIALIZER and not r.unloading],
            latency=meters.read_latency(),
            batches=meters.read_batches(len(self.calls.findings.failed)),
            by_resident=by_resident,
            failed_residents={names[r.key]: self.pool.failures[r.key].message for r in self.residents.failed()},
            gpu_uuids=self.gpu_uuids,
        )

    def _is_ready(self) -> bool:
        """Returns whether a worker has every resident, or would be woken by a call."""
        if self.is_ending or self.owner in self._closing or self.pool.broken or self.residents.failed():
            return False
        generation = self.supervisor.generation
        return not self.supervisor.wanted or any(
            worker.state in UP and worker.was_ready and worker.generation == generation
            for worker in self.workers.values()
        )
