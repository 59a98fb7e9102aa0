"""Decides which worker runs which items.

The rules that it keeps:

- An item that has begun is never dispatched again, unless its call has retries left or it was in a batch.
- A worker has one dispatch running, or a few where their runs may overlap, and one staged. A device
  may have a third, which is being finished or waits to be prepared.
- A batch that must wait behind a run is sent only when it is full. The last idle worker may wait for a batch to fill
  too, as gathering.py says.
- Staged work has not begun, even if the worker has prepared it. It can be cancelled, carries no blame, starts no
  timeout, and moves when another worker could start it sooner.
- Staged work makes way for a higher rank, and nothing is staged behind a higher rank, unless it is owed a turn.
- A call that is split for its size lets higher ranks run between its parts.
- A call whose `queue_timeout` passes before it has begun fails, and never runs.
- A worker that dies with several items under way blames none. Each is a session's, and runs again by itself.
"""

import math

from msgspec.structs import replace

from gpupool.batching.packing import size_of
from gpupool.coordinator.core.batches import keep_apart
from gpupool.coordinator.core.calls import CANCELLED, Calls
from gpupool.coordinator.core.queue import bind, next_reserved
from gpupool.coordinator.core.state import (
    Caller,
    Command,
    Discard,
    Flight,
    OpenCall,
    Overdue,
    Piece,
    Pin,
    Send,
    Worker,
)
from gpupool.protocol.journal import Phase, Position
from gpupool.protocol.messages import LOAN_SLICE, DropMap, Failure, Finished, Part, Run, waited_too_long

_STUCK_AFTER = 0.02  # a staged dispatch that has waited this many seconds, while a later one has finished, is stuck
_SLOW_CHUNK = 0.04  # a chunk that has run for this many seconds is broken up
# Time outside an item is gpupool's own and should be next to nothing; this grace only catches a frozen worker.
_BETWEEN_GRACE = 2.0
_MOST_BESIDE_RUNS = 2  # dispatches that a worker holds beside its runs: one being finished, and one staged

_NO_RANK = -math.inf

_TOO_LONG = Failure("too long", "live calls are arriving, so the pool will make short batches of these items")
_BATCH_RAISED = Failure("raised", "a call of this batch raised")


class Scheduler:
    """Sends waiting pieces to workers, takes them back, and settles each dispatch as it ends."""

    def __init__(self, workers: dict[int, Worker], calls: Calls, startup_timeout: float, outbox: list[Command]) -> None:
        self._workers = workers
        self._calls = calls
        self._queue = calls.queue
        self._startup_timeout = startup_timeout
        self._outbox = outbox
        self._last_ticket = 0

    # Events from callers

    def close_pin(self, caller: Caller, key: int) -> None:
        self._calls.let_go(caller.pins.pop(key))

    def close_map(self, caller: Caller, key: int) -> None:
        for call in list(caller.maps[key].calls):  # nobody is left to resume them
            self.cancel(call)
        for peer in caller.maps.pop(key).told.keys() & self._workers.keys():
            self._outbox.append(Send(peer, DropMap(caller.peer, key)))

    def cancel(self, call: OpenCall, may_refuse: bool = False) -> None:
        """With `may_refuse`, a call that has begun carries on as if it had not been asked, retries and all."""
        was_cancelled, call.cancelled = call.cancelled, True
        for worker, flight in self._flights_of(call):
            self._take_back(worker, flight)
        self._calls.fail_waiting(call, CANCELLED)
        if may_refuse and call.unfinished:
            call.cancelled = was_cancelled

    def has_started(self, call: OpenCall) -> bool:
        return any(flight.page.claimed_at() for _, flight in self._flights_of(call))

    def caller_gone(self, caller: Caller) -> None:
        caller.gone = True  # first, as it may still be reading, and must not hear that its calls were cancelled
        if not caller.calls:  # or else its segment is discarded after the last of them
            self._outbox.append(Discard(caller.peer))
        for call in list(caller.calls.values()):
            self.cancel(call)
        for key in list(caller.maps):
            self.close_map(caller, key)
        for key in list(caller.pins):
            self.close_pin(caller, key)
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
        flights = worker.flights
        seconds = now - flights[0].since
        flight = flights[0]
        if flight.ticket != report.ticket:  # runs that overlap may end in any order
            (flight,) = [each for each in flights if each.ticket == report.ticket]
        flights.remove(flight)
        call = flight.call
        worker.busy_seconds += seconds
        self._queue.note_served(call.rank, report.run_seconds or seconds)
        self._calls.meters.count_runs(call.resident, report)

        if report.opened_stream:
            caller, key = call.caller, call.request.call
            bind(caller.pins.setdefault(key, Pin(caller, key, is_stream=True)), worker)
            if caller.gone:
                self.close_pin(caller, key)
        if report.device_error is not None:
            self._calls.lose_pins(worker, "broke its GPU context")
            for staged in flights[::-1]:
                self._take_back(worker, staged)
        elif report.retire:
            self.take_back_all(worker)

        failure = _BATCH_RAISED if report.batch_raised else report.device_error
        self._settle(worker, flight, failure, now, report.run_seconds)
        if call.map is not None and call.map.lent > LOAN_SLICE:
            self._calls.set_aside(call.map)
        if flights:
            flights[0].since = now

        # What is staged in another worker, and should have gone before this dispatch, is stuck behind a slow call.
        for other in self._workers.values():
            if len(other.flights) > 1 and other is not worker and (staged := other.flights[-1]).call.pin is None:
                was_ahead = staged.ticket < flight.ticket or staged.call.rank > call.rank
                if was_ahead and now - staged.since > _STUCK_AFTER:
                    self._take_back(other, staged, stageable=False)

    def worker_gone(self, worker: Worker, cause: str, now: float) -> bool:
        """Settles a dead worker's flights. Returns whether an item may be to blame."""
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
        """Answers the finished items, gives `failure` to the next one, and queues the rest again."""
        pieces, harvest = flight.pieces, flight.page.harvest(flight.harvested)
        first = pieces[0]
        if harvest.new:
            if flight.call.request.batching is not None:
                self._note_batch(flight, run_seconds or now - harvest.claimed_at, now)
            self._calls.reply(worker, flight, harvest, now)
        if first.start == first.stop:
            return
        if harvest.claimed_at:
            for piece in pieces:
                self._calls.deadlines.discard(piece.call)
        if failure is not None and len(pieces) > 1:
            keep_apart(pieces)
        elif failure is not None:
            self._blame(first, failure)
        for piece in reversed(pieces):
            if len(piece):
                self._calls.requeue(piece)

    def _note_batch(self, flight: Flight, seconds: float, now: float) -> None:
        """Counts a batch that has run, and learns from its time."""
        first, request, findings = flight.pieces[0], flight.call.request, self._calls.findings
        if first.key is not None:
            group, size = first.group, size_of([piece.key for piece in flight.pieces])
            group.cost.observe(size.cells, seconds)
            group.speed.observe(size.cells, seconds)
            if single_calls := sum([piece.call.map is None for piece in flight.pieces]):
                group.gathering.batch_ended(group.name, single_calls, group.cost, size.cells, now)
            self._calls.meters.count_batch(request, size)
        elif request.packed is not None:
            findings.timings(request.target).speed.observe(request.packed.cells, seconds)
            if flight.call.resident not in findings.unbatchable:  # or else the worker has run its calls one by one
                self._calls.meters.count_batch(request, request.packed)

    def _blame(self, piece: Piece, failure: Failure) -> None:
        """Fails the piece's first item, unless it may be tried again."""
        call = piece.call
        piece.attempts += 1
        if failure.kind == "timeout" or piece.attempts > call.request.retries or call.cancelled or call.pin:
            self._calls.fail(call, piece.start, 1, failure)
            piece.start += 1
            piece.attempts = 0
        elif piece.key is not None:
            keep_apart([piece])  # its retry takes no other call down with it

    # Sending work out

    def assign(self, now: float) -> float:
        """Sends what is waiting to idle workers, and then stages more in busy ones. Returns when to look again."""
        queue, pinned, workers = self._queue, self._calls.pinned, self._workers.values()
        wake_at = queue.release_held(now) if queue.held else math.inf
        if self._calls.deadlines.calls:
            wake_at = min(wake_at, self._expire(now))
        if pinned.items:
            pinned.place(workers)
        idle = [worker for worker in workers if not worker.flights and worker.serves_pins]
        still_idle = len(idle)
        may_steal = still_idle < len(workers)
        for worker in idle:
            if may_steal and worker.serving and not queue.items and not worker.reserved:
                self._steal()
            if queue.items or pinned.items:
                self._dispatch(worker, worker.serving and self._has_common(still_idle, now), still_idle, now)
            still_idle -= 1
        if queue.items or pinned.items:
            self._stage(now)
        if queue.items and now < (due := self._gathering_until()):
            wake_at = min(wake_at, due)
        return wake_at

    def _stage(self, now: float) -> None:
        """Deals dispatches round the busy workers, the least busy first."""
        queue, before = self._queue, None
        while (queue.items or self._calls.pinned.items) and before != self._last_ticket:
            before, rank = self._last_ticket, queue.rank if queue.items else _NO_RANK
            takers = [
                worker
                for worker in self._workers.values()
                if (flights := worker.flights)
                and (
                    len(flights) < flights[0].runs_at_once + _MOST_BESIDE_RUNS
                    or flights[-1].call.rank < rank
                    or worker.reserved
                )
            ]
            for worker in sorted(takers, key=lambda worker: (len(worker.flights), worker.flights[0].ticket)):
                self._make_way(worker)
                may_take = worker.serving and self._has_common(0, now) and self._may_stage(worker)
                self._dispatch(worker, may_take, 0, now)

    def _has_common(self, idle_workers: int, now: float) -> bool:
        """Returns whether the common queue has a piece to send. With one worker idle or none, a batch may fill first.

        First, packed batches that would hold up a higher rank go back to their maps.
        """
        queue = self._queue
        while queue.items and queue.keeps_short(now) and queue.batches.is_too_long(piece := queue.peek()):
            self._calls.fail_waiting(piece.call, _TOO_LONG)
        return queue.items > 0 and (idle_workers > 1 or now >= self._gathering_until())

    def _gathering_until(self) -> float:
        """Returns until when the common queue's next piece waits for more calls to join its batch, or 0."""
        group = self._queue.peek().group
        if group is None or group.is_full:
            return 0
        until = group.gathering.wait_until(group.name)
        # No call may pass its `queue_timeout` beside a worker that was kept idle.
        return until if until and until < self._calls.deadlines.next_due() else 0

    def _may_stage(self, worker: Worker) -> bool:
        """Returns whether a busy worker may be sent the common queue's next piece."""
        flights, piece, rank = worker.flights, self._queue.peek(), self._queue.rank
        if len(flights) >= flights[0].runs_at_once + _MOST_BESIDE_RUNS:
            return False
        if not self._queue.is_owed and rank < max(_reserved_rank(worker), *[flight.call.rank for flight in flights]):
            return False
        if flights[0].gives_way and rank > flights[0].call.rank:
            return piece.stageable
        runs = min(_runs_at_once(worker, [piece]), *[flight.runs_at_once for flight in flights])
        if len(flights) < runs:  # it can begin at once
            return True
        # A device's next dispatch must be there as a run begins, when the one before is still being finished.
        overlap = worker.overlap_for(piece.call)
        most = runs + _MOST_BESIDE_RUNS if runs and overlap is not None and overlap.is_on_device else max(runs, 1) + 1
        return len(flights) < most and piece.stageable and (piece.key is None or piece.group.is_full)

    def _dispatch(self, worker: Worker, has_common: bool, idle_workers: int, now: float) -> None:
        """Sends the worker one dispatch, if there is any for it. Its pins and the common queue take turns."""
        flights, is_owed = worker.flights, self._queue.is_owed
        reserved = next_reserved(worker) if worker.reserved and len(flights) < 2 else None
        # A piece that cannot be staged keeps its turn until the worker is idle, or pins could keep it busy for ever.
        common_waits = has_common or (bool(flights) and worker.serving and self._queue.items > 0)
        if reserved is not None and (worker.pins_turn or not common_waits):
            worker.pins_turn, pieces = False, [reserved]
            self._calls.pinned.remove(reserved)
        elif has_common:
            worker.pins_turn, pieces = True, self._queue.pop(idle_workers, now)
        else:
            return

        page = worker.pages[0]
        if flights:
            taken = [flight.page for flight in flights]
            page = next(each for each in worker.pages if each not in taken)
        call, runs_at_once = pieces[0].call, _runs_at_once(worker, pieces)
        request, gives_way = call.request, call.is_split and runs_at_once > 0
        ticket = self._last_ticket = self._last_ticket + 1
        flights.append(Flight(pieces, call, ticket, page, now, runs_at_once, gives_way, is_owed))
        page.offer(ticket)
        run = Run(
            ticket=ticket,
            page=page.number,
            target=request.target,
            parts=_parts(pieces, worker),
            is_batch=len(pieces) > 1 or request.packed is not None,
            divisible=request.divisible,
            released=self._calls.loans.untold.pop(worker.peer, []),
            call=request.call,
            pin=request.pin,
            poll_after=self._calls.has_lone_caller,
            runs_at_once=runs_at_once,
            rank=call.rank,
            gives_way=gives_way,
        )
        self._outbox.append(Send(worker.peer, run))

    # Taking work back

    def take_back_all(self, worker: Worker) -> None:
        """Takes back every dispatch that has not begun and that another worker could run."""
        for flight in worker.flights[::-1]:
            if flight.call.pin is None:
                self._take_back(worker, flight)

    def _take_back(self, worker: Worker, flight: Flight, stageable: bool = True) -> None:
        """Queues a dispatch's pieces again, unless the worker has claimed it."""
        if flight.page.take_back():
            worker.flights.remove(flight)
            for piece in reversed(flight.pieces):
                piece.stageable &= stageable
                self._calls.requeue(piece)
                if piece.call.pin is None and not piece.call.cancelled:
                    self._queue.give_turn_back(piece.call)

    def _steal(self) -> None:
        """Takes back, for an idle worker, the oldest dispatch that is staged in another and not pinned to it."""
        staged = [(worker, worker.flights[-1]) for worker in self._workers.values() if len(worker.flights) > 1]
        for worker, flight in sorted(staged, key=lambda pair: pair[1].ticket):
            if flight.call.pin is None and not self._queue.items:
                self._take_back(worker, flight)

    def _make_way(self, worker: Worker) -> None:
        """Takes back the worker's staged dispatches that something of a higher rank waits behind."""
        if len(worker.flights) > 1:
            rank = max(self._queue.rank if worker.serving and self._queue.items else _NO_RANK, _reserved_rank(worker))
            for flight in worker.flights[:0:-1]:
                if flight.call.rank < rank and not flight.is_owed and flight.call.pin is None:
                    self._take_back(worker, flight)

    # Time

    def _expire(self, now: float) -> float:
        """Fails the calls that have waited past their `queue_timeout`. Returns when to look again."""
        wake_at = math.inf
        for call in self._calls.deadlines.take_overdue(now):
            for worker, flight in [] if call.queued else self._flights_of(call):
                self._take_back(worker, flight)
                wake_at = now  # the worker sends no word, and may now be free for a chore
            if sum(map(len, call.queued + call.aside)) == len(call.request.items):
                self._calls.fail_waiting(call, waited_too_long(call.request.queue_timeout or 0))
        return min(wake_at, self._calls.deadlines.next_due())

    def watch(self, worker: Worker, now: float) -> float:
        """Looks for a slow chunk and for timeouts in a busy worker. Returns when to look again."""
        wake_at = self._share_out(worker, now) if worker.flights[0].call.request.divisible else math.inf
        for flight in worker.flights:
            if (timeout := flight.call.request.timeout) is not None and worker.overdue is None:
                wake_at = min(wake_at, self._check_timeout(worker, flight, timeout, now))
        return wake_at

    def _share_out(self, worker: Worker, now: float) -> float:
        """Breaks up a chunk that has turned out slow, so that one slow item holds back no other.

        Returns when to look again.
        """
        flight = worker.flights[0]
        piece, page = flight.pieces[0], flight.page
        if len(piece) < 2 or flight.harvested is not None:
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
        # A loan covers a whole dispatch, so large outcomes wait for its end. So does the last outcome.
        if harvest.lends or not 0 < harvest.done < len(piece):
            flight.harvested = replace(harvest, done=0, used=0)
        else:
            flight.harvested = harvest
            self._calls.reply(worker, flight, harvest, now)
        return now

    def _check_timeout(self, worker: Worker, flight: Flight, timeout: float, now: float) -> float:
        """Returns when to look again. Sets `worker.overdue`, and leaves the worker halted, if it must die.

        It reads the journal, and so needs no help from a worker that is stuck in C.
        """
        position = flight.page.progress()
        if position.phase == Phase.RUNNING:
            due, what = position.since + timeout, f"ran past its timeout of {timeout:g} s"
        elif position.phase == Phase.PREPARING:
            due = position.since + self._startup_timeout
            what = f"took longer than startup_timeout ({self._startup_timeout:g} s) to import and unpickle its function"
        elif flight is worker.flights[0]:
            due, what = max(position.since, flight.since) + timeout + _BETWEEN_GRACE, "stopped answering"
        else:
            return now + timeout
        if now < due:
            return min(due, now + timeout)

        # The item may end at this very moment, and the next one must not be killed in its place.
        pages = [each.page for each in worker.flights]
        for page in pages:
            page.halt(True)
        has_moved_on = position.phase == Phase.BETWEEN and any(page.claimed_at() for page in pages[1:])
        if flight.page.progress() == position and not has_moved_on:
            worker.overdue = Overdue(flight.ticket, position.item, what)
            return now
        for page in pages:
            page.halt(False)
        return now + min(timeout, 0.05)


def _parts(pieces: list[Piece], worker: Worker) -> list[Part]:
    """Makes as few parts of the pieces as will do, as the device waits while the worker reads them."""
    parts: list[Part] = []
    last = None
    for piece in pieces:
        caller, request, its_map = piece.call.caller, piece.call.request, piece.call.map
        items, preludes = request.items[piece.start : piece.stop], request.preludes
        if its_map is not None:
            preludes = its_map.preludes[its_map.told.get(worker.peer, 0) :]
            its_map.told[worker.peer] = len(its_map.preludes)
        if last and last.segment == caller.peer and last.map_id == request.map_id and not (preludes or last.preludes):
            last.items += items
        else:
            parts.append(last := Part(caller.peer, caller.origin, request.map_id, preludes, items))
    return parts


def _runs_at_once(worker: Worker, pieces: list[Piece]) -> int:
    """Returns a dispatch's `Run.runs_at_once`. A map keeps a worker's cores busy, so only single calls overlap."""
    call = pieces[0].call
    overlap = worker.overlap_for(call)
    if overlap is None or call.pin is not None:
        return 0
    for piece in pieces:
        if piece.is_suspect:
            return 0
    return overlap.runs_at_once if call.map is None and not call.is_split else 1


def _reserved_rank(worker: Worker) -> float:
    """Returns the rank of the pinned piece that the worker may be sent next."""
    return piece.call.rank if worker.reserved and (piece := next_reserved(worker)) else _NO_RANK


def _under_way(flight: Flight, position: Position) -> int:
    """Returns how many of the flight's items have begun and have no outcome."""
    return min(position.under_way, flight.unrecorded(position))
