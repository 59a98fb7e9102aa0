"""Decides which worker runs which items. Events come in as methods, commands go out, time is an argument.

The rules that it keeps:

- Every item is answered exactly once, by a `Reply` or a `Failed`, and only when no worker can still read it.
- An item that has begun is never dispatched again, unless its call has retries left.
- A worker has one dispatch running and at most one staged. Staged work moves when another worker could
  start it sooner.
"""

from collections import deque
from itertools import count

from gpupool.coordinator.ledger import Ledger
from gpupool.coordinator.pins import Pins, bind, next_reserved
from gpupool.coordinator.queue import FairQueue
from gpupool.coordinator.state import Call, Caller, Command, Discard, Flight, Lane, Piece, Pin, Send, Worker
from gpupool.wire.journal import PAGES, Phase
from gpupool.wire.messages import (
    DropLane,
    DropStream,
    Failed,
    Failure,
    Finished,
    Limits,
    Reply,
    Run,
    Spread,
    Submit,
    overloaded,
)

# A staged dispatch that has waited this long, while a later one has finished, is stuck.
_STUCK_AFTER = 0.02
_UNPINNED = Failure("invalid", "this pinned handle's `with` block has ended")
_STREAM_LOST = Failure("lost", "the worker that held this stream died as it opened it")
_CANCELLED = Failure("cancelled", "the call was cancelled before it started")


class Scheduler:
    def __init__(self, workers: dict[int, Worker], seats: int, limits: Limits, outbox: list[Command]) -> None:
        self._workers = workers
        self._seats = seats
        self._limits = limits
        self._outbox = outbox
        self._tickets = count(1)
        self._single_calls = 0
        self.queue = FairQueue()
        self.pins = Pins()
        self.ledger = Ledger(outbox)
        self.latencies: deque[float] = deque(maxlen=1000)
        self.calls: set[Call] = set()
        self.completed = 0
        self.failed = 0

    # Events from callers

    def submit(self, caller: Caller, request: Submit, refusal: Failure | None, now: float) -> None:
        self.ledger.release(caller, request.released)
        lane = None if request.lane is None else caller.lanes[request.lane]
        if lane is not None:
            lane.preludes += request.preludes
        elif refusal is None and self._single_calls >= self._limits.max_pending + self._seats:
            refusal = overloaded(self._limits.max_pending)
        pin = None if request.pin is None else caller.pins.get(request.pin)
        if pin is not None:
            pin.holds += 1
            refusal = pin.lost or refusal
        elif request.pin is not None:
            refusal = _STREAM_LOST if request.target.spread is Spread.NEXT else _UNPINNED
        size = len(request.items)
        call = caller.calls[request.call] = Call(caller, request, lane, pin, now, size)
        self.calls.add(call)
        self._single_calls += lane is None
        if refusal is None:
            self._queue_of(call).push(Piece(call, 0, size, size))
        else:
            self._fail(call, 0, size, refusal)

    def close_pin(self, caller: Caller, key: int) -> None:
        self._let_go(caller.pins.pop(key))

    def close_lane(self, caller: Caller, key: int) -> None:
        lane: Lane = caller.lanes.pop(key)
        for peer in lane.told.keys() & self._workers.keys():
            self._outbox.append(Send(peer, DropLane(caller.peer, key)))

    def cancel(self, call: Call) -> None:
        call.cancelled = True
        for worker in self._workers.values():
            for flight in [flight for flight in worker.flights if flight.piece.call is call]:
                self._take_back(worker, flight)
        self._fail_queued(call, _CANCELLED)

    def has_started(self, call: Call) -> bool:
        return any(
            flight.piece.call is call and worker.pages[flight.page].claimed()
            for worker in self._workers.values()
            for flight in worker.flights
        )

    def caller_gone(self, caller: Caller) -> None:
        for call in list(caller.calls.values()):
            self.cancel(call)
        for key in list(caller.lanes):
            self.close_lane(caller, key)
        for key in list(caller.pins):
            self.close_pin(caller, key)
        caller.gone = True
        self.ledger.caller_gone(caller)
        if not caller.calls:
            self._outbox.append(Discard(caller.peer))

    # Events from workers

    def finished(self, worker: Worker, report: Finished, now: float) -> None:
        flight = next(flight for flight in worker.flights if flight.ticket == report.ticket)
        worker.flights.remove(flight)
        worker.busy_seconds += now - flight.since
        caller, key = flight.piece.call.caller, flight.piece.call.request.call
        if report.opened_stream:
            bind(caller.pins.setdefault(key, Pin(caller, key, is_stream=True)), worker)
            if caller.gone:
                self.close_pin(caller, key)
        if report.device_error is not None:
            self._lose_pins(worker, "broke its GPU context")
        self._land(worker, flight, report.device_error, now)
        if worker.flights:
            worker.flights[0].since = now
        if report.device_error is not None:
            for staged in worker.flights[::-1]:
                self._take_back(worker, staged)
        elif report.retire:
            self.take_back_all(worker)
        for other in self._workers.values():
            if (stuck := _movable(other)) and stuck.ticket < flight.ticket and now - stuck.since > _STUCK_AFTER:
                self._take_back(other, stuck, stageable=False)

    def worker_gone(self, worker: Worker, cause: str, now: float) -> bool:
        """Settles a dead worker's flights. Returns whether one of its items is to blame."""
        blamed = False
        self._lose_pins(worker, cause)
        while worker.flights:
            flight = worker.flights.pop()
            progress = worker.pages[flight.page].progress()
            failure = None
            if progress.phase != Phase.BETWEEN:
                request = flight.piece.call.request
                position = request.first + flight.piece.start + progress.done
                item = "the call" if request.lane is None else f"item {position}"
                if worker.overdue is None:
                    failure = Failure("lost", f"{item} was lost: {worker} {cause}")
                elif worker.overdue[:2] == (flight.ticket, progress.done):
                    failure = Failure("timeout", f"{item} {worker.overdue[2]}, so {worker} was replaced")
                # Otherwise the worker was halted before it could begin this item.
            blamed |= failure is not None
            self._land(worker, flight, failure, now)
        self.ledger.worker_gone(worker)
        return blamed

    # Decisions

    def assign(self, now: float) -> None:
        queue, pins = self.queue, self.pins
        if pins.items:
            pins.place(self._workers.values())
        for worker in self._workers.values():
            if not worker.flights:
                if worker.serving and not queue.items and not worker.reserved:
                    self._steal()
                self._dispatch(worker, now)
        if queue.items or pins.items:
            busy = [worker for worker in self._workers.values() if 0 < len(worker.flights) < PAGES]
            for worker in sorted(busy, key=lambda worker: worker.flights[0].ticket):
                self._dispatch(worker, now)

    def take_back_all(self, worker: Worker) -> None:
        """All that another worker could do."""
        for flight in worker.flights[::-1]:
            if flight.piece.call.pin is None:
                self._take_back(worker, flight)

    def fail_queue(self, failure: Failure) -> None:
        while self.queue.items:
            self._fail_queued(self.queue.peek().call, failure)
        for piece in self.pins.unplaced():
            self._fail_queued(piece.call, failure)

    def _steal(self) -> None:
        staged = [(worker, flight) for worker in self._workers.values() if (flight := _movable(worker))]
        for worker, flight in sorted(staged, key=lambda pair: pair[1].ticket):
            self._take_back(worker, flight)
            if self.queue.items:
                return

    def _next_piece(self, worker: Worker) -> Piece | None:
        """Its pinned calls and the common queue take turns."""
        queue = self.queue
        has_common = worker.serving and queue.items and (not worker.flights or queue.peek().stageable)
        if (reserved := next_reserved(worker)) and (worker.pins_turn or not has_common):
            worker.pins_turn = False
            self.pins.remove(reserved)
            return reserved
        worker.pins_turn = True
        return queue.pop() if has_common else None

    def _dispatch(self, worker: Worker, now: float) -> None:
        piece = self._next_piece(worker)
        if piece is None:
            return
        caller, request, lane = piece.call.caller, piece.call.request, piece.call.lane
        page = 1 - worker.flights[0].page if worker.flights else 0
        ticket = next(self._tickets)
        worker.flights.append(Flight(piece, ticket, page, now))
        worker.pages[page].offer(ticket)
        preludes = request.preludes
        if lane is not None:
            preludes = lane.preludes[lane.told.get(worker.peer, 0) :]
            lane.told[worker.peer] = len(lane.preludes)
        items = request.items[piece.start : piece.stop]
        run = Run(
            ticket,
            page,
            caller.peer,
            caller.origin,
            request.lane,
            preludes,
            request.target,
            items,
            request.divisible,
            self.ledger.untold.pop(worker.peer, []),
            request.call,
            request.pin,
        )
        self._outbox.append(Send(worker.peer, run))

    def _take_back(self, worker: Worker, flight: Flight, stageable: bool = True) -> None:
        if worker.pages[flight.page].take_back():
            worker.flights.remove(flight)
            flight.piece.stageable &= stageable
            self._requeue(flight.piece)

    def _land(self, worker: Worker, flight: Flight, failure: Failure | None, now: float) -> None:
        """Answers the finished items, gives `failure` to the next one, and queues the rest again."""
        piece, call = flight.piece, flight.piece.call
        harvest = worker.pages[flight.page].harvest()
        done = harvest.progress.done
        if done:
            loan = flight.ticket if harvest.lends else None
            first, seconds = call.request.first + piece.start, now - harvest.claimed_at
            reply = Reply(call.request.call, first, harvest.outcomes, seconds, worker.peer, loan)
            worker.completed += done
            self.completed += done
            self.latencies.append(now - call.arrived)
            self._answer(call, reply, done)
            if loan is not None:
                self.ledger.lend(worker, call.caller, loan)
            piece.start += done
            piece.attempts = 0
        if failure is not None:
            piece.attempts += 1
            if failure.kind == "timeout" or piece.attempts > call.request.retries or call.cancelled or call.pin:
                self._fail(call, piece.start, 1, failure)
                piece.start += 1
                piece.attempts = 0
        elif done and call.request.divisible:
            piece.limit = done  # the worker ran out of time, so let others share the rest
        if len(piece):
            self._requeue(piece)

    def _requeue(self, piece: Piece) -> None:
        if piece.call.cancelled:
            self._fail(piece.call, piece.start, len(piece), _CANCELLED)
        elif piece.call.pin is not None and piece.call.pin.lost:
            self._fail(piece.call, piece.start, len(piece), piece.call.pin.lost)
        else:
            self._queue_of(piece.call).push(piece, next_in_line=True)

    def _queue_of(self, call: Call) -> FairQueue | Pins:
        return self.queue if call.pin is None else self.pins

    def _lose_pins(self, worker: Worker, cause: str) -> None:
        lost = Failure("lost", f"the state that this call was pinned to is gone: {worker} {cause}")
        while worker.pins:
            worker.pins.pop().lost = lost
        while worker.reserved:
            self._fail_queued(next(iter(worker.reserved)).call, lost)

    def _let_go(self, pin: Pin) -> None:
        pin.holds -= 1
        if not pin.holds and pin.worker is not None and not pin.lost:
            pin.worker.pins.remove(pin)
            if pin.is_stream:
                self._outbox.append(Send(pin.worker.peer, DropStream(pin.caller.peer, pin.key)))

    def _fail_queued(self, call: Call, failure: Failure) -> None:
        for piece in list(call.queued):
            self._queue_of(call).remove(piece)
            self._fail(call, piece.start, len(piece), failure)

    def _fail(self, call: Call, start: int, items: int, failure: Failure) -> None:
        self.failed += items
        self._answer(call, Failed(call.request.call, call.request.first + start, items, failure), items)

    def _answer(self, call: Call, answer: Reply | Failed, items: int) -> None:
        caller = call.caller
        if not caller.gone:
            self._outbox.append(Send(caller.peer, answer))
        call.unfinished -= items
        if not call.unfinished:
            self.calls.remove(call)
            del caller.calls[call.request.call]
            self._single_calls -= call.lane is None
            if call.pin is not None:
                self._let_go(call.pin)
            if caller.gone and not caller.calls:
                self._outbox.append(Discard(caller.peer))


def _movable(worker: Worker) -> Flight | None:
    """Its staged dispatch, if another worker could run it."""
    return worker.flights[1] if len(worker.flights) > 1 and worker.flights[1].piece.call.pin is None else None
