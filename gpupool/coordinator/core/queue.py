"""Where items wait, and which goes next.

Every waiting piece is in a *line*: that of its pin, of its map, or of its caller's single calls. A *lane* has the lines
of one rank that the same workers may serve: all workers, or the one worker that the lines are pinned to.

- A worker serves the lane of the highest rank. Of two lanes of one rank, it serves the one that has waited longer.
- A lane that has been passed over for long is *owed* a turn, and goes ahead of higher ranks once. So nothing starves.
- Within a lane, residents take turns. So do each resident's callers, and each caller's lines. A worker may skip a
  resident whose session it has freed (freed.py), and that resident keeps its place.
- While higher ranks are arriving, a lane's batches are kept short, so that they delay those calls little.
- A pin has one piece at a time in a lane or a flight, and its other pieces wait behind that one. So a pin keeps its
  order, even if that piece is merged with those of other pins, taken back or run again.

No operation here gets slower with the number of calls, maps or pins that wait.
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

# A lane is owed a turn once this many dispatches of higher ranks have passed it, and they have together taken this
# many times as long as the lane's own last dispatch.
_MOST_PASSES = 4
_LEAST_PATIENCE = 0.1  # seconds
# For how many seconds a lane's batches stay short after a higher rank has been dispatched: if the lane had work waiting
# at that time, and if it had none.
_SHORT_AFTER_OVERTAKING, _SHORT_AFTER_ANY = 10.0, 0.5


class Deadlines(Generic[T]):
    """Things that each fall due at some time, unless they are discarded before. It is a heap that allows removal."""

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

    worker: Worker | None  # the worker that the lines are pinned to, if any
    rank: int
    # `by_resident[resident][caller][line]` holds pieces. In each of the four dicts the first entry has the next turn.
    # No inner dict is ever left empty.
    by_resident: OrderedDict[Any, Any] = field(default_factory=OrderedDict)
    last_turn: int = 0  # the queue numbers its turns from 1
    passes: int = 0  # dispatches of higher ranks since its last turn, while it had work waiting
    passed_seconds: float = 0.0  # the time that those took
    patience: float = _LEAST_PATIENCE  # what `passed_seconds` must reach before the lane is owed a turn
    is_owed: bool = False  # it goes ahead of higher ranks
    overtaken_at: float = -math.inf
    skipped: int = 0  # how many residents `first` skips; `Queue.next_lane` sets it for the worker that asks

    def first(self) -> Piece:
        """Returns the piece whose turn it is."""
        callers = next(islice(self.by_resident.values(), self.skipped, None))
        lines = next(iter(callers.values()))
        line: OrderedDict[Piece, None] = next(iter(lines.values()))
        return next(iter(line))

    def move(self, call: OpenCall, to_back: bool) -> None:
        """Moves the call's resident, caller and line to the back of the lane's order, or to its front."""
        level = self.by_resident
        for step in (call.resident, call.caller, call.pin or call.map):
            level.move_to_end(step, last=to_back)
            level = level[step]


class Queue:
    """All the pieces that wait for a worker."""

    def __init__(self, findings: Findings) -> None:
        self.size = 0  # pieces, whether or not they may go now
        self.ready: dict[Lane, None] = {}  # the lanes that are not empty
        self.held: Deadlines[Piece] = Deadlines()  # until their `max_wait` ends, these join a batch but start none
        self.unplaced: dict[Pin, None] = {}  # the pins that have had a call, and have no worker yet
        self.went_at: dict[int, float] = {}  # by rank: when a call was last dispatched
        self.batches = Batches(findings)
        self._lanes: dict[tuple[Worker | None, int], Lane] = {}  # by worker and rank
        self._last_turn = 0

    # Coming and going

    def push(self, piece: Piece, next_in_line: bool = False) -> None:
        """Adds a piece. With `next_in_line` it goes to the front of its line, as it has been dispatched before."""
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
        """Binds each new pin to the least loaded of these workers, preferring those that have its session loaded."""
        if not serving:
            return
        for pin in self.unplaced:
            if pin.waiting:
                have_session = [worker for worker in serving if pin.resident not in worker.freed]
                pin.bind(min(have_session or serving, key=_load))
                self.advance(pin)
        self.unplaced.clear()

    def release_held(self, now: float) -> None:
        """Lines up the held pieces whose `max_wait` has ended."""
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
        """Forgets the pinned lanes of a worker that has lost its pins."""
        self._lanes = {key: lane for key, lane in self._lanes.items() if lane.worker is not worker}

    # Turns

    def next_lane(self, worker: Worker, shuns: Callable[[Worker, int | None], bool]) -> Lane | None:
        """Returns the lane that the worker should serve next, or None. `shuns` is `FreedSessions.shuns`."""
        best, best_claim = None, None
        for lane in self.ready:
            is_pinned_here = lane.worker is worker and worker.state in SERVES_PINS
            if not is_pinned_here and (lane.worker is not None or worker.state is not SERVING):
                continue
            may_skip = worker.freed and not is_pinned_here
            lane.skipped = len([*takewhile(partial(shuns, worker), lane.by_resident)]) if may_skip else 0
            claim = lane.passes if lane.is_owed else 0, lane.rank, -lane.last_turn
            if lane.skipped < len(lane.by_resident) and (best_claim is None or claim > best_claim):
                best, best_claim = lane, claim
        return best

    def pop(self, lane: Lane, idle_workers: int, now: float) -> list[Piece]:
        """Takes the pieces for one dispatch: the lane's first piece, cut to its limit or with the rest of its batch.

        That piece's line, caller and resident have now had their turn, and move to the back.
        """
        piece = lane.first()
        if self.size > 1:
            lane.move(piece.call, to_back=True)
        if not piece.call.is_close:
            self.went_at[lane.rank] = now
            for other in self.ready:
                if other.rank < lane.rank:
                    other.overtaken_at = now
        lane.last_turn = self._last_turn = self._last_turn + 1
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
        """Gives the next turn to a piece that was taken back, or else it could be staged and taken back for ever."""
        if (lane := piece.lane) is not None:
            lane.move(piece.call, to_back=False)
            lane.last_turn = 0

    def note_served(self, lane: Lane, worker: Worker, seconds: float) -> None:
        """Notes that a worker has ended a dispatch from this lane, and so has passed over the lower lanes."""
        lane.passes, lane.passed_seconds, lane.is_owed = 0, 0.0, False
        lane.patience = max(_MOST_PASSES * seconds, _LEAST_PATIENCE)
        for other in self.ready:
            if other.rank < lane.rank and other.worker in (None, worker):
                other.passes += 1
                other.passed_seconds += seconds
                other.is_owed = other.passes >= _MOST_PASSES and other.passed_seconds >= other.patience

    def _admit(self, piece: Piece, next_in_line: bool) -> None:
        """Puts a piece in its lane, or holds it while its batch may wait to fill. A full batch is held no longer."""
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
        line = lane.by_resident
        for step in (call.resident, call.caller, call.pin or call.map):
            line = line.setdefault(step, OrderedDict())
        line[piece] = None
        if next_in_line:
            line.move_to_end(piece, last=False)

    def _leave(self, pieces: list[Piece]) -> None:
        """Removes pieces from their lanes, or from `held`."""
        self.size -= len(pieces)
        for piece in pieces:
            call, lane, piece.lane = piece.call, piece.lane, None
            call.queued.remove(piece)
            if lane is None:
                if piece in self.held.pending:
                    self.held.discard(piece)
                    del piece.group.held[piece]
                continue
            callers = lane.by_resident[call.resident]
            lines = callers[call.caller]
            line = lines[call.pin or call.map]
            del line[piece]
            if not line:
                del lines[call.pin or call.map]
            if not lines:
                del callers[call.caller]
            if not callers:
                del lane.by_resident[call.resident]
            if not lane.by_resident:
                del self.ready[lane]


def _load(worker: Worker) -> tuple[int, int]:
    """Returns a worker's load, for placing a pin: its pins and other dispatches, and then how busy it is."""
    unpinned = sum(flight.call.pin is None for flight in worker.flights)
    return len(worker.pins) + unpinned, len(worker.flights)
