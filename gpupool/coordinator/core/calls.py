"""The calls that have not ended: where their items wait, and how each is answered.

- Every item is answered exactly once, by a reply or a `Failed`, and only when no worker can still read it.
- A large result stays in its worker's segment, on loan, until its callers have copied it and sent a `Release`.
- A map's caller cannot know the size of its results when it sends the items. So once a map has had `LOAN_SLICE` bytes
  since its caller last asked for more, its waiting items are set aside. The caller resumes as many as it has room for.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from operator import attrgetter

from gpupool.coordinator.core.batches import Findings
from gpupool.coordinator.core.queue import Deadlines, FairQueue, PinQueue
from gpupool.coordinator.core.state import (
    Caller,
    Command,
    Discard,
    Flight,
    MapState,
    OpenCall,
    Piece,
    Pin,
    Send,
    Worker,
    rank_of,
)
from gpupool.coordinator.core.stats import Meters
from gpupool.protocol import messages as m
from gpupool.protocol.journal import Harvest

_LONE_AFTER = 8  # calls in a row, each from the same caller and with no other open
CANCELLED = m.Failure("cancelled", "the call was cancelled before it started")
_UNPINNED = m.Failure("invalid", "this pinned handle's `with` block has ended")
_STREAM_LOST = m.Failure("lost", "the worker that held this stream died as it opened it")


class Loans:
    """The slots of workers' segments that callers may still read, so that each is reused exactly on time."""

    def __init__(self, outbox: list[Command]) -> None:
        self._outbox = outbox
        self._lenders: dict[int, dict[int, int]] = {}  # by caller and loan: the worker that lent
        self._lent: Counter[int] = Counter()  # by worker: its loans that are still out
        self._readers: Counter[int] = Counter()  # by loan: the callers that have yet to release it
        self._dead_lenders: set[int] = set()
        self.untold: dict[int, list[int]] = {}  # by worker: the released loans that it has yet to hear of

    def lend(self, worker: Worker, callers: Collection[Caller], loan: int) -> None:
        self._lent[worker.peer] += 1
        self._readers[loan] = len(callers)
        for caller in callers:
            self._lenders.setdefault(caller.peer, {})[loan] = worker.peer
            if caller.gone:
                self.caller_gone(caller)

    def release(self, caller: Caller, loans: Iterable[int]) -> None:
        for loan in loans:
            lender = self._lenders.get(caller.peer, {}).pop(loan, None)
            if lender is None:
                continue
            self._readers[loan] -= 1
            if not self._readers[loan]:
                del self._readers[loan]
                self._lent[lender] -= 1
                if lender not in self._dead_lenders:
                    self.untold.setdefault(lender, []).append(loan)
                elif not self._lent[lender]:
                    self._discard(lender)

    def tell_lenders(self) -> None:
        while self.untold:
            lender, loans = self.untold.popitem()
            self._outbox.append(Send(lender, m.Release(loans)))

    def caller_gone(self, caller: Caller) -> None:
        self.release(caller, list(self._lenders.get(caller.peer, ())))
        self._lenders.pop(caller.peer, None)

    def worker_gone(self, worker: Worker) -> None:
        """A worker's segment outlives it until its last reply has been read."""
        self._dead_lenders.add(worker.peer)
        self.untold.pop(worker.peer, None)
        if not self._lent[worker.peer]:
            self._discard(worker.peer)

    def _discard(self, lender: int) -> None:
        self._dead_lenders.remove(lender)
        del self._lent[lender]
        self._outbox.append(Discard(lender))


class Calls:
    """Admits calls to the queues, and answers them. The scheduler moves them between the queues and the workers."""

    def __init__(
        self,
        seats: int,
        max_pending: int,
        findings: Findings,
        failures: Mapping[int | None, m.Failure],
        outbox: list[Command],
    ) -> None:
        self._failures = failures  # as in `Residents`
        self._max_pending = max_pending
        self._most_single_calls = max_pending + seats
        self._outbox = outbox
        self._single_calls = 0  # that are open
        self._last_caller = 0
        self._lone_calls = 0
        # Only then is polling worthwhile. With more calls, it would take time from the work on them.
        self.has_lone_caller = False
        self.open: set[OpenCall] = set()
        self.findings = findings
        self.queue = FairQueue(findings)
        self.pinned = PinQueue()
        self.deadlines = Deadlines()
        self.loans = Loans(outbox)
        self.meters = Meters()

    # Waiting

    def submit(self, caller: Caller, request: m.Submit, refusal: m.Failure | None, now: float) -> None:
        """Queues a new call, or fails it with `refusal` or with a reason of its own."""
        self._lone_calls = self._lone_calls + 1 if caller.peer == self._last_caller and not self.open else 0
        self._last_caller, self.has_lone_caller = caller.peer, self._lone_calls >= _LONE_AFTER
        resident, size, key = request.target.resident, len(request.items), request.key

        if request.map_id is None:
            its_map = None
            if self._single_calls >= self._most_single_calls:
                refusal = refusal or m.overloaded(self._max_pending)
            self._single_calls += 1
        else:
            its_map = caller.maps[request.map_id]
            its_map.preludes += request.preludes

        pin = None
        if request.pin is not None:
            if pin := caller.pins.get(request.pin):
                pin.holds, pin.resident, refusal = pin.holds + 1, resident, pin.lost or refusal
            else:
                refusal = _STREAM_LOST if request.target.call_kind is m.CallKind.NEXT else _UNPINNED

        is_split = False
        if key is not None:
            assert request.batching is not None
            if resident in self.findings.unbatchable:
                key = None
            elif key.rows > request.batching.max_batch:
                key, is_split = None, True

        weight = 1 if request.packed is None else request.packed.calls
        rank = rank_of(request.priority, is_split)
        call = OpenCall(caller, request, resident, its_map, pin, now, size, weight, is_split, rank)
        caller.calls[request.call] = call
        self.open.add(call)
        if its_map is not None:
            its_map.calls[call] = None
        if request.queue_timeout is not None:
            self.deadlines.add(call, request.queue_timeout)

        if self._failures:
            refusal = refusal or self.failure_of(resident, pin)
        if refusal is not None:
            self.fail(call, 0, size, refusal)
        elif pin is not None:
            self.pinned.push(Piece(call, 0, size, size))
        else:
            self.queue.push(Piece(call, 0, size, size, key))
        if its_map is not None:
            its_map.lent = 0
            if its_map.has_aside:  # the new items must not overtake those
                self.set_aside(its_map)

    def requeue(self, piece: Piece, next_in_line: bool = True) -> None:
        """Queues a piece again, unless its call has been cancelled, or has lost its pin or resident meanwhile."""
        call = piece.call
        if call.cancelled:
            self.fail(call, piece.start, len(piece), CANCELLED)
        elif call.pin is not None and call.pin.lost:
            self.fail(call, piece.start, len(piece), call.pin.lost)
        elif failure := self.failure_of(call.resident, call.pin):
            self.fail(call, piece.start, len(piece), failure)
        else:
            self._queue_of(call).push(piece, next_in_line)

    def failure_of(self, resident: int | None, pin: Pin | None) -> m.Failure | None:
        """Returns why a resident has failed, if it has. A retired worker may still have it, for its pins."""
        is_served = pin is not None and pin.worker is not None and resident in pin.worker.built
        return None if is_served else self._failures.get(resident)

    def set_aside(self, its_map: MapState) -> None:
        """Takes a map's items out of the queue, and tells its caller."""
        pieces = [piece for call in its_map.calls for piece in call.queued]
        for piece in pieces:
            self._queue_of(piece.call).remove(piece)
            piece.call.aside.append(piece)
        if pieces:
            its_map.has_aside, call = True, pieces[0].call
            assert call.request.map_id is not None
            self._outbox.append(Send(call.caller.peer, m.SetAside(call.request.map_id, sum(map(len, pieces)))))

    def resume(self, its_map: MapState, request: m.Resume) -> None:
        its_map.lent, wanted = 0, request.items
        for piece in [piece for call in its_map.calls for piece in sorted(call.aside, key=attrgetter("start"))]:
            if not wanted:
                break
            piece.call.aside.remove(piece)
            if len(piece) > wanted:
                piece.call.aside.append(piece.cut_after(wanted))
            wanted -= len(piece)
            piece.limit = min(piece.limit, request.at_once)
            self.requeue(piece, next_in_line=False)
        its_map.has_aside = any(call.aside for call in its_map.calls)

    def _queue_of(self, call: OpenCall) -> FairQueue | PinQueue:
        return self.queue if call.pin is None else self.pinned

    # Answers

    def reply(self, worker: Worker, flight: Flight, harvest: Harvest, now: float) -> None:
        """Answers the items that the harvest has outcomes for. The flight's pieces then hold the rest."""
        pieces, call, meters = flight.pieces, flight.call, self.meters
        loan = flight.ticket if harvest.lends else None
        meter = meters.by_resident[call.resident]
        replies: dict[Caller, m.Reply] | dict[Caller, m.BatchReply]
        if len(pieces) == 1:
            first, seconds = call.request.first + pieces[0].start, now - harvest.claimed_at
            replies = {call.caller: m.Reply(call.request.call, first, harvest.outcomes, seconds, worker.peer, loan)}
            items = harvest.new * call.weight
            meter.queue.add(harvest.claimed_at - call.arrived, items)
        else:
            replies = _batch_replies(pieces, harvest.outcomes, worker.peer, loan)
            items = len(pieces)
            meter.queue.add_since([piece.call.arrived for piece in pieces], harvest.claimed_at)
        for caller in replies:
            if not caller.gone:
                self._outbox.append(Send(caller.peer, replies[caller]))
        meter.calls += items
        worker.completed += items
        meters.completed += items
        for piece in pieces:
            meters.latencies.append(now - piece.call.arrived)
            self._end_items(piece.call, harvest.new)
            piece.start += harvest.new
            piece.attempts = 0
        if loan is not None:
            self.loans.lend(worker, replies, loan)
            if call.map is not None:
                call.map.lent += harvest.lends

    def fail(self, call: OpenCall, start: int, items: int, failure: m.Failure) -> None:
        """Fails items of a call that are in no queue and no flight."""
        will_be_sent_again = call.request.packed is not None and failure.kind in (*m.HALVED_AFTER, "too long")
        if not will_be_sent_again:
            self.meters.count_failure(call.resident, failure.kind, items * call.weight)
        if not call.caller.gone:
            failed = m.Failed(call.request.call, call.request.first + start, items, failure)
            self._outbox.append(Send(call.caller.peer, failed))
        self._end_items(call, items)

    def fail_waiting(self, call: OpenCall, failure: m.Failure) -> None:
        """Fails the call's items that are queued or set aside."""
        for piece in list(call.queued):
            self._queue_of(call).remove(piece)
            self.fail(call, piece.start, len(piece), failure)
        while call.aside:
            piece = call.aside.pop()
            self.fail(call, piece.start, len(piece), failure)

    def fail_unplaced(self, failure: m.Failure) -> None:
        """Fails every waiting item that is not pinned to a worker, when the pool can start no more workers."""
        for call in list(self.open):
            if call.pin is None or call.pin.worker is None:
                self.fail_waiting(call, failure)

    def fail_stranded(self) -> None:
        """Fails every waiting item whose resident has failed."""
        for call in list(self.open):
            if failure := self.failure_of(call.resident, call.pin):
                self.fail_waiting(call, failure)

    def _end_items(self, call: OpenCall, items: int) -> None:
        call.unfinished -= items
        if call.unfinished:
            return
        caller = call.caller
        self.open.remove(call)
        del caller.calls[call.request.call]
        if call.map is None:
            self._single_calls -= 1
        else:
            del call.map.calls[call]
        if call.request.queue_timeout is not None:
            self.deadlines.discard(call)
        if call.pin is not None:
            self.let_go(call.pin)
        if caller.gone and not caller.calls:
            self._outbox.append(Discard(caller.peer))

    # Pins

    def lose_pins(self, worker: Worker, cause: str) -> None:
        """Fails the calls that are pinned to this worker, and all that its pins get from now on."""
        lost = m.Failure("lost", f"the state that this call was pinned to is gone: {worker} {cause}")
        while worker.pins:
            worker.pins.pop().lost = lost
        while worker.reserved:
            self.fail_waiting(next(iter(worker.reserved)).call, lost)

    def let_go(self, pin: Pin) -> None:
        """Gives up one hold on a pin. After the last, its worker frees what it kept for the pin."""
        pin.holds -= 1
        if not pin.holds and pin.worker is not None and not pin.lost:
            pin.worker.pins.remove(pin)
            if pin.is_stream:
                self._outbox.append(Send(pin.worker.peer, m.DropStream(pin.caller.peer, pin.key)))
            elif pin.has_old_version:
                self._outbox.append(Send(pin.worker.peer, m.DropPin(pin.caller.peer, pin.key)))


def _batch_replies(pieces: list[Piece], outcomes: bytes, segment: int, loan: int | None) -> dict[Caller, m.BatchReply]:
    replies: dict[Caller, m.BatchReply] = {}
    for place, piece in enumerate(pieces):
        if (reply := replies.get(caller := piece.call.caller)) is None:
            reply = replies[caller] = m.BatchReply([], [], outcomes, segment, loan)
        reply.calls.append(piece.call.request.call)
        reply.places.append(place)
    return replies
