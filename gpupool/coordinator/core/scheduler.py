"""Decides which worker runs which items. Events come in as methods, commands go out, time is an argument.

The rules that it keeps:

- An item that has begun is never dispatched again, unless its call has retries left or it was in a batch.
- A worker has one dispatch running and at most one staged. Staged work moves when another worker could
  start it sooner.
"""

import math

from msgspec import Raw, msgpack

from gpupool.coordinator.core.batches import halve
from gpupool.coordinator.core.calls import CANCELLED, Calls
from gpupool.coordinator.core.queue import bind, next_reserved
from gpupool.coordinator.core.state import Caller, Command, Discard, Flight, OpenCall, Piece, Pin, Send, Worker
from gpupool.protocol.journal import PAGES, Phase
from gpupool.protocol.messages import DropMap, Failure, Finished, Part, Reply, Run, packed_array

# A staged dispatch that has waited this long, while a later one has finished, is stuck.
_STUCK_AFTER = 0.02
_SLOW_CHUNK = 0.04

_split = msgpack.Decoder(list[Raw]).decode

# Time outside an item is gpupool's own and should be next to nothing; this only catches a frozen worker.
_BETWEEN_GRACE = 2.0


class Scheduler:
    def __init__(self, workers: dict[int, Worker], calls: Calls, outbox: list[Command]) -> None:
        self._workers = workers
        self._calls = calls
        self._queue = calls.queue
        self._outbox = outbox
        self._next_ticket = 1

    # Events from callers

    def close_pin(self, caller: Caller, key: int) -> None:
        self._calls.let_go(caller.pins.pop(key))

    def close_map(self, caller: Caller, key: int) -> None:
        for peer in caller.maps.pop(key).told.keys() & self._workers.keys():
            self._outbox.append(Send(peer, DropMap(caller.peer, key)))

    def cancel(self, call: OpenCall) -> None:
        call.cancelled = True
        for worker, flight in self._flights_of(call):
            self._take_back(worker, flight)
        self._calls.fail_queued(call, CANCELLED)

    def has_started(self, call: OpenCall) -> bool:
        return any(worker.pages[flight.page].claimed() for worker, flight in self._flights_of(call))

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
        flight = worker.flights.pop(0 if worker.flights[0].ticket == report.ticket else 1)
        worker.busy_seconds += now - flight.since
        call = flight.pieces[0].call
        if report.opened_stream:
            caller, key = call.caller, call.request.call
            bind(caller.pins.setdefault(key, Pin(caller, key, is_stream=True)), worker)
            if caller.gone:
                self.close_pin(caller, key)
        if report.is_unbatchable:
            self._calls.unbatchable.add(call.request.target.resident)
        if report.device_error is not None:
            self._calls.lose_pins(worker, "broke its GPU context")
            for staged in worker.flights[::-1]:
                self._take_back(worker, staged)
        elif report.retire:
            self.take_back_all(worker)
        self._land(worker, flight, report.device_error, now)
        if worker.flights:
            worker.flights[0].since = now
        for other in self._workers.values():
            if (stuck := _movable(other)) and stuck.ticket < flight.ticket and now - stuck.since > _STUCK_AFTER:
                self._take_back(other, stuck, stageable=False)

    def worker_gone(self, worker: Worker, cause: str, now: float) -> bool:
        """Settles a dead worker's flights. Returns whether one of its items is to blame."""
        blamed = False
        self._calls.lose_pins(worker, cause)
        while worker.flights:
            flight = worker.flights.pop()
            progress = worker.pages[flight.page].progress()
            failure = None
            if progress.phase != Phase.BETWEEN and flight.unfinished(worker.pages[flight.page]):
                item = flight.name_of(progress.done)
                if worker.overdue is None:
                    failure = Failure("lost", f"{item} was lost: {worker} {cause}")
                elif worker.overdue[:2] == (flight.ticket, progress.done):
                    failure = Failure("timeout", f"{item} {worker.overdue[2]}, so {worker} was replaced")
                # Otherwise the worker was halted before it could begin this item.
            blamed |= failure is not None
            self._land(worker, flight, failure, now)
        self._calls.loans.worker_gone(worker)
        return blamed

    # Decisions

    def assign(self, now: float) -> float | None:
        """Returns when it must be called again, if no event comes first."""
        queue, pins, workers = self._queue, self._calls.pins, self._workers.values()
        wake_at = (queue.unripe and queue.ripen(now)) or math.inf
        if pins.items:
            pins.place(workers)
        idle = [worker for worker in workers if worker.serves_pins and not worker.flights]
        for position, worker in enumerate(idle):
            if len(idle) < len(workers) and worker.serving and not queue.items and not worker.reserved:
                self._steal()
            if queue.items or pins.items:
                self._dispatch(worker, worker.serving and queue.items > 0, len(idle) - position, now)
        if queue.items or pins.items:
            busy = [worker for worker in workers if 0 < len(worker.flights) < PAGES]
            for worker in sorted(busy, key=lambda worker: worker.flights[0].ticket):
                due = queue.staging_time(worker.flights[0]) if worker.serving and queue.items else math.inf
                self._dispatch(worker, now >= due, 0, now)
                wake_at = min(wake_at, due) if now < due else wake_at
        return None if wake_at == math.inf else wake_at

    def share_out(self, worker: Worker, now: float) -> float | None:
        """Breaks up a chunk that has turned out slow, so that one slow item holds back no other.

        Returns when to look again.
        """
        flight = worker.flights[0]
        piece, page = flight.pieces[0], worker.pages[flight.page]
        request = piece.call.request
        if len(piece) < 2 or flight.harvested is not None:
            return None
        if now < flight.since + _SLOW_CHUNK:
            return flight.since + _SLOW_CHUNK
        if not page.claimed():
            return now + _SLOW_CHUNK
        cut = piece.start + page.cut_short()
        if cut < piece.stop:
            self._calls.requeue(Piece(piece.call, cut, piece.stop, limit=cut - piece.start))
            piece.stop = cut
        harvest = page.harvest()
        # A loan covers a whole dispatch, so large outcomes wait for its end. So does the last one.
        if harvest.lends or not 0 < harvest.done < len(piece):
            flight.harvested = harvest._replace(done=0, used=0)
        else:
            flight.harvested = harvest
            seconds = now - harvest.claimed_at
            reply = Reply(request.call, request.first + piece.start, harvest.outcomes, seconds, worker.peer, None)
            self._calls.reply(worker, piece, reply, harvest.done, now)
        return now

    def take_back_all(self, worker: Worker) -> None:
        """All that another worker could do."""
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

    def _next_pieces(self, worker: Worker, has_common: bool, idle_workers: int) -> list[Piece]:
        """Its pinned calls and the common queue take turns."""
        if worker.reserved and (reserved := next_reserved(worker)) and (worker.pins_turn or not has_common):
            worker.pins_turn = False
            self._calls.pins.remove(reserved)
            return [reserved]
        worker.pins_turn = True
        return self._queue.pop(idle_workers) if has_common else []

    def _dispatch(self, worker: Worker, has_common: bool, idle_workers: int, now: float) -> None:
        pieces = self._next_pieces(worker, has_common, idle_workers)
        if not pieces:
            return
        page, ticket = 1 - worker.flights[0].page if worker.flights else 0, self._next_ticket
        self._next_ticket += len(pieces)  # each piece's loan gets a number of its own
        worker.flights.append(Flight(pieces, ticket, page, now))
        worker.pages[page].offer(ticket)
        request = pieces[0].call.request
        run = Run(
            ticket,
            page,
            request.target,
            _parts(pieces, worker),
            len(pieces) > 1,
            request.divisible,
            self._calls.loans.untold.pop(worker.peer, []),
            request.call,
            request.pin,
            self._calls.has_lone_caller,
        )
        self._outbox.append(Send(worker.peer, run))

    def _take_back(self, worker: Worker, flight: Flight, stageable: bool = True) -> None:
        if worker.pages[flight.page].take_back():
            worker.flights.remove(flight)
            for piece in reversed(flight.pieces):
                piece.stageable &= stageable
                self._calls.requeue(piece)

    def _land(self, worker: Worker, flight: Flight, failure: Failure | None, now: float) -> None:
        """Answers the finished items, gives `failure` to the next one, and queues the rest again."""
        pieces, harvest = flight.pieces, worker.pages[flight.page].harvest(flight.harvested)
        done, seconds = harvest.new, now - harvest.claimed_at
        if len(pieces) == 1:
            shares = [(harvest.outcomes, done)] if done else []
        else:
            shares = [(packed_array(1, memoryview(outcome)), 1) for outcome in _split(harvest.outcomes)]
        if pieces[0].trait is not None and done == len(pieces):
            self._queue.batches.finished(pieces, seconds)
        for loan, (piece, (outcomes, items)) in enumerate(zip(pieces, shares, strict=False), flight.ticket):
            request = piece.call.request
            first = request.first + piece.start
            reply = Reply(request.call, first, outcomes, seconds, worker.peer, loan if harvest.lends else None)
            self._calls.reply(worker, piece, reply, items, now)
        rest = [piece for piece in pieces if piece.start < piece.stop]
        if failure is not None and len(rest) > 1:
            halve(rest)
        elif failure is not None and rest:
            self._blame(rest[0], failure)
        for piece in reversed(rest):
            if len(piece):
                self._calls.requeue(piece)

    def _blame(self, piece: Piece, failure: Failure) -> None:
        call = piece.call
        piece.attempts += 1
        if failure.kind == "timeout" or piece.attempts > call.request.retries or call.cancelled or call.pin:
            self._calls.fail(call, piece.start, 1, failure)
            piece.start += 1
            piece.attempts = 0
        elif piece.trait is not None:
            halve([piece])  # its retry takes no other call down with it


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


def _movable(worker: Worker) -> Flight | None:
    """Its staged dispatch, if another worker could run it."""
    return worker.flights[1] if len(worker.flights) > 1 and worker.flights[1].pieces[0].call.pin is None else None


def next_check(worker: Worker, timeout: float, startup_timeout: float, now: float) -> float | None:
    """When to look at this worker again. Sets `worker.overdue`, and leaves it halted, if it must die."""
    flight = worker.flights[0]
    page = worker.pages[flight.page]
    progress = page.progress()
    if progress.phase == Phase.RUNNING:
        due, why = progress.since + timeout, f"ran past its timeout of {timeout:g} s"
    elif progress.phase == Phase.PREPARING:
        due = progress.since + startup_timeout
        why = f"took longer than startup_timeout ({startup_timeout:g} s) to import and unpickle its function"
    else:
        due, why = max(progress.since, flight.since) + timeout + _BETWEEN_GRACE, "stopped answering"
    if now < due:
        return min(due, now + timeout)

    # The item may end at this very moment, and the next one must not be killed in its place.
    for each in worker.pages:
        each.halt(True)
    staged_began = any(worker.pages[staged.page].claimed() for staged in worker.flights[1:])
    if page.progress() == progress and not staged_began:
        worker.overdue = (flight.ticket, progress.done, why)
        return None
    for each in worker.pages:
        each.halt(False)
    return now + min(timeout, 0.05)
