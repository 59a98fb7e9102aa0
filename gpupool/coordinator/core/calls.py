"""The calls that have not ended: where their items wait, and how each is answered. It does no I/O.

Every item is answered exactly once, by a `Reply` or a `Failed`, and only when no worker can still read it.
"""

from collections import Counter, deque
from collections.abc import Iterable

from gpupool.coordinator.core.queue import FairQueue, Pins
from gpupool.coordinator.core.state import Caller, Command, Discard, OpenCall, Piece, Pin, Send, Worker
from gpupool.protocol.messages import CallKind, DropStream, Failed, Failure, Limits, Release, Reply, Submit, overloaded

_LONE_AFTER = 8
CANCELLED = Failure("cancelled", "the call was cancelled before it started")
_UNPINNED = Failure("invalid", "this pinned handle's `with` block has ended")
_STREAM_LOST = Failure("lost", "the worker that held this stream died as it opened it")


class Loans:
    def __init__(self, outbox: list[Command]) -> None:
        self._outbox = outbox
        self._loans: dict[int, dict[int, int]] = {}  # caller -> loan -> the worker that lent
        self._lent: Counter[int] = Counter()
        self._dead_lenders: set[int] = set()
        self.untold: dict[int, list[int]] = {}  # released loans, by the worker that has yet to hear

    def lend(self, worker: Worker, caller: Caller, loan: int) -> None:
        self._loans.setdefault(caller.peer, {})[loan] = worker.peer
        self._lent[worker.peer] += 1
        if caller.gone:
            self.caller_gone(caller)

    def release(self, caller: Caller, loans: Iterable[int]) -> None:
        for loan in loans:
            lender = self._loans.get(caller.peer, {}).pop(loan, None)
            if lender is not None:
                self._lent[lender] -= 1
                if lender not in self._dead_lenders:
                    self.untold.setdefault(lender, []).append(loan)
                elif not self._lent[lender]:
                    self._discard(lender)

    def tell_lenders(self) -> None:
        while self.untold:
            lender, loans = self.untold.popitem()
            self._outbox.append(Send(lender, Release(loans)))

    def caller_gone(self, caller: Caller) -> None:
        self.release(caller, list(self._loans.get(caller.peer, ())))
        self._loans.pop(caller.peer, None)

    def worker_gone(self, worker: Worker) -> None:
        """Its segment outlives it until its last reply has been read."""
        self._dead_lenders.add(worker.peer)
        self.untold.pop(worker.peer, None)
        if not self._lent[worker.peer]:
            self._discard(worker.peer)

    def _discard(self, lender: int) -> None:
        self._dead_lenders.remove(lender)
        del self._lent[lender]
        self._outbox.append(Discard(lender))


class Calls:
    def __init__(self, seats: int, limits: Limits, outbox: list[Command]) -> None:
        self._most_single_calls = limits.max_pending + seats
        self._limits = limits
        self._outbox = outbox
        self._single_calls = 0
        self._last_caller = 0
        self._lone_calls = 0  # in a row: each from the same caller, and with no other open
        self.open: set[OpenCall] = set()
        self.queue = FairQueue()
        self.pins = Pins()
        self.loans = Loans(outbox)
        self.unbatchable: set[int | None] = set()  # residents that have failed a worker's check
        self.latencies: deque[float] = deque(maxlen=1000)
        self.completed = 0
        self.failed = 0

    @property
    def has_lone_caller(self) -> bool:
        """Only then is polling worthwhile. With more calls, it would take time from the work on them."""
        return self._lone_calls >= _LONE_AFTER

    def submit(self, caller: Caller, request: Submit, refusal: Failure | None, now: float) -> None:
        is_lone = caller.peer == self._last_caller and not self.open
        self._last_caller, self._lone_calls = caller.peer, (self._lone_calls + 1) * is_lone
        if request.released:
            self.loans.release(caller, request.released)
        its_map = None if request.map_id is None else caller.maps[request.map_id]
        if its_map is not None:
            its_map.preludes += request.preludes
        elif refusal is None and self._single_calls >= self._most_single_calls:
            refusal = overloaded(self._limits.max_pending)
        pin = None if request.pin is None else caller.pins.get(request.pin)
        if pin is not None:
            pin.holds += 1
            refusal = pin.lost or refusal
        elif request.pin is not None:
            refusal = _STREAM_LOST if request.target.call_kind is CallKind.NEXT else _UNPINNED
        size = len(request.items)
        call = caller.calls[request.call] = OpenCall(caller, request, its_map, pin, now, size)
        self.open.add(call)
        self._single_calls += its_map is None
        if refusal is not None:
            self.fail(call, 0, size, refusal)
        elif request.batching is None or pin is not None:
            self._queue_of(call).push(Piece(call, 0, size, size))
        else:
            merges = request.target.resident not in self.unbatchable
            for position, trait in enumerate(request.traits):
                self.queue.push(Piece(call, position, position + 1, 1, trait if merges else None))

    def requeue(self, piece: Piece) -> None:
        call = piece.call
        if failure := CANCELLED if call.cancelled else call.pin and call.pin.lost:
            self.fail(call, piece.start, len(piece), failure)
        else:
            self._queue_of(call).push(piece, next_in_line=True)

    def reply(self, worker: Worker, piece: Piece, reply: Reply, items: int, now: float) -> None:
        """For the first `items` of the piece, which then holds the rest."""
        call = piece.call
        worker.completed += items
        self.completed += items
        self.latencies.append(now - call.arrived)
        self._answer(call, reply, items)
        if reply.loan is not None:
            self.loans.lend(worker, call.caller, reply.loan)
        piece.start += items
        piece.attempts = 0

    def fail(self, call: OpenCall, start: int, items: int, failure: Failure) -> None:
        self.failed += items
        self._answer(call, Failed(call.request.call, call.request.first + start, items, failure), items)

    def fail_queued(self, call: OpenCall, failure: Failure) -> None:
        for piece in list(call.queued):
            self._queue_of(call).remove(piece)
            self.fail(call, piece.start, len(piece), failure)

    def fail_unplaced(self, failure: Failure) -> None:
        """All that is waiting for any worker, when there will be none."""
        for call in list(self.open):
            if call.pin is None or call.pin.worker is None:
                self.fail_queued(call, failure)

    def lose_pins(self, worker: Worker, cause: str) -> None:
        lost = Failure("lost", f"the state that this call was pinned to is gone: {worker} {cause}")
        while worker.pins:
            worker.pins.pop().lost = lost
        while worker.reserved:
            self.fail_queued(next(iter(worker.reserved)).call, lost)

    def let_go(self, pin: Pin) -> None:
        pin.holds -= 1
        if not pin.holds and pin.worker is not None and not pin.lost:
            pin.worker.pins.remove(pin)
            if pin.is_stream:
                self._outbox.append(Send(pin.worker.peer, DropStream(pin.caller.peer, pin.key)))

    def _queue_of(self, call: OpenCall) -> FairQueue | Pins:
        return self.queue if call.pin is None else self.pins

    def _answer(self, call: OpenCall, answer: Reply | Failed, items: int) -> None:
        caller = call.caller
        if not caller.gone:
            self._outbox.append(Send(caller.peer, answer))
        call.unfinished -= items
        if not call.unfinished:
            self.open.remove(call)
            del caller.calls[call.request.call]
            self._single_calls -= call.map is None
            if call.pin is not None:
                self.let_go(call.pin)
            if caller.gone and not caller.calls:
                self._outbox.append(Discard(caller.peer))
