"""The calls that have not ended: where their items wait, and how each is answered. It does no I/O.

Every item is answered exactly once, by a `Reply` or a `Failed`, and only when no worker can still read it.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterable
from operator import attrgetter

from gpupool.coordinator.core.queue import Deadlines, FairQueue, Pins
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
from gpupool.coordinator.core.stats import Meter
from gpupool.protocol.journal import Harvest
from gpupool.protocol.messages import (
    HALVED_AFTER,
    LOAN_SLICE,
    BatchReply,
    CallKind,
    DropPin,
    DropStream,
    Failed,
    Failure,
    Limits,
    Release,
    Reply,
    Resume,
    SetAside,
    Submit,
    overloaded,
)

_LONE_AFTER = 8
CANCELLED = Failure("cancelled", "the call was cancelled before it started")
_UNPINNED = Failure("invalid", "this pinned handle's `with` block has ended")
_STREAM_LOST = Failure("lost", "the worker that held this stream died as it opened it")


class Loans:
    """The slots of workers' segments that callers may still read, so that each is reused exactly on time."""

    def __init__(self, outbox: list[Command]) -> None:
        self._outbox = outbox
        self._loans: dict[int, dict[int, int]] = {}  # caller -> loan -> the worker that lent
        self._lent: Counter[int] = Counter()
        self._readers: Counter[int] = Counter()  # by loan: a batch's is shared by its callers
        self._dead_lenders: set[int] = set()
        self.untold: dict[int, list[int]] = {}  # released loans, by the worker that has yet to hear

    def lend(self, worker: Worker, callers: Collection[Caller], loan: int) -> None:
        self._lent[worker.peer] += 1
        self._readers[loan] = len(callers)
        for caller in callers:
            self._loans.setdefault(caller.peer, {})[loan] = worker.peer
            if caller.gone:
                self.caller_gone(caller)

    def release(self, caller: Caller, loans: Iterable[int]) -> None:
        for loan in loans:
            lender = self._loans.get(caller.peer, {}).pop(loan, None)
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
        self.deadlines = Deadlines()
        self.loans = Loans(outbox)
        self.unbatchable: set[int | None] = set()  # residents that have failed a worker's check
        self.latencies: deque[float] = deque(maxlen=1000)
        self.meters: defaultdict[int | None, Meter] = defaultdict(Meter)  # by resident
        self.completed = 0
        self.failed = 0

    @property
    def has_lone_caller(self) -> bool:
        """Only then is polling worthwhile. With more calls, it would take time from the work on them."""
        return self._lone_calls >= _LONE_AFTER

    def submit(self, caller: Caller, request: Submit, refusal: Failure | None, now: float) -> None:
        is_lone = caller.peer == self._last_caller and not self.open
        self._last_caller, self._lone_calls = caller.peer, (self._lone_calls + 1) * is_lone
        its_map = None if request.map_id is None else caller.maps[request.map_id]
        if its_map is not None:
            its_map.preludes += request.preludes
        elif refusal is None and self._single_calls >= self._most_single_calls:
            refusal = overloaded(self._limits.max_pending)
        pin = None if request.pin is None else caller.pins.get(request.pin)
        if pin is not None:
            pin.holds, pin.resident = pin.holds + 1, request.target.resident
            refusal = pin.lost or refusal
        elif request.pin is not None:
            refusal = _STREAM_LOST if request.target.call_kind is CallKind.NEXT else _UNPINNED
        size, key = len(request.items), request.key
        rank = rank_of(request.priority)
        if key is not None:
            assert request.batching is not None
            if request.target.resident in self.unbatchable:
                key = None
            elif key.rows > request.batching.max_batch:
                key, rank = None, rank_of(request.priority, is_split=True)
        call = caller.calls[request.call] = OpenCall(caller, request, its_map, pin, now, size, rank, [])
        self.open.add(call)
        if its_map is None:
            self._single_calls += 1
        else:
            its_map.calls[call] = None
        if request.queue_timeout is not None:
            self.deadlines.add(call, request.queue_timeout)
        if refusal is not None:
            self.fail(call, 0, size, refusal)
        elif pin is not None:
            self.pins.push(Piece(call, 0, size, size))
        else:
            self.queue.push(Piece(call, 0, size, size, key))

    def requeue(self, piece: Piece, next_in_line: bool = True) -> None:
        call = piece.call
        if failure := CANCELLED if call.cancelled else call.pin and call.pin.lost:
            self.fail(call, piece.start, len(piece), failure)
        else:
            self._queue_of(call).push(piece, next_in_line)

    def set_aside(self, piece: Piece) -> None:
        self._queue_of(piece.call).remove(piece)
        piece.call.aside.append(piece)

    def reply(self, worker: Worker, flight: Flight, harvest: Harvest, now: float) -> None:
        """Answers the items that the harvest has outcomes for. The flight's pieces then hold the rest."""
        loan = flight.ticket if harvest.lends else None
        meter = self.meters[flight.pieces[0].call.request.target.resident]
        if len(flight.pieces) == 1:
            (piece,) = flight.pieces
            call, items, callers = piece.call, harvest.new * piece.call.weight, [piece.call.caller]
            first, seconds = call.request.first + piece.start, now - harvest.claimed_at
            self._tell(call.caller, Reply(call.request.call, first, harvest.outcomes, seconds, worker.peer, loan))
            meter.queue.add(harvest.claimed_at - call.arrived, items)
        else:
            replies: dict[Caller, BatchReply] = {}
            for place, piece in enumerate(flight.pieces):
                if (reply := replies.get(caller := piece.call.caller)) is None:
                    reply = replies[caller] = BatchReply([], [], harvest.outcomes, worker.peer, loan)
                    self._tell(caller, reply)
                reply.calls.append(piece.call.request.call)
                reply.places.append(place)
            items, callers = len(flight.pieces), list(replies)
            meter.queue.add_since([piece.call.arrived for piece in flight.pieces], harvest.claimed_at)
        meter.calls += items
        worker.completed += items
        self.completed += items
        for piece in flight.pieces:
            self.latencies.append(now - piece.call.arrived)
            self._end_items(piece.call, harvest.new)
            piece.start += harvest.new
            piece.attempts = 0
        if loan is not None:
            self.loans.lend(worker, callers, loan)
            if (its_map := flight.pieces[0].call.map) is not None:
                its_map.lent += harvest.lends

    def fail(self, call: OpenCall, start: int, items: int, failure: Failure) -> None:
        if call.request.packed is None or failure.kind not in (*HALVED_AFTER, "too long"):
            self.count_failure(call.request.target.resident, failure.kind, items * call.weight)
        self._tell(call.caller, Failed(call.request.call, call.request.first + start, items, failure))
        self._end_items(call, items)

    def count_failure(self, resident: int | None, kind: str, items: int) -> None:
        self.failed += items
        self.meters[resident].calls += items
        self.meters[resident].errors[kind] += items

    def fail_queued(self, call: OpenCall, failure: Failure) -> None:
        for piece in list(call.queued):
            self._queue_of(call).remove(piece)
            self.fail(call, piece.start, len(piece), failure)
        while call.aside:
            piece = call.aside.pop()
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
            elif pin.has_old_version:
                self._outbox.append(Send(pin.worker.peer, DropPin(pin.caller.peer, pin.key)))

    def _queue_of(self, call: OpenCall) -> FairQueue | Pins:
        return self.queue if call.pin is None else self.pins

    def _tell(self, caller: Caller, answer: Reply | BatchReply | Failed) -> None:
        if not caller.gone:
            self._outbox.append(Send(caller.peer, answer))

    def _end_items(self, call: OpenCall, items: int) -> None:
        caller = call.caller
        call.unfinished -= items
        if not call.unfinished:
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


class Overflow:
    """Keeps a map's large results from outrunning its caller, who cannot know their size when it sends the items.

    Once a map has had `LOAN_SLICE` bytes of results since its caller last asked for more, its waiting items are set
    aside. The caller is told, and resumes as many as it has room for, earliest first.
    """

    def __init__(self, calls: Calls, outbox: list[Command]) -> None:
        self._calls = calls
        self._outbox = outbox

    def after_results(self, its_map: MapState) -> None:
        if its_map.lent > LOAN_SLICE:
            self._set_aside(its_map)

    def after_submit(self, its_map: MapState) -> None:
        its_map.lent = 0
        if its_map.has_aside:  # the new items must not overtake those
            self._set_aside(its_map)

    def resume(self, its_map: MapState, request: Resume) -> None:
        its_map.lent, wanted = 0, request.items
        for piece in [piece for call in its_map.calls for piece in sorted(call.aside, key=attrgetter("start"))]:
            if not wanted:
                return
            call = piece.call
            call.aside.remove(piece)
            if len(piece) > wanted:
                call.aside.append(Piece(call, piece.start + wanted, piece.stop, piece.limit))
                piece.stop = piece.start + wanted
            wanted -= len(piece)
            piece.limit = min(piece.limit, request.at_once)
            self._calls.requeue(piece, next_in_line=False)
        its_map.has_aside = any(call.aside for call in its_map.calls)

    def refuse(self, is_usable: Callable[[int], bool], failure: Failure) -> None:
        """Fails what is aside for a resident that is being unloaded, which must not wait for a map's reader."""
        for call in [call for call in self._calls.open if call.aside]:
            if (resident := call.request.target.resident) is not None and not is_usable(resident):
                self._calls.fail_queued(call, failure)

    def _set_aside(self, its_map: MapState) -> None:
        pieces = [piece for call in its_map.calls for piece in call.queued]
        for piece in pieces:
            self._calls.set_aside(piece)
        if pieces:
            its_map.has_aside, call = True, pieces[0].call
            assert call.request.map_id is not None
            self._outbox.append(Send(call.caller.peer, SetAside(call.request.map_id, sum(map(len, pieces)))))
