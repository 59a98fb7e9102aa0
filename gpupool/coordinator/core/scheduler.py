"""Decides which worker runs which items.

The rules that it keeps:

- An item that has begun is never dispatched again, unless its call has retries left or the item was in a batch.
- A worker has one dispatch running, or a few if their runs may overlap, and one staged. A worker with a device may have
  a third, which is being finished or waits to be prepared.
- A batch that must wait behind a run is sent only when it is full, as a smaller batch would gain from the calls that
  arrive meanwhile. The last idle worker may wait for a batch to fill too: see gathering.py.
- Staged work has not begun, even if the worker has prepared it. It can be cancelled, is not blamed for a crash and
  starts no timeout. It is taken back if another worker could start it, or if other work outranks it.
- Nothing is staged behind a higher rank, unless its lane is owed a turn.
- Calls go to a worker that has their session loaded: see freed.py.
- A call that is split for its size lets higher ranks run between its parts.
- A call whose `queue_timeout` passes before it has begun fails, and never runs.
- If a worker dies with several items under way, no item is blamed. Only a session's runs overlap, and those are pure,
  so each item runs again by itself.
"""

import logging
import math
from operator import attrgetter

from msgspec.structs import replace

from gpupool.batching.packing import size_of
from gpupool.coordinator.core.batches import keep_apart
from gpupool.coordinator.core.calls import CANCELLED, Calls
from gpupool.coordinator.core.freed import FreedSessions
from gpupool.coordinator.core.queue import Lane
from gpupool.coordinator.core.state import (
    SERVES_PINS,
    SERVING,
    Caller,
    Discard,
    Flight,
    OpenCall,
    Piece,
    PoolState,
    Send,
    Worker,
)
from gpupool.coordinator.core.timeouts import check_load, check_timeout
from gpupool.protocol.journal import Position
from gpupool.protocol.messages import LOAN_SLICE, DropMap, Failure, Finished, Part, Run, waited_too_long

_STUCK_AFTER = 0.02  # a staged dispatch that has waited this many seconds, while a later one has finished, is stuck
_SLOW_CHUNK = 0.04  # a chunk that has run for this many seconds is broken up
_LEAST_RUN = 1e-6  # seconds
_MOST_BESIDE_RUNS = 2  # dispatches that a worker holds beside its runs: one being finished, and one staged

_TOO_LONG = Failure("too long", "the pool will make batches of these items itself")


class Scheduler:
    """Sends waiting pieces to workers, takes them back, and settles each dispatch as it ends."""

    def __init__(self, pool: PoolState, calls: Calls) -> None:
        self._workers = pool.workers
        self._outbox = pool.outbox
        self._log = pool.log
        self._startup_timeout = pool.limits.startup_timeout
        self._calls = calls
        self._queue = calls.queue
        self.freed = FreedSessions(pool)
        self._last_ticket = 0
        self._just_ended: tuple[Worker, int, int] | None = None  # the last dispatch's worker, ticket and rank

    # Events from callers

    def close_map(self, caller: Caller, key: int) -> None:
        for call in list(caller.maps[key].calls):
            self.cancel(call)
        self._calls.paused.discard(caller.maps[key])
        for peer in caller.maps.pop(key).preludes_sent.keys() & self._workers.keys():
            self._outbox.append(Send(peer, DropMap(caller.peer, key)))

    def cancel(self, call: OpenCall, may_refuse: bool = False) -> None:
        """Fails the call's items that have not begun. With `may_refuse`, a call that has begun keeps its retries."""
        was_cancelled, call.cancelled = call.cancelled, True
        for worker, flight in self._flights_of(call):
            self._take_back(worker, flight)
        self._calls.fail_waiting(call, CANCELLED)
        if may_refuse and call.unfinished:
            call.cancelled = was_cancelled

    def has_started(self, call: OpenCall) -> bool:
        return any(flight.page.claimed_at() for _, flight in self._flights_of(call))

    def caller_gone(self, caller: Caller) -> None:
        caller.gone = True  # set first: the caller may still be reading, and must not hear of cancellations
        for pin in list(caller.pins.values()):
            self._calls.close_pin(pin)
        if not caller.calls:  # otherwise the caller's segment is discarded when its last call ends
            self._outbox.append(Discard(caller.peer))
        for call in list(caller.calls.values()):
            if not call.is_close:
                self.cancel(call)
        for key in list(caller.maps):
            self.close_map(caller, key)
        self._calls.loans.caller_gone(caller)

    def _flights_of(self, call: OpenCall) -> list[tuple[Worker, Flight]]:
        return [
            (worker, flight)
            for worker in self._workers.values()
            for flight in worker.flights
            if any(piece.call is call for piece in flight.pieces)
        ]

    # Events from workers

    def finished(self, worker: Worker, report: Finished, now: float) -> None:
        """Settles the dispatch that a worker has reported as finished."""
        flights = worker.flights
        flight = flights[0]
        seconds = now - flight.since
        if flight.ticket != report.ticket:  # runs that overlap may end in any order
            (flight,) = [each for each in flights if each.ticket == report.ticket]
        flights.remove(flight)
        call = flight.call
        worker.busy_seconds += seconds
        if self._calls.has_traces and report.runs and report.batch_raised is None:  # a failed batch runs again
            self._calls.tell_timings(worker, flight, report)
        if flight.loading_seconds:
            report.run_seconds = max(report.run_seconds - flight.loading_seconds, _LEAST_RUN)
        if flight.lane is not None:
            self._queue.note_served(flight.lane, worker, report.run_seconds or seconds)
        self._calls.meters.count_runs(call.resident, report)

        if report.opened_stream:
            self._calls.open_stream(call, worker)
        if report.device_error is not None:
            self._calls.lose_pins(worker, "broke its GPU context")
            for staged in flights[::-1]:
                self._take_back(worker, staged)
        elif report.retire:
            self.take_back_all(worker)

        failure = report.device_error if report.batch_raised is None else Failure("raised", report.batch_raised)
        if call.request.batching is not None and report.runs and failure is None and not report.raised:
            self._note_success(flight)
        self._settle(worker, flight, failure, now, report.run_seconds)
        if flights:
            flights[0].since = now
        self._just_ended = worker, flight.ticket, call.rank

    def worker_gone(self, worker: Worker, cause: str, now: float) -> bool:
        """Settles a dead worker's flights. Returns whether any item was under way, and so may have killed it."""
        self._calls.lose_pins(worker, cause)
        overdue = worker.overdue
        under_way = sum(_under_way(flight, flight.page.progress()) for flight in worker.flights)
        while worker.flights:
            flight = worker.flights.pop()
            position, failure = flight.page.progress(), None
            if _under_way(flight, position) == 1:
                item = flight.name_of_next(position)
                if overdue is None and under_way == 1:
                    failure = Failure("lost", f"{item} was lost: {worker} {cause}")
                elif overdue is not None and (overdue.ticket, overdue.item) == (flight.ticket, position.item):
                    failure = Failure("timeout", f"{item} {overdue.what}, so {worker} was replaced")
            for piece in flight.pieces:
                piece.is_suspect = True
            self._settle(worker, flight, failure, now)
        self._calls.loans.worker_gone(worker)
        return under_way > 0

    def _settle(
        self, worker: Worker, flight: Flight, failure: Failure | None, now: float, run_seconds: float = 0.0
    ) -> None:
        """Answers a flight's finished items, blames the next item for `failure` if any, and queues the rest again."""
        pieces, harvest = flight.pieces, flight.page.harvest(flight.early_harvest)
        first = pieces[0]
        if harvest.new:
            if flight.call.request.batching is not None:
                self._note_batch(flight, run_seconds or now - harvest.claimed_at, now)
            self._calls.reply(worker, flight, harvest, now)
        if first.start < first.stop:
            if harvest.claimed_at:
                for piece in pieces:
                    self._calls.deadlines.discard(piece.call)
            if failure is not None and len(pieces) > 1:
                keep_apart(pieces, failure)
            elif failure is not None and flight.call.request.packed is not None:
                self._blame(first, _TOO_LONG)  # the map sends the items again singly, so the bad one can be found
            elif failure is not None:
                self._blame(first, failure)
        # A chunk stops early if its results are large. Its rest is then dealt out in smaller pieces, so that the
        # results arrive roughly in order, and few have to wait in memory for an earlier one.
        is_too_large = first.start < first.stop and harvest.lends > LOAN_SLICE and flight.call.pin is None
        if is_too_large:
            first.limit = max(harvest.done, 1)
        if first.start < first.stop or flight.call.pin is not None:
            self._requeue_rest(flight)
        its_map = flight.call.map
        if its_map is not None and (is_too_large or its_map.credit <= 0):
            self._calls.follow_credit(its_map)

    def _requeue_rest(self, flight: Flight) -> None:
        """Queues the unanswered items of a flight that is over, and lets each of its pins queue its next piece."""
        for piece in reversed(flight.pieces):
            if piece.start < piece.stop:
                self._calls.requeue(piece)
            if piece.call.pin is not None:
                self._queue.advance(piece.call.pin)

    def _note_batch(self, flight: Flight, seconds: float, now: float) -> None:
        """Counts a batch that has run, and learns from its time."""
        first, request, findings = flight.pieces[0], flight.call.request, self._calls.findings
        if first.key is not None:
            group, size = first.group, size_of([piece.key for piece in flight.pieces])
            group.cost.observe(size.cells, seconds)
            if single_calls := [piece.call for piece in flight.pieces if piece.call.map is None]:
                group.gathering.batch_ended(group.name, single_calls, group.cost, size.cells, now)
            self._calls.meters.count_batch(request, size)
        elif request.packed is not None:
            findings.timings(request.target).cost.observe(request.packed.cells, seconds)
            if flight.call.resident not in findings.unbatchable:  # otherwise the worker has run the calls one by one
                self._calls.meters.count_batch(request, request.packed)

    def _note_success(self, flight: Flight) -> None:
        """Notes a batch that has succeeded. If both halves of a failed batch now have, the limit of rows is lowered."""
        group, target = flight.pieces[0].group, flight.call.request.target
        limit = self._calls.findings.timings(target).limit
        failed = None if group is None else group.half_of
        if failed is None:
            limit.note_success()
            return
        failed.calls_left -= len(flight.pieces)
        if not failed.calls_left:
            self._calls.meters.too_large += 1
            if warning := limit.lower(failed.rows, failed.error):
                self._log(logging.WARNING, f"in {target.method or '__call__'}, {warning}")

    def _blame(self, piece: Piece, failure: Failure) -> None:
        """Fails the piece's first item, unless it may be tried again."""
        call = piece.call
        piece.attempts += 1
        if failure.kind == "timeout" or piece.attempts > call.request.retries or call.cancelled or call.pin:
            self._calls.fail(call, piece.start, 1, failure)
            piece.start += 1
            piece.attempts = 0
        elif piece.key is not None:
            keep_apart([piece], failure)  # so that another failure harms no other call

    # Sending work out

    def start_at_once(self, piece: Piece, now: float) -> bool:
        """Sends a new single call to an idle worker, if nothing waits and no batch could form. Returns whether it went.

        The queue would choose the same. But after an idle time the CPU's caches are cold, so each line adds latency.
        """
        call, pin = piece.call, piece.call.pin
        if self._queue.size or piece.key is not None or call.map is not None or (pin and pin.current is not None):
            return False
        for worker in self._workers.values():
            is_fit = call.resident not in worker.freed if pin is None else pin.worker is worker
            if worker.state is SERVING and not worker.flights and is_fit:
                if pin is not None:
                    pin.current = piece
                self._queue.went_at[call.rank] = now
                self._send(worker, [piece], None, False, now)
                return True
        return False

    def assign(self, now: float) -> float:
        """Sends what is waiting to idle workers, and then stages more in busy ones. Returns when to look again."""
        queue, deadlines = self._queue, self._calls.deadlines
        wake_at = self._expire(now) if deadlines.pending else math.inf
        if self.freed.are_any:
            self.freed.begin_round(now)
        if queue.unplaced:
            queue.place_pins([worker for worker in self._workers.values() if worker.state is SERVING])
        if queue.held.pending:
            queue.release_held(now)
        if queue.ready:
            wake_at = min(wake_at, self._serve_idle(now))
        while self._move_staged(now):
            wake_at = min(wake_at, self._serve_idle(now))
        if queue.ready:
            wake_at = min(wake_at, self._stage(now))
        if queue.held.pending:
            wake_at = min(wake_at, queue.held.next_due())
        if self.freed.are_any:
            wake_at = min(wake_at, self.freed.end_round(queue.ready))
        return wake_at

    def _serve_idle(self, now: float) -> float:
        """Sends each idle worker a dispatch. Returns when to look again, as one may wait for a batch to fill."""
        idle = [worker for worker in self._workers.values() if worker.state in SERVES_PINS and not worker.flights]
        idle.sort(key=attrgetter("loaded_at"))  # so that the loading of freed sessions is spread over the workers
        wake_at = math.inf
        for position, worker in enumerate(idle):
            if lane := self._next_lane(worker, now):
                takers = 1 if lane.worker else len(idle) - position  # the idle workers that the lane is shared among
                if takers > 1 and self.freed.are_any:
                    takers -= sum(self.freed.shuns(other, lane.first().call.resident) for other in idle[position:])
                if takers == 1 and now < (until := self._gathering_until(lane)):
                    wake_at = min(wake_at, until)
                else:
                    self._dispatch(worker, lane, takers, now)
        return wake_at

    def _stage(self, now: float) -> float:
        """Stages dispatches in the busy workers, the least busy first. Staged work makes way for a higher rank.

        Returns when to look again, as a batch may wait to fill.
        """
        wake_at, before = math.inf, None
        while self._queue.ready and before != self._last_ticket:
            before = self._last_ticket  # the loop ends after a round that has sent nothing
            top_rank = max([lane.rank for lane in self._queue.ready])
            takers = [worker for worker in self._workers.values() if worker.flights and _has_room(worker, top_rank)]
            for worker in sorted(takers, key=lambda worker: (len(worker.flights), worker.flights[0].ticket)):
                if (lane := self._next_lane(worker, now)) is None:
                    continue
                for flight in worker.flights[:0:-1]:
                    if flight.call.rank < lane.rank and not flight.is_owed:
                        self._take_back(worker, flight)
                if not _may_stage(worker, lane):
                    continue
                if now < (until := self._gathering_until(lane)):
                    wake_at = min(wake_at, until)
                else:
                    self._dispatch(worker, lane, 1, now)
        return wake_at

    def _next_lane(self, worker: Worker, now: float) -> Lane | None:
        """Returns the lane that a worker should serve. A batch at its head that is too long goes back to its map."""
        queue = self._queue
        while lane := queue.next_lane(worker, self.freed.shuns):
            call = lane.first().call
            if call.request.packed is None or not queue.batches.is_too_long(call, queue.keeps_short(lane, now)):
                break
            self._calls.fail_waiting(call, _TOO_LONG)
        return lane

    def _gathering_until(self, lane: Lane) -> float:
        """Returns until when the lane's first piece waits for more calls to join its batch, or 0."""
        group = lane.first().group
        if group is None or group.is_full:
            return 0
        until = group.gathering.wait_until(group.name)
        # No call may pass its `queue_timeout` beside a worker that was kept idle.
        return until if until and until < self._calls.deadlines.next_due() else 0

    def _dispatch(self, worker: Worker, lane: Lane, takers: int, now: float) -> None:
        is_owed = lane.is_owed  # read first, as `pop` clears it
        self._send(worker, self._queue.pop(lane, takers, now), lane, is_owed, now)

    def _send(self, worker: Worker, pieces: list[Piece], lane: Lane | None, is_owed: bool, now: float) -> None:
        worker.stood_by = 0.0
        flights, free = worker.flights, worker.pages
        if flights:
            taken = [flight.page for flight in flights]
            free = [each for each in free if each not in taken]
        call, runs_at_once = pieces[0].call, _runs_at_once(worker, pieces)
        request, gives_way = call.request, call.is_split and runs_at_once > 0
        ticket = self._last_ticket = self._last_ticket + 1
        page = free[0].offer(ticket, spare=free[1])
        flights.append(Flight(pieces, call, lane, ticket, page, now, runs_at_once, gives_way, is_owed))
        run = Run(
            ticket=ticket,
            page=page.number,
            target=request.target,
            parts=_parts(pieces, worker),
            is_batch=len(pieces) > 1 or request.packed is not None,
            divisible=request.divisible,
            released=self._calls.loans.released.pop(worker.peer, []),
            call=request.call,
            pin=request.pin,
            poll_after=self._calls.has_lone_caller,
            runs_at_once=runs_at_once,
            rank=call.rank,
            gives_way=gives_way,
            trace=request.trace,
        )
        self._outbox.append(Send(worker.peer, run))

    # Taking work back

    def take_back_all(self, worker: Worker) -> None:
        """Takes back every dispatch that has not begun and that another worker could run."""
        for flight in worker.flights[::-1]:
            if flight.call.pin is None:
                self._take_back(worker, flight)

    def _take_back(self, worker: Worker, flight: Flight, stageable: bool = True) -> bool:
        """Queues a dispatch's pieces again. Returns False if it is too late, as the worker has claimed it."""
        if not flight.page.take_back():
            return False
        worker.flights.remove(flight)
        self._requeue_rest(flight)
        for piece in reversed(flight.pieces):
            piece.stageable &= stageable
            self._queue.give_turn_back(piece)
        return True

    def _move_staged(self, now: float) -> bool:
        """Takes back staged work that another worker could start, the oldest first. Returns whether there was any.

        That other worker is idle, or has just ended a dispatch that should have run after the staged one. In the second
        case the staged work is stuck behind a slow call, and is not staged again.
        """
        ended, self._just_ended = self._just_ended, None
        size, shuns = self._queue.size, self.freed.shuns
        staged, idle = [], []
        for worker in self._workers.values():
            if len(worker.flights) > 1:
                staged.append((worker.flights[-1].ticket, worker, worker.flights[-1]))
            elif worker.state is SERVING and not worker.flights and self._queue.next_lane(worker, shuns) is None:
                idle.append(worker)
        for _, worker, flight in sorted(staged):
            if flight.call.pin is not None:
                continue
            takers = idle and [each for each in idle if not shuns(each, flight.call.resident)]
            if takers:
                if self._take_back(worker, flight):
                    idle.remove(takers[0])
            elif ended and now - flight.since > _STUCK_AFTER:
                other, ticket, rank = ended
                could_start = other is not worker and not shuns(other, flight.call.resident)
                if could_start and (flight.ticket < ticket or flight.call.rank > rank):
                    self._take_back(worker, flight, stageable=False)
        return self._queue.size > size

    # Deadlines and slow chunks

    def _expire(self, now: float) -> float:
        """Fails the calls that have waited past their `queue_timeout`. Returns when to look again."""
        wake_at, deadlines = math.inf, self._calls.deadlines
        while deadlines.next_due() <= now:
            call = deadlines.take_first()
            for worker, flight in [] if call.queued else self._flights_of(call):
                self._take_back(worker, flight)
                wake_at = now  # the worker may now be free for a chore, and will send no message to say so
            has_not_begun = sum(map(len, call.queued + call.aside)) == len(call.request.items)
            if has_not_begun:
                self._calls.fail_waiting(call, waited_too_long(call.request.queue_timeout or 0))
        return min(wake_at, deadlines.next_due())

    def watch(self, worker: Worker, now: float) -> float:
        """Looks for a slow chunk and for timeouts in a busy worker. Returns when to look again."""
        wake_at = self._share_out(worker, now) if worker.flights[0].call.request.divisible else math.inf
        for flight in worker.flights:
            timeout = flight.call.request.timeout
            if worker.loading_since is not None:
                wake_at = min(wake_at, check_load(worker, flight, worker.loading_since, self._startup_timeout, now))
            elif timeout is not None and worker.overdue is None:
                wake_at = min(wake_at, check_timeout(worker, flight, timeout, self._startup_timeout, now))
        return wake_at

    def _share_out(self, worker: Worker, now: float) -> float:
        """Cuts a busy worker's chunk short if it has turned out slow, so that one slow item holds back no other.

        The items that have not begun are queued again. Returns when to look again.
        """
        flight = worker.flights[0]
        piece, page = flight.pieces[0], flight.page
        if len(piece) < 2 or flight.early_harvest is not None:
            return math.inf
        if now < flight.since + _SLOW_CHUNK:
            return flight.since + _SLOW_CHUNK
        if not page.claimed_at():
            return now + _SLOW_CHUNK
        if (kept := page.cut_short()) < len(piece):
            rest = piece.cut_after(kept)
            rest.limit = kept
            self._calls.requeue(rest)
        harvest = page.harvest()
        # Finished items are answered now. But a loan covers a whole dispatch, so large outcomes wait for its end.
        # The last outcome waits too, so that the flight still has an item when the worker reports.
        if harvest.lends or not 0 < harvest.done < len(piece):
            flight.early_harvest = replace(harvest, done=0, used=0)
        else:
            flight.early_harvest = harvest
            self._calls.reply(worker, flight, harvest, now)
        return now


def _has_room(worker: Worker, rank: int) -> bool:
    """Returns whether a busy worker can hold another dispatch, or has one that would make way for this rank."""
    flights = worker.flights
    return len(flights) < flights[0].runs_at_once + _MOST_BESIDE_RUNS or flights[-1].call.rank < rank


def _may_stage(worker: Worker, lane: Lane) -> bool:
    """Returns whether a busy worker may be sent the lane's first piece."""
    flights, piece = worker.flights, lane.first()
    if len(flights) >= flights[0].runs_at_once + _MOST_BESIDE_RUNS:
        return False
    if not lane.is_owed and lane.rank < max([flight.call.rank for flight in flights]):
        return False
    if flights[0].gives_way and lane.rank > flights[0].call.rank:
        return piece.stageable
    runs = min(_runs_at_once(worker, [piece]), *[flight.runs_at_once for flight in flights])
    if len(flights) < runs:  # it can begin at once
        return True
    # A device's next dispatch must be there as a run begins, when the one before is still being finished.
    overlap = worker.overlaps.get(piece.call.resident, {}).get(piece.call.request.target.method)
    is_on_device = runs and overlap is not None and overlap.is_on_device
    most = runs + _MOST_BESIDE_RUNS if is_on_device else max(runs, 1) + 1
    return len(flights) < most and piece.stageable and (piece.key is None or piece.group.is_full)


def _parts(pieces: list[Piece], worker: Worker) -> list[Part]:
    """Turns pieces into as few `Part`s as possible, as the device idles while the worker decodes them."""
    parts: list[Part] = []
    last = None
    for piece in pieces:
        caller, request, its_map = piece.call.caller, piece.call.request, piece.call.map
        items, preludes = request.items[piece.start : piece.stop], request.preludes
        if its_map is not None:
            preludes = its_map.preludes[its_map.preludes_sent.get(worker.peer, 0) :]
            its_map.preludes_sent[worker.peer] = len(its_map.preludes)
        if last and last.segment == caller.peer and last.map_id == request.map_id and not (preludes or last.preludes):
            last.items += items
        else:
            last = Part(caller.peer, caller.origin, request.map_id, preludes, items)
            parts.append(last)
    return parts


def _runs_at_once(worker: Worker, pieces: list[Piece]) -> int:
    """Returns a dispatch's `Run.runs_at_once`. A map keeps a worker's cores busy, so only single calls overlap."""
    call = pieces[0].call
    overlap = worker.overlaps.get(call.resident, {}).get(call.request.target.method)
    if overlap is None or call.pin is not None:
        return 0
    for piece in pieces:
        if piece.is_suspect:
            return 0
    return overlap.runs_at_once if call.map is None and not call.is_split else 1


def _under_way(flight: Flight, position: Position) -> int:
    """Returns how many of the flight's items have begun and have no outcome."""
    return min(position.under_way, flight.unrecorded(position))
