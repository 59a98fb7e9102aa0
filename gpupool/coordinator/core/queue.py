"""Where items wait, and which goes next.

Every waiting piece is in a line: that of its pin, of its map, or of its caller's single calls. A lane has the lines of
one rank that the same workers may serve: all of them, or the one that the lines are pinned to.

- A worker serves the lane of the highest rank, and of two equals the one whose last turn is longer ago.
- A lane that has been passed over for long is owed a turn, so nothing starves.
- Within a lane, residents take turns. So do each resident's callers, and each caller's lines. A worker may leave a
  resident to others, as freed.py says, and that one keeps its place.
- While a lane is being passed over, its batches are kept short.
- A pin has one piece at a time in a lane or a flight, and its others wait behind that. So it keeps its order, whether
  that piece is merged with other pins', taken back or run again.

Nothing here takes longer for the number of calls, maps or pins that wait.
"""

import math
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from heapq import heapify, heappop, heappush
from itertools import count, islice, takewhile
from typing import Any, Generic, TypeVar

from msgspec import Struct, field

from gpupool.coordinator.core.batches import Batches, Findings
from gpupool.coordinator.core.state import SERVES_PINS, SERVING, OpenCall, Piece, Pin, Worker

T = TypeVar("T")

# A lane is owed a turn once this many dispatches of higher ranks have passed it, and they have taken this many times
# as long as its own last dispatch.
_MOST_PASSES = 4
_LEAST_PATIENCE = 0.1  # seconds
# How many seconds batches stay short: after a higher rank has had to overtake, and after it has only gone first.
_SHORT_AFTER_OVERTAKING, _SHORT_AFTER_ANY = 10.0, 0.5


class Deadlines(Generic[T]):
    """Things that are each due at some time, unless they are discarded first."""

    def __init__(self) -> None:
        self.pending: dict[T, list[Any]] = {}  # each one's entry in the heap
        self._heap: list[list[Any]] = []  # of [time, serial number, thing]; a discarded thing leaves None there
        self._serials = count()

    def add(self, thing: T, due: float) -> None:
        entry = self.pending[thing] = [due, next(self._serials), thing]
        heappush(self._heap, entry)

    def discard(self, thing: T) -> None:
        if entry := self.pending.pop(thing, None):
            entry[2] = None
            if len(self._heap) > 2 * len(self.pending):
                self._heap = list(self.pending.values())
                heapify(self._heap)

    def next_due(self) -> float:
        while self._heap and self._heap[0][2] is None:
            heappop(self._heap)
        return self._heap[0][0] if self._heap else math.inf

    def take_first(self) -> T:
        """Removes the thing whose time `next_due` has just given."""
        thing: T = heappop(self._heap)[2]
        del self.pending[thing]
        return thing


class Lane(Struct, eq=False):
    """The lines of one rank that the same workers may serve."""

    worker: Worker | None  # the one that they are pinned to
    rank: int
    # `turns[resident][caller][line]` holds pieces. Each of the four dicts is in the order of its turns, and no inner
    # one is ever left empty.
    turns: OrderedDict[Any, Any] = field(default_factory=OrderedDict)
    last_turn: int = 0  # the queue numbers its turns from 1
    passes: int = 0  # dispatches of higher ranks since its last turn, while it had work waiting
    passed_seconds: float = 0.0  # the time that those took
    patience: float = _LEAST_PATIENCE  # the `passed_seconds` from which it can be owed a turn
    is_owed: bool = False  # it goes ahead of higher ranks
    overtaken_at: float = -math.inf
    skipped: int = 0  # residents at its head that the worker for which it was last chosen leaves to others

    def first(self) -> Piece:
        callers = next(islice(self.turns.values(), self.skipped, None))
        lines = next(iter(callers.values()))
        line: OrderedDict[Piece, None] = next(iter(lines.values()))
        return next(iter(line))

    def move(self, call: OpenCall, to_back: bool) -> None:
        """Moves the call's resident, caller and line to the back of the lane's order, or to its front."""
        turns = self.turns
        for step in (call.resident, call.caller, call.pin or call.map):
            turns.move_to_end(step, last=to_back)
            turns = turns[step]


class Queue:
    """All the pieces that wait for a worker."""

    def __init__(self, findings: Findings) -> None:
        self.size = 0  # pieces, whether or not they may go now
        self.ready: dict[Lane, None] = {}  # the lanes that have any that may
        self.held: Deadlines[Piece] = Deadlines()  # these wait out a `max_wait`: they can join a batch, not start one
        self.unplaced: dict[Pin, None] = {}  # the pins that have had a call, and have no worker yet
        self.went_at: dict[int, float] = {}  # by rank: when a call was last dispatched
        self.batches = Batches(findings)
        self._lanes: dict[tuple[Worker | None, int], Lane] = {}  # by worker and rank
        self._turns = 0

    # Coming and going

    def push(self, piece: Piece, next_in_line: bool = False) -> None:
        """`next_in_line` is for work that has had its turn and came back."""
        piece.call.queued.append(piece)
        self.size += 1
        if (pin := piece.call.pin) is None:
            self._admit(piece, next_in_line)
            return
        pin.waiting[piece] = next_in_line
        pin.waiting.move_to_end(piece, last=not next_in_line)
        if pin.worker is None:
            self.unplaced[pin] = None
        elif pin.current is None:
            self.advance(pin)

    def advance(self, pin: Pin) -> None:
        """Moves a pin's next piece into its lane. The pin must have no other piece in a lane or a flight."""
        pin.current = None
        if pin.waiting:
            pin.current, next_in_line = pin.waiting.popitem(last=False)
            self._admit(pin.current, next_in_line)

    def place_pins(self, serving: list[Worker]) -> None:
        """Gives each new pin to the least loaded of these workers, preferring those that have its session loaded."""
        for pin in self.unplaced:
            if pin.waiting:
                pin.bind(min([each for each in serving if pin.resident not in each.freed] or serving, key=_load))
                self.advance(pin)
        self.unplaced.clear()

    def release_held(self, now: float) -> None:
        while self.held.next_due() <= now:
            piece = self.held.take_first()
            del piece.group.held[piece]
            self._line_up(piece, next_in_line=False)

    def remove(self, piece: Piece) -> None:
        pin = piece.call.pin
        if pin is not None and piece is not pin.current:
            del pin.waiting[piece]
        elif piece.key is not None:
            self.batches.remove(piece)
        self._leave([piece])
        if pin is not None and piece is pin.current:
            self.advance(pin)

    def forget(self, worker: Worker) -> None:
        self._lanes = {key: lane for key, lane in self._lanes.items() if lane.worker is not worker}

    # Turns

    def next_lane(self, worker: Worker, shuns: Callable[[Worker, int | None], bool]) -> Lane | None:
        """Returns the lane that the worker should serve next, if it may serve any."""
        best, best_claim = None, None
        for lane in self.ready:
            if (lane.worker is None and worker.state is SERVING) or (
                lane.worker is worker and worker.state in SERVES_PINS
            ):
                may_skip = worker.freed and lane.worker is None
                lane.skipped = len([*takewhile(partial(shuns, worker), lane.turns)]) if may_skip else 0
                claim = lane.passes if lane.is_owed else 0, lane.rank, -lane.last_turn
                if lane.skipped < len(lane.turns) and (best_claim is None or claim > best_claim):
                    best, best_claim = lane, claim
        return best

    def pop(self, lane: Lane, idle_workers: int, now: float) -> list[Piece]:
        """Takes a lane's first piece, cut to its limit or with its batch. Its line, caller and resident go last."""
        piece = lane.first()
        if self.size > 1:
            lane.move(piece.call, to_back=True)
        if not piece.call.is_close:
            self.went_at[lane.rank] = now
            for other in self.ready:
                if other.rank < lane.rank:
                    other.overtaken_at = now
        lane.last_turn = self._turns = self._turns + 1
        if lane.is_owed:
            lane.passes, lane.passed_seconds, lane.is_owed = 0, 0.0, False
        pieces = [piece] if piece.key is None else self.batches.take(piece, idle_workers, self.keeps_short(lane, now))
        self._leave(pieces)
        if piece.stop - piece.start > piece.limit:
            self.push(piece.cut_after(piece.limit), next_in_line=True)
        return pieces

    def keeps_short(self, lane: Lane, now: float) -> bool:
        """Returns whether the lane's batches should be short, as calls of a higher rank are arriving."""
        if now < lane.overtaken_at + _SHORT_AFTER_OVERTAKING:
            return True
        return any(rank > lane.rank and now < at + _SHORT_AFTER_ANY for rank, at in self.went_at.items())

    def give_turn_back(self, piece: Piece) -> None:
        """Moves a piece that was taken back to the front. At the back, it could be taken back again for ever."""
        if (lane := piece.lane) is not None:
            lane.move(piece.call, to_back=False)
            lane.last_turn = 0

    def note_served(self, lane: Lane, worker: Worker, seconds: float) -> None:
        """Notes that a worker has ended a dispatch from this lane, and how long that took."""
        lane.passes, lane.passed_seconds, lane.is_owed = 0, 0.0, False
        lane.patience = max(_MOST_PASSES * seconds, _LEAST_PATIENCE)
        for other in self.ready:
            if other.rank < lane.rank and other.worker in (None, worker):
                other.passes += 1
                other.passed_seconds += seconds
                other.is_owed = other.passes >= _MOST_PASSES and other.passed_seconds >= other.patience

    def _admit(self, piece: Piece, next_in_line: bool) -> None:
        """Lines a piece up, or holds it while its batch may wait to fill."""
        if piece.key is not None:
            group = self.batches.add(piece)
            if group.limits.max_wait and not next_in_line and not group.is_full:
                group.held[piece] = None
                self.held.add(piece, piece.call.arrived + group.limits.max_wait)
                return
            if group.held and group.is_full:
                for each in group.held:
                    self.held.discard(each)
                    self._line_up(each, next_in_line=False)
                group.held.clear()
        self._line_up(piece, next_in_line)

    def _line_up(self, piece: Piece, next_in_line: bool) -> None:
        call = piece.call
        key = call.pin.worker if call.pin else None, call.rank
        lane = piece.lane = self._lanes.get(key) or self._lanes.setdefault(key, Lane(*key))
        self.ready[lane] = None
        line = lane.turns
        for step in (call.resident, call.caller, call.pin or call.map):
            line = line.setdefault(step, OrderedDict())
        line[piece] = None
        if next_in_line:
            line.move_to_end(piece, last=False)

    def _leave(self, pieces: list[Piece]) -> None:
        self.size -= len(pieces)
        for piece in pieces:
            call, lane, piece.lane = piece.call, piece.lane, None
            call.queued.remove(piece)
            if lane is None:
                if piece in self.held.pending:
                    self.held.discard(piece)
                    del piece.group.held[piece]
                continue
            callers = lane.turns[call.resident]
            lines = callers[call.caller]
            line = lines[call.pin or call.map]
            del line[piece]
            if not line:
                del lines[call.pin or call.map]
            if not lines:
                del callers[call.caller]
            if not callers:
                del lane.turns[call.resident]
            if not lane.turns:
                del self.ready[lane]


def _load(worker: Worker) -> tuple[int, int]:
    """A worker's load is its pins and its other dispatches. Of two equals, an idle one is the less loaded."""
    unpinned = sum(flight.call.pin is None for flight in worker.flights)
    return len(worker.pins) + unpinned, len(worker.flights)
