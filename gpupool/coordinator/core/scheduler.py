"""Decides which worker runs which items. Events come in as methods, commands go out, time is an argument.

The rules that it keeps:

- An item that has begun is never dispatched again, unless its call has retries left or it was in a batch.
- A worker has one dispatch running, or a few where their runs may overlap, and one staged. A device
  may have a third, which is being finished or waits to be prepared.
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
from gpupool.coordinator.core.calls import CANCELLED, Calls, Overflow
from gpupool.coordinator.core.queue import bind, next_reserved
from gpupool.coordinator.core.state import Caller, Command, Discard, Flight, OpenCall, Piece, Pin, Send, Worker
from gpupool.protocol.journal import PAGES, Phase, Position
from gpupool.protocol.messages import BatchSize, DropMap, Failure, Finished, Part, Run, Submit, waited_too_long

# A staged dispatch that has waited this long, while a later one has finished, is stuck.
_STUCK_AFTER = 0.02
_SLOW_CHUNK = 0.04
_ALL_PAGES = frozenset(range(PAGES))

_NO_RANK = -math.inf

_TOO_LONG = Failure("too long", "live calls are arriving, so the pool will make short batches of these items")
_BATCH_RAISED = Failure("raised", "a call of this batch raised")

# Time outside an item is gpupool's own and should be next to nothing; this only catches a frozen worker.
_BETWEEN_GRACE = 2.0


class Scheduler:
    def __init__(self, workers: dict[int, Worker], calls: Calls, outbox: list[Command]) -> None:
        self._workers = workers
        self._calls = calls
        self._queue = calls.queue
        self._outbox = outbox
        self._next_ticket = 1
        self.overflow = Overflow(calls, outbox)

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
        self._calls.fail_queued(call, CANCELLED)
        if may_refuse and call.unfinished:
            call.cancelled = was_cancelled

    def has_started(self, call: OpenCall) -> bool:
        return any(worker.pages[flight.page].claimed_at() for worker, flight in self._flights_of(call))

    def caller_gone(self, caller: Caller) -> None:
        caller.gone = True  # first, as it may still be reading, and must not hear that its calls were cancelled
        if not caller.calls:  # or else this follows the last of them
            self._outbox.append(Discard(caller.peer))
        for call in list(caller.calls.values()):
            self.cancel(call)
        for key in list(caller.maps):
            self.close_map(caller, key)
        for key in list(caller.pins):
            self.close_pin(caller, key)
        self._calls.loans.caller_gone(caller)

    # Events from workers

    def finished(self, worker: Worker, report: Finished, now: float) -> None:
        flights = worker.flights
        worker.busy_seconds += (seconds := now - flights[0].since)
        flight = (
            flights[0] if flights[0].ticket == report.ticket else next(f for f in flights if f.ticket == report.ticket)
        )
        flights.remove(flight)
        self._queue.note_served(flight.rank, report.run_seconds or seconds)
        worker.prepare_seconds = report.prepare_seconds
        call = flight.pieces[0].call
        if report.opened_stream:
            caller, key = call.caller, call.request.call
            bind(caller.pins.setdefault(key, Pin(caller, key, is_stream=True)), worker)
            if caller.gone:
                self.close_pin(caller, key)
        if report.device_error is not None:
            self._calls.lose_pins(worker, "broke its GPU context")
            for staged in worker.flights[::-1]:
                self._take_back(worker, staged)
        elif report.retire:
            self.take_back_all(worker)
        meter = self._calls.meters[call.request.target.resident]
        if report.runs:
            meter.model.add(report.run_seconds / report.runs, report.runs)
            meter.copies.add(report.copy_seconds / report.runs, report.runs)
        if report.raised:
            meter.errors["raised"] += report.raised
        self._land(
            worker, flight, _BATCH_RAISED if report.batch_raised else report.device_error, now, report.run_seconds
        )
        if call.map is not None:
            self.overflow.after_results(call.map)
        if worker.flights:
            worker.flights[0].since = now
        for other in self._workers.values():
            stuck = _movable(other)
            if stuck and now - stuck.since > _STUCK_AFTER:  # noqa: SIM102
                if other is not worker and (stuck.ticket < flight.ticket or stuck.rank > flight.rank):
                    self._take_back(other, stuck, stageable=False)

    def worker_gone(self, worker: Worker, cause: str, now: float) -> bool:
        """Settles a dead worker's flights. Returns whether an item may be to blame."""
        self._calls.lose_pins(worker, cause)
        under_way = sum(_under_way(flight, worker.pages[flight.page].progress()) for flight in worker.flights)
        while worker.flights:
            flight = worker.flights.pop()
            position, failure = worker.pages[flight.page].progress(), None
            if _under_way(flight, position) == 1:
                item = flight.name_of(position.done)
                if worker.overdue is None and under_way == 1:
                    failure = Failure("lost", f"{item} was lost: {worker} {cause}")
                elif worker.overdue is not None and worker.overdue[:2] == (flight.ticket, position.item):
                    failure = Failure("timeout", f"{item} {worker.overdue[2]}, so {worker} was replaced")
            for piece in flight.pieces:
                piece.is_suspect = True
            self._land(worker, flight, failure, now)
        self._calls.loans.worker_gone(worker)
        return under_way > 0

    # Decisions

    def assign(self, now: float) -> float | None:
        """Returns when it must be called again, if no event comes first."""
        queue, pins, workers = self._queue, self._calls.pins, self._workers.values()
        wake_at = (queue.unripe and queue.ripen(now)) or math.inf
        if self._calls.deadlines.calls:
            wake_at = min(wake_at, self._expire(now))
        if pins.items:
            pins.place(workers)
        idle = [worker for worker in workers if worker.serves_pins and not worker.flights]
        for position, worker in enumerate(idle):
            if len(idle) < len(workers) and worker.serving and not queue.items and not worker.reserved:
                self._steal()
            if queue.items or pins.items:
                self._dispatch(worker, worker.serving and self._has_common(now), len(idle) - position, now)
        while queue.items or pins.items:
            rank = queue.rank if queue.items else _NO_RANK
            busy = [
                worker
                for worker in workers
                if (flights := worker.flights)
                and (len(flights) < flights[0].runs_at_once + 2 or flights[-1].rank < rank or worker.reserved)
            ]
            sent = self._next_ticket
            for worker in sorted(busy, key=lambda worker: (len(worker.flights), worker.flights[0].ticket)):
                self._make_way(worker)
                due = self._staging_time(worker) if worker.serving and self._has_common(now) else math.inf
                self._dispatch(worker, now >= due, 0, now)
                wake_at = min(wake_at, due) if now < due else wake_at
            if sent == self._next_ticket:
                break
        return None if wake_at == math.inf else wake_at

    def watch(self, worker: Worker, startup_timeout: float, now: float) -> float | None:
        """Looks after a busy worker's chunk and timeouts. Returns when to look again."""
        wake_at = self._share_out(worker, now) if worker.flights[0].pieces[0].call.request.divisible else None
        for flight in worker.flights:
            if (timeout := flight.pieces[0].call.request.timeout) is not None and worker.overdue is None:
                due = _check_timeout(worker, flight, timeout, startup_timeout, now)
                wake_at = min(wake_at or due, due)
        return wake_at

    def _share_out(self, worker: Worker, now: float) -> float | None:
        """Breaks up a chunk that has turned out slow, so that one slow item holds back no other.

        Returns when to look again.
        """
        flight = worker.flights[0]
        piece, page = flight.pieces[0], worker.pages[flight.page]
        if len(piece) < 2 or flight.harvested is not None:
            return None
        if now < flight.since + _SLOW_CHUNK:
            return flight.since + _SLOW_CHUNK
        if not page.claimed_at():
            return now + _SLOW_CHUNK
        cut = piece.start + page.cut_short()
        if cut < piece.stop:
            self._calls.requeue(
                Piece(piece.call, cut, piece.stop, limit=cut - piece.start, is_suspect=piece.is_suspect)
            )
            piece.stop = cut
        harvest = page.harvest()
        # A loan covers a whole dispatch, so large outcomes wait for its end. So does the last one.
        if harvest.lends or not 0 < harvest.done < len(piece):
            flight.harvested = replace(harvest, done=0, used=0)
        else:
            flight.harvested = harvest
            self._calls.reply(worker, flight, harvest, now)
        return now

    def take_back_all(self, worker: Worker) -> None:
        """Takes back every dispatch that has not begun and that another worker could run."""
        for flight in worker.flights[::-1]:
            if flight.pieces[0].call.pin is None:
                self._take_back(worker, flight)

    def _flights_of(self, call: OpenCall) -> list[tuple[Worker, Flight]]:
        flights = [(worker, flight) for worker in self._workers.values() for flight in worker.flights]
        return [pair for pair in flights if any(piece.call is call for piece in pair[1].pieces)]

    def _steal(self) -> None:
        staged = [(worker, flight) for worker in self._workers.values() if (flight := _movable(worker))]
        for worker, flight in sorted(staged, key=lambda pair: pair[1].ticket):
            self._take_back(worker, flight)
            if self._queue.items:
                return

    def _expire(self, now: float) -> float:
        """Fails the calls that have waited past their `queue_timeout`. Returns when to look again."""
        wake_at = math.inf
        for call in self._calls.deadlines.take_overdue(now):
            for worker, flight in [] if call.queued else self._flights_of(call):
                self._take_back(worker, flight)
                wake_at = now  # the worker sends no word, and may now be free for a chore
            if sum(map(len, call.queued + call.aside)) == len(call.request.items):
                self._calls.fail_queued(call, waited_too_long(call.request.queue_timeout or 0))
        return min(wake_at, self._calls.deadlines.next_due())

    def _has_common(self, now: float) -> bool:
        """Whether the common queue has a piece to send. Batches that would hold live calls up go back to their maps."""
        queue = self._queue
        while queue.items and queue.keeps_short(now) and queue.batches.is_too_long(piece := queue.peek()):
            self._calls.fail_queued(piece.call, _TOO_LONG)
        return queue.items > 0

    def _make_way(self, worker: Worker) -> None:
        """Takes back the worker's staged dispatches that something of a higher rank waits behind."""
        if len(worker.flights) > 1:
            rank = max(self._queue.rank if worker.serving and self._queue.items else _NO_RANK, _reserved_rank(worker))
            for flight in worker.flights[:0:-1]:
                if flight.rank < rank and not flight.is_owed and flight.pieces[0].call.pin is None:
                    self._take_back(worker, flight)

    def _staging_time(self, worker: Worker) -> float:
        """From when a busy worker may be sent the next piece of the queue."""
        flights, piece, rank = worker.flights, self._queue.peek(), self._queue.rank
        if len(flights) >= flights[0].runs_at_once + 2:
            return math.inf
        if not self._queue.is_owed and rank < max(_reserved_rank(worker), *[flight.rank for flight in flights]):
            return math.inf
        if flights[0].gives_way and rank > flights[0].rank:
            return 0 if piece.stageable else math.inf
        room = min(_runs_at_once(worker, [piece]), *[flight.runs_at_once for flight in flights])
        if len(flights) < room:
            return 0
        # A device's next dispatch must be there as a run begins, when the one before is still being finished.
        overlap = worker.overlap_for(piece.call.request)
        most = room + 2 if room and overlap is not None and overlap.is_on_device else max(room, 1) + 1
        return self._queue.staging_time(piece, worker) if len(flights) < most else math.inf

    def _next_pieces(self, worker: Worker, has_common: bool, idle_workers: int, now: float) -> list[Piece]:
        """Its pinned calls and the common queue take turns."""
        if len(worker.flights) < 2 and (reserved := next_reserved(worker)) and (worker.pins_turn or not has_common):
            worker.pins_turn = False
            self._calls.pins.remove(reserved)
            return [reserved]
        worker.pins_turn = True
        return self._queue.pop(idle_workers, now) if has_common else []

    def _dispatch(self, worker: Worker, has_common: bool, idle_workers: int, now: float) -> None:
        is_owed = self._queue.is_owed
        pieces = self._next_pieces(worker, has_common, idle_workers, now)
        if not pieces:
            return
        page = min(_ALL_PAGES - {flight.page for flight in worker.flights}) if worker.flights else 0
        call, runs_at_once = pieces[0].call, _runs_at_once(worker, pieces)
        gives_way = runs_at_once > 0 and call.is_split
        flight = Flight(pieces, self._next_ticket, page, now, runs_at_once, call.rank, is_owed, gives_way)
        self._next_ticket += 1
        worker.flights.append(flight)
        worker.pages[page].offer(flight.ticket)
        request = call.request
        run = Run(
            ticket=flight.ticket,
            page=page,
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

    def _take_back(self, worker: Worker, flight: Flight, stageable: bool = True) -> None:
        if worker.pages[flight.page].take_back():
            worker.flights.remove(flight)
            for piece in reversed(flight.pieces):
                piece.stageable &= stageable
                self._calls.requeue(piece)

    def _land(
        self, worker: Worker, flight: Flight, failure: Failure | None, now: float, run_seconds: float = 0.0
    ) -> None:
        """Answers the finished items, gives `failure` to the next one, and queues the rest again."""
        pieces, harvest = flight.pieces, worker.pages[flight.page].harvest(flight.harvested)
        first, request = pieces[0], pieces[0].call.request
        if harvest.new:
            batches, seconds = self._queue.batches, run_seconds or now - harvest.claimed_at
            if first.key is not None:
                self._count_batch(request, size := size_of([piece.key for piece in pieces]))
                first.group.cost.observe(size.cells, seconds)
                first.group.speed.observe(size.cells, seconds)
            elif request.packed is not None:
                batches.measured(request.target)[1].observe(request.packed.cells, seconds)
                if request.target.resident not in self._calls.unbatchable:
                    self._count_batch(request, request.packed)
            self._calls.reply(worker, flight, harvest, now)
        if first.start == first.stop:
            return
        if harvest.claimed_at:
            for piece in pieces:
                self._calls.deadlines.discard(piece.call)
        if failure is not None:
            keep_apart(pieces) if len(pieces) > 1 else self._blame(first, failure)
        for piece in reversed(pieces):
            if len(piece):
                self._calls.requeue(piece)

    def _count_batch(self, request: Submit, size: BatchSize) -> None:
        assert request.batching is not None
        self._queue.batches.count(size)
        meter = self._calls.meters[request.target.resident]
        meter.batch_sizes[size.rows] += 1
        meter.max_batch = request.batching.max_batch

    def _blame(self, piece: Piece, failure: Failure) -> None:
        call = piece.call
        piece.attempts += 1
        if failure.kind == "timeout" or piece.attempts > call.request.retries or call.cancelled or call.pin:
            self._calls.fail(call, piece.start, 1, failure)
            piece.start += 1
            piece.attempts = 0
        elif piece.key is not None:
            keep_apart([piece])  # its retry takes no other call down with it


def _parts(pieces: list[Piece], worker: Worker) -> list[Part]:
    """As few as will do, as the device waits while the worker reads them."""
    parts: list[Part] = []
    for piece in pieces:
        caller, request, its_map = piece.call.caller, piece.call.request, piece.call.map
        items, preludes = request.items[piece.start : piece.stop], request.preludes
        if its_map is not None:
            preludes = its_map.preludes[its_map.told.get(worker.peer, 0) :]
            its_map.told[worker.peer] = len(its_map.preludes)
        last = parts[-1] if parts else None
        if last and last.segment == caller.peer and last.map_id == request.map_id and not (preludes or last.preludes):
            last.items += items
        else:
            parts.append(Part(caller.peer, caller.origin, request.map_id, preludes, items))
    return parts


def _runs_at_once(worker: Worker, pieces: list[Piece]) -> int:
    """The `runs_at_once` of a dispatch. A map keeps a worker's cores busy as it is, so only single calls overlap."""
    call = pieces[0].call
    overlap = worker.overlap_for(call.request)
    if overlap is None or call.pin is not None or any(piece.is_suspect for piece in pieces):
        return 0
    return overlap.runs_at_once if call.map is None and not call.is_split else 1


def _reserved_rank(worker: Worker) -> float:
    return piece.call.rank if worker.reserved and (piece := next_reserved(worker)) else _NO_RANK


def _under_way(flight: Flight, position: Position) -> int:
    return min(position.under_way, flight.unrecorded(position))


def _movable(worker: Worker) -> Flight | None:
    """Its staged dispatch, if another worker could run it."""
    return worker.flights[-1] if len(worker.flights) > 1 and worker.flights[-1].pieces[0].call.pin is None else None


def _check_timeout(worker: Worker, flight: Flight, timeout: float, startup_timeout: float, now: float) -> float:
    """Returns when to look again. Sets `worker.overdue`, and leaves the worker halted, if it must die.

    It reads the journal, and so needs no help from a worker that is stuck in C.
    """
    pages = [worker.pages[each.page] for each in worker.flights]
    page = worker.pages[flight.page]
    position = page.progress()
    if position.phase == Phase.RUNNING:
        due, why = position.since + timeout, f"ran past its timeout of {timeout:g} s"
    elif position.phase == Phase.PREPARING:
        due = position.since + startup_timeout
        why = f"took longer than startup_timeout ({startup_timeout:g} s) to import and unpickle its function"
    elif page is pages[0]:
        due, why = max(position.since, flight.since) + timeout + _BETWEEN_GRACE, "stopped answering"
    else:
        return now + timeout
    if now < due:
        return min(due, now + timeout)

    # The item may end at this very moment, and the next one must not be killed in its place.
    for each in pages:
        each.halt(True)
    has_moved_on = position.phase == Phase.BETWEEN and any(each.claimed_at() for each in pages[1:])
    if page.progress() == position and not has_moved_on:
        worker.overdue = (flight.ticket, position.item, why)
        return now
    for each in pages:
        each.halt(False)
    return now + min(timeout, 0.05)
