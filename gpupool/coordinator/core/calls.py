"""The calls that have not ended: where their items wait, and how each item is answered.

- Every item is answered exactly once, by a reply or a `Failed`, and only when no worker can still read its arguments.
- A large result stays in its worker's segment, on *loan*, until its callers have copied it and sent a `Release`.
- Closing a stream runs the user's code, and so does freeing the old version of a resident that a pin has kept. So the
  pool makes a call for that: the pin's last call, with the highest rank.
- A map's caller cannot know the size of the results when it sends the items, so it gives the map a *credit* in bytes.
  While the credit is used up, the map is *paused*: its items wait aside, except the one that its reader waits for.
  Dispatches that workers already have still finish, so a map can overdraw its credit by their results.
"""

from collections.abc import Callable, Collection, Iterable

from gpupool.coordinator.core.batches import Findings
from gpupool.coordinator.core.queue import Deadlines, Queue
from gpupool.coordinator.core.state import (
    Caller,
    Discard,
    Flight,
    MapState,
    OpenCall,
    Piece,
    Pin,
    PoolState,
    Send,
    Worker,
)
from gpupool.coordinator.core.stats import Meters
from gpupool.protocol import messages as m
from gpupool.protocol.journal import Harvest

_LONE_AFTER = 8  # a caller counts as alone after this many calls in a row, each made while no other was open
_STEPS = (m.CallKind.NEXT, m.CallKind.CLOSE)  # `max_pending` never refuses these, as that would end an open stream
CANCELLED = m.Failure("cancelled", "the call was cancelled before it started")
_UNPINNED = m.Failure("invalid", "this pinned handle's `with` block has ended")
_STREAM_LOST = m.Failure("lost", "the worker that held this stream died as it opened it")


class Loans:
    """Tracks the slots of workers' segments that callers may still read, so that a worker reuses none too early.

    A loan has the number of its dispatch's ticket.
    """

    def __init__(self, pool: PoolState) -> None:
        self._pool = pool
        self._lenders: dict[int, Worker] = {}  # by loan
        self._readers: dict[int, set[Caller]] = {}  # by loan: the callers that have yet to release it
        self.released: dict[int, list[int]] = {}  # by worker: the released loans that it has yet to hear of

    def lend(self, worker: Worker, callers: Collection[Caller], loan: int) -> None:
        self._lenders[loan], self._readers[loan] = worker, set(callers)
        for caller in callers:
            if caller.gone:
                self.release(caller, [loan])

    def release(self, caller: Caller, loans: Iterable[int]) -> None:
        for loan in loans:
            readers = self._readers.get(loan, set())
            if readers != {caller}:
                readers.discard(caller)
                continue
            del self._readers[loan]
            lender = self._lenders.pop(loan)
            if lender.peer in self._pool.workers:
                self.released.setdefault(lender.peer, []).append(loan)
            else:
                self.worker_gone(lender)

    def tell_lenders(self) -> None:
        while self.released:
            lender, loans = self.released.popitem()
            self._pool.outbox.append(Send(lender, m.Release(loans)))

    def caller_gone(self, caller: Caller) -> None:
        self.release(caller, list(self._readers))

    def worker_gone(self, worker: Worker) -> None:
        """Discards a dead worker's segment, unless it still has a loan. Then `release` calls this again later."""
        self.released.pop(worker.peer, None)
        if worker not in self._lenders.values():
            self._pool.outbox.append(Discard(worker.peer))


class Calls:
    """Admits calls to the queue, and answers them. The scheduler moves them between the queue and the workers."""

    def __init__(self, pool: PoolState, seats: int, name_of: Callable[[int | None], str]) -> None:
        self._name_of = name_of  # gives a resident's name, for traces
        self.has_traces = False  # False only if no open call is traced
        self._pool = pool
        self._outbox = pool.outbox
        self._most_single_calls = pool.limits.max_pending + seats
        self._single_calls = 0  # how many are open, not counting those that close pins
        self._last_caller = 0
        self._lone_calls = 0
        # Polling pays only for a lone caller. With more callers, it would take CPU time from the work on their calls.
        self.has_lone_caller = False
        self.open: set[OpenCall] = set()
        self.in_use: dict[int | None, int] = {}  # by resident: its number of open calls, unless that is 0
        self.paused: set[MapState] = set()  # the maps that have items set aside
        self.findings = Findings(pool)
        self.queue = Queue(self.findings)
        self.deadlines: Deadlines[OpenCall] = Deadlines()  # the `queue_timeout` of calls that may not have begun
        self.loans = Loans(pool)
        self.meters = Meters()

    # Waiting

    def admit(self, caller: Caller, request: m.Submit, refusal: m.Failure | None, now: float) -> Piece | None:
        """Opens a call, and returns a piece with all its items. A call that is refused fails, and gives None."""
        self._lone_calls = self._lone_calls + 1 if caller.peer == self._last_caller and not self.open else 0
        self._last_caller, self.has_lone_caller = caller.peer, self._lone_calls >= _LONE_AFTER
        resident, size, key = request.target.resident, len(request.items), request.key

        is_close = request.target.call_kind is m.CallKind.CLOSE
        if request.map_id is None:
            its_map = None
            if self._single_calls >= self._most_single_calls and request.target.call_kind not in _STEPS:
                refusal = refusal or m.overloaded(self._pool.limits.max_pending)
            self._single_calls += not is_close
        else:
            its_map = caller.maps[request.map_id]
            its_map.preludes += request.preludes

        pin = None
        if request.pin is not None:
            pin = caller.pins.get(request.pin)
            if pin is not None and (is_close or not pin.is_closed):
                pin.resident, pin.timeout = resident, request.timeout
                refusal = pin.lost or refusal
            else:
                pin = None
                refusal = _STREAM_LOST if request.target.call_kind is m.CallKind.NEXT else _UNPINNED

        is_split = False
        if key is not None:
            assert request.batching is not None
            if resident in self.findings.unbatchable:
                key = None
            elif key.rows > request.batching.max_batch:
                key, is_split = None, True

        weight = int(not is_close) if request.packed is None else request.packed.calls
        rank = 2 * request.priority - is_split
        call = OpenCall(caller, request, resident, its_map, pin, now, size, weight, is_split, rank, is_close)
        caller.calls[request.call] = call
        self.open.add(call)
        self.in_use[resident] = self.in_use.get(resident, 0) + 1
        if pin is not None:
            pin.calls[call] = None
        if its_map is not None:
            its_map.calls[call] = None
        self.has_traces = request.trace is not None or (self.has_traces and len(self.open) > 1)
        if request.queue_timeout is not None:
            self.deadlines.add(call, now + request.queue_timeout)

        if self._pool.failures:
            refusal = refusal or self._obstacle(call)
        if refusal is None:
            return Piece(call, 0, size, size, key)
        self.fail(call, 0, size, refusal)
        return None

    def requeue(self, piece: Piece) -> None:
        """Queues a piece again, unless its call has been cancelled or can no longer run."""
        if failure := self._obstacle(piece.call):
            self.fail(piece.call, piece.start, len(piece), failure)
        else:
            self.push(piece, next_in_line=True)

    def _obstacle(self, call: OpenCall) -> m.Failure | None:
        """Returns why the call can never run, or None if it can. A retired worker still serves its pins."""
        pin, pool = call.pin, self._pool
        if call.cancelled:
            return CANCELLED
        if pin is None or pin.worker is None:
            return pool.failures.get(call.resident) or pool.broken
        if pin.lost or call.is_close or call.resident in pin.worker.built:
            return pin.lost
        return pool.failures.get(call.resident)

    def follow_credit(self, its_map: MapState) -> None:
        """Sorts a map's waiting pieces again after its credit has changed: each is queued or set aside, in order."""
        pieces: list[Piece] = []
        for call in its_map.calls:
            pieces += call.queued + call.aside
            call.aside.clear()
            for piece in list(call.queued):
                self.queue.remove(piece)
        self.paused.discard(its_map)
        for piece in sorted(pieces, key=_position):
            self.push(piece)

    def awaiting_credit(self) -> list[OpenCall]:
        """Returns the calls that have items set aside."""
        return [call for its_map in self.paused for call in its_map.calls if call.aside]

    def push(self, piece: Piece, next_in_line: bool = False) -> None:
        """Queues a piece, or sets it aside if its map has no credit for it."""
        its_map = piece.call.map
        if its_map is None or its_map.credit > 0:
            self.queue.push(piece, next_in_line)
            return
        self.paused.add(its_map)
        if _position(piece) != its_map.awaited:
            piece.call.aside.append(piece)
            return
        if len(piece) > piece.limit:
            piece.call.aside.append(piece.cut_after(piece.limit))
        self.queue.push(piece, next_in_line)

    # Answers

    def reply(self, worker: Worker, flight: Flight, harvest: Harvest, now: float) -> None:
        """Answers the items that the harvest has outcomes for, and removes those items from the flight's pieces."""
        pieces, call, meters = flight.pieces, flight.call, self.meters
        if call.is_close:
            self._end_items(call, 1)
            pieces[0].start += 1
            return
        loan = flight.ticket if harvest.lends else None
        meter = meters.by_resident[call.resident]
        replies: dict[Caller, m.Reply] | dict[Caller, m.BatchReply]
        if len(pieces) == 1:
            first, seconds = call.request.first + pieces[0].start, now - harvest.claimed_at
            only = m.Reply(call.request.call, first, harvest.outcomes, seconds, worker.peer, loan, self.has_lone_caller)
            replies = {call.caller: only}
        else:
            replies = _batch_replies(pieces, harvest.outcomes, worker.peer, loan)
        for caller in replies:
            if not caller.gone:
                self._outbox.append(Send(caller.peer, replies[caller]))
        items_each = harvest.new * call.weight
        items = items_each * len(pieces)
        meter.calls += items
        worker.completed += items
        meters.completed += items
        for piece in pieces:
            meter.queue.add(harvest.claimed_at - piece.call.arrived, items_each)
            meters.latencies.append(now - piece.call.arrived)
            self._end_items(piece.call, harvest.new)
            piece.start += harvest.new
            piece.attempts = 0
        if loan is not None:
            self.loans.lend(worker, replies, loan)
        if call.map is not None:
            call.map.charge(len(harvest.outcomes) + harvest.lends)

    def tell_timings(self, worker: Worker, flight: Flight, report: m.Finished) -> None:
        """Sends a `Timing` for each call of a dispatch whose span is recorded. A map gets one for all its calls."""
        sends: dict[object, Send] = {}
        name, calls = None, report.runs * len(flight.pieces) * flight.call.weight
        for piece in flight.pieces:
            call, trace = piece.call, piece.call.request.trace
            if trace is not None and trace.is_recorded and not call.caller.gone:
                name = name or self._name_of(call.resident)
                seconds = flight.page.claimed_at() - call.arrived, report.copy_seconds, report.run_seconds
                timing = m.Timing(call.request.call, name, worker.index, worker.device, report.runs, calls, *seconds)
                sends.setdefault(call.map or call, Send(call.caller.peer, timing))
        self._outbox += sends.values()

    def fail(self, call: OpenCall, start: int, items: int, failure: m.Failure) -> None:
        """Fails items of a call that are in no queue and no flight."""
        if failure.kind != "too long" and not call.is_close:  # the items of a batch that is too long come again
            self.meters.count_failure(call.resident, failure.kind, items * call.weight)
        if not call.caller.gone and not call.is_close:
            if call.request.trace is not None:
                self._outbox.append(Send(call.caller.peer, m.Timing(call.request.call, self._name_of(call.resident))))
            failed = m.Failed(call.request.call, call.request.first + start, items, failure)
            self._outbox.append(Send(call.caller.peer, failed))
        self._end_items(call, items)

    def fail_waiting(self, call: OpenCall, failure: m.Failure) -> None:
        """Fails the call's items that are queued or set aside."""
        for piece in list(call.queued):
            self.queue.remove(piece)
            self.fail(call, piece.start, len(piece), failure)
        while call.aside:
            piece = call.aside.pop()
            self.fail(call, piece.start, len(piece), failure)

    def fail_stranded(self) -> None:
        """Fails every waiting item that no worker will run, now that a resident has failed or the pool is broken."""
        for call in list(self.open):
            if failure := self._obstacle(call):
                self.fail_waiting(call, failure)

    def _end_items(self, call: OpenCall, items: int) -> None:
        """Counts items as answered, and closes the call with its last item."""
        call.unfinished -= items
        if call.map is not None:
            call.map.answered += items
        if call.unfinished:
            return
        caller = call.caller
        self.open.remove(call)
        del caller.calls[call.request.call]
        if others := self.in_use.pop(call.resident) - 1:
            self.in_use[call.resident] = others
        if call.map is None:
            self._single_calls -= not call.is_close
        else:
            del call.map.calls[call]
        if call.request.queue_timeout is not None:
            self.deadlines.discard(call)
        if call.pin is not None:
            del call.pin.calls[call]
            self._end_if_over(call.pin, is_freed=call.is_close)
        if caller.gone and not caller.calls:
            self._outbox.append(Discard(caller.peer))

    # Pins

    def open_stream(self, opener: OpenCall, worker: Worker) -> None:
        """Pins a stream to the worker in which this call has returned a generator."""
        caller, key = opener.caller, opener.request.call
        pin = Pin(caller, key, is_stream=True, resident=opener.resident, timeout=opener.request.timeout)
        caller.pins[key] = pin
        pin.bind(worker)
        if caller.gone:
            self.close_pin(pin)

    def close_pin(self, pin: Pin) -> None:
        pin.is_closed = True
        self._end_if_over(pin, is_freed=False)

    def lose_pins(self, worker: Worker, cause: str) -> None:
        """Fails the waiting calls that are pinned to this worker, and all later calls of those pins."""
        lost = m.Failure("lost", f"the state that this call was pinned to is gone: {worker} {cause}")
        while worker.pins:
            pin = worker.pins.pop()
            pin.lost = lost
            for call in list(pin.calls):
                self.fail_waiting(call, lost)
        self.queue.forget(worker)

    def _end_if_over(self, pin: Pin, is_freed: bool) -> None:
        """Ends a closed pin that has no open call. If its worker keeps an object for it, a call frees that first."""
        if pin.calls or not pin.is_closed:
            return
        worker = None if pin.lost else pin.worker
        keeps_object = worker and (pin.is_stream or pin.version < worker.versions.get(pin.resident, 0))
        if keeps_object and not is_freed:
            target = m.Target(m.CallKind.CLOSE, pin.resident, "(closing)")
            number = ~pin.key  # below 0, so that no call of the caller's has it
            close = m.Submit(number, target, [m.pack(None)], [], pin.timeout, 0, pin=pin.key, priority=m.MOST_PRIORITY)
            if (piece := self.admit(pin.caller, close, None, 0.0)) is not None:
                self.push(piece)
            return
        del pin.caller.pins[pin.key]
        if worker:
            worker.pins.remove(pin)


def _position(piece: Piece) -> int:
    """Returns the position of a piece's first item in its map."""
    return piece.call.request.first + piece.start


def _batch_replies(pieces: list[Piece], outcomes: bytes, segment: int, loan: int | None) -> dict[Caller, m.BatchReply]:
    replies: dict[Caller, m.BatchReply] = {}
    for place, piece in enumerate(pieces):
        caller = piece.call.caller
        if (reply := replies.get(caller)) is None:
            reply = replies[caller] = m.BatchReply([], [], outcomes, segment, loan)
        reply.calls.append(piece.call.request.call)
        reply.places.append(place)
    return replies
