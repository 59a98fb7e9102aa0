"""Where items wait, and which goes next.

- A higher rank goes first. A lower one that has been passed over for long is owed a turn, so nothing starves.
- Within a rank, residents take turns. So do each resident's callers, and each caller's maps and single calls.
- While a rank is being passed over, its batches are kept short.

Calls that must go to one worker, in order, wait apart: those of `gpupool.pinned`, and the steps of a stream.
"""

import math
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec import Struct, field

from gpupool.coordinator.core.batches import Batches, Findings, Group
from gpupool.coordinator.core.state import OpenCall, Piece, Pin, Worker, rank_of
from gpupool.protocol.messages import MAP_PRIORITY

# A rank is owed a turn once this many dispatches of higher ranks have passed it, and they have taken this many times
# as long as its own last dispatch.
_MOST_PASSES = 4
_LEAST_PATIENCE = 0.1  # seconds
# How many seconds batches stay short: after a higher rank has had to overtake, and after it has only gone first.
_SHORT_AFTER_OVERTAKING, _SHORT_AFTER_ANY = 10.0, 0.5


class _Level(Struct, eq=False):
    """All that waits with one rank."""

    rank: int
    # `turns[resident][caller][map]` is a line of pieces, and the map None stands for single calls. Each of the four
    # dicts is in the order of its turns, and no inner one is ever left empty.
    turns: OrderedDict[Any, Any] = field(default_factory=OrderedDict)
    passes: int = 0  # dispatches of higher ranks since its last turn, while it had work waiting
    passed_seconds: float = 0.0  # the time that those took
    patience: float = _LEAST_PATIENCE  # the `passed_seconds` from which it can be owed a turn
    short_until: float = 0.0  # when its batches may be long again


class FairQueue:
    """The common queue: the pieces that any worker may run."""

    def __init__(self, findings: Findings) -> None:
        self._levels = {rank: _Level(rank) for rank in (rank_of(0), rank_of(MAP_PRIORITY))}  # the highest first
        self._next = self._levels[0]  # meaningful only while there are items
        self._holding: dict[Group, None] = {}  # the groups that may have held pieces
        self.is_owed = False  # the next piece goes ahead of higher ranks
        self.items = 0  # that may go now
        self.held = 0  # items that wait out a `max_wait`: they can join a batch, but cannot start one
        self.batches = Batches(findings)

    @property
    def rank(self) -> int:
        """The rank of the next piece."""
        return self._next.rank

    def push(self, piece: Piece, next_in_line: bool = False) -> None:
        """`next_in_line` is for work that has had its turn and came back."""
        piece.call.queued.append(piece)
        if piece.key is not None and (group := self.batches.add(piece)).limits.max_wait and not next_in_line:
            group.held[piece] = None
            self._holding[group] = None
            self.held += 1
        else:
            self._line_up(piece, next_in_line)

    def release_held(self, now: float) -> float:
        """Lets calls go that have waited out their `max_wait`, or would fill a batch. Returns when to look again."""
        wake_at = math.inf
        for group in list(self._holding):
            for piece in list(group.held):
                due = piece.call.arrived + group.limits.max_wait
                if now < due and not group.is_full:
                    wake_at = min(wake_at, due)
                    break
                del group.held[piece]
                self.held -= 1
                self._line_up(piece, next_in_line=False)
            else:
                del self._holding[group]
        return wake_at

    def peek(self) -> Piece:
        callers = next(iter(self._next.turns.values()))
        maps = next(iter(callers.values()))
        line: OrderedDict[Piece, None] = next(iter(maps.values()))
        return next(iter(line))

    def keeps_short(self, now: float) -> bool:
        """Returns whether the next batch should be short, as calls of a higher rank are arriving."""
        return now < self._next.short_until

    def pop(self, idle_workers: int, now: float) -> list[Piece]:
        """Takes the next piece, cut to its limit or joined by its batch. Its map, caller and resident go last."""
        piece, level = self.peek(), self._next
        size = piece.stop - piece.start
        if self.items > size:
            _move(level, piece.call, to_back=True)
        for lower in self._levels.values():
            if lower.rank < level.rank:
                until = now + (_SHORT_AFTER_OVERTAKING if lower.turns else _SHORT_AFTER_ANY)
                lower.short_until = max(lower.short_until, until)
        if piece.key is None:
            pieces = [piece]
        else:
            pieces = self.batches.take(piece, max(idle_workers, 1), is_short=now < level.short_until)
        if self.is_owed:
            level.passes, level.passed_seconds = 0, 0.0
            self._choose_level()
        self._leave(level, pieces)
        if size > piece.limit:
            self.push(piece.cut_after(piece.limit), next_in_line=True)
        return pieces

    def give_turn_back(self, call: OpenCall) -> None:
        """Makes it the turn of a waiting call whose last dispatch never began. Else it could lose every turn so."""
        _move(self._levels[call.rank], call, to_back=False)

    def remove(self, piece: Piece) -> None:
        if piece.key is not None:
            self.batches.remove(piece)
        self._leave(self._level_of(piece.call.rank), [piece])

    def note_served(self, rank: int, seconds: float) -> None:
        """Notes that a dispatch of this rank has ended, and how long it took its worker."""
        for level in self._levels.values():
            if level.rank == rank:
                level.passes, level.passed_seconds = 0, 0.0
                level.patience = max(_MOST_PASSES * seconds, _LEAST_PATIENCE)
            elif level.turns and level.rank < rank:
                level.passes += 1
                level.passed_seconds += seconds
        if self.items:
            self._choose_level()

    def _choose_level(self) -> None:
        """The highest level with work goes next, unless others are owed a turn: then the most passed of those does."""
        highest, most_passes = None, _MOST_PASSES - 1
        for level in self._levels.values():
            if not level.turns:
                continue
            if highest is None:
                highest = self._next = level
            elif level.passes > most_passes and level.passed_seconds >= level.patience:
                self._next, most_passes = level, level.passes
        self.is_owed = highest is not self._next

    def _level_of(self, rank: int) -> _Level:
        if rank not in self._levels:
            self._levels = dict(sorted({**self._levels, rank: _Level(rank)}.items(), reverse=True))
        return self._levels[rank]

    def _line_up(self, piece: Piece, next_in_line: bool) -> None:
        call = piece.call
        level = self._levels.get(call.rank) or self._level_of(call.rank)
        line, was_empty = level.turns, not level.turns
        for step in (call.resident, call.caller, call.map):
            line = line.setdefault(step, OrderedDict())
        line[piece] = None
        if next_in_line:
            line.move_to_end(piece, last=False)
        if not self.items:
            self._next = level
        elif was_empty:
            self._choose_level()
        self.items += piece.stop - piece.start

    def _leave(self, level: _Level, pieces: list[Piece]) -> None:
        for piece in pieces:
            call = piece.call
            call.queued.remove(piece)
            if self.held and piece.key is not None and piece in piece.group.held:
                del piece.group.held[piece]
                self.held -= 1
                continue
            self.items -= piece.stop - piece.start
            callers = level.turns[call.resident]
            maps = callers[call.caller]
            line = maps[call.map]
            del line[piece]
            if not line:
                del maps[call.map]
            if not maps:
                del callers[call.caller]
            if not callers:
                del level.turns[call.resident]
        if self.items and not level.turns:
            self._choose_level()


def _move(level: _Level, call: OpenCall, to_back: bool) -> None:
    """Makes it the last or the first turn of the call's resident, caller and map."""
    turns = level.turns
    for step in (call.resident, call.caller, call.map):
        turns.move_to_end(step, last=to_back)
        turns = turns[step]


class Deadlines:
    """The calls that have a `queue_timeout` and have not been seen to begin."""

    def __init__(self) -> None:
        # By timeout, so that the order of arrival is also that of the deadlines.
        self.calls: dict[float, OrderedDict[OpenCall, None]] = {}

    def add(self, call: OpenCall, timeout: float) -> None:
        self.calls.setdefault(timeout, OrderedDict())[call] = None

    def discard(self, call: OpenCall) -> None:
        timeout = call.request.queue_timeout or 0
        if (calls := self.calls.get(timeout)) is not None:
            calls.pop(call, None)
            if not calls:
                del self.calls[timeout]

    def take_overdue(self, now: float) -> Iterator[OpenCall]:
        for timeout, calls in list(self.calls.items()):
            while calls and now >= (call := next(iter(calls))).arrived + timeout:
                self.discard(call)
                yield call

    def next_due(self) -> float:
        return min((next(iter(calls)).arrived + timeout for timeout, calls in self.calls.items()), default=math.inf)


class PinQueue:
    """The queue for pinned pieces. They wait in their worker's `reserved`, or here until their pin has a worker."""

    def __init__(self) -> None:
        self._unplaced: dict[Piece, None] = {}
        self.items = 0  # in both places

    def push(self, piece: Piece, next_in_line: bool = False) -> None:
        pin = piece.call.pin
        assert pin is not None
        if pin.worker is None:
            self._unplaced[piece] = None
        else:
            pin.worker.reserved[piece] = None
            if next_in_line:
                pin.worker.reserved.move_to_end(piece, last=False)
        piece.call.queued.append(piece)
        self.items += len(piece)

    def remove(self, piece: Piece) -> None:
        pin = piece.call.pin
        assert pin is not None
        if piece in self._unplaced:
            del self._unplaced[piece]
        elif pin.worker is not None:
            del pin.worker.reserved[piece]
        piece.call.queued.remove(piece)
        self.items -= len(piece)

    def place(self, workers: Iterable[Worker]) -> None:
        """Gives each new pin the serving worker that has the fewest pins, and then the least work."""
        if self._unplaced and (serving := [worker for worker in workers if worker.serving]):
            for piece in list(self._unplaced):
                self.remove(piece)
                pin = piece.call.pin
                if pin is not None and pin.worker is None:
                    bind(pin, min(serving, key=lambda worker: (len(worker.pins), len(worker.flights))))
                self.push(piece)


def bind(pin: Pin, worker: Worker) -> None:
    pin.worker = worker
    worker.pins.add(pin)


def next_reserved(worker: Worker) -> Piece | None:
    """Returns the worker's next pinned piece, if it may be sent one."""
    if not worker.reserved or not worker.serves_pins:
        return None
    # Behind a pinned chunk nothing pinned is staged: were the chunk cut short, its rest would come out of order.
    if any(flight.call.pin and len(flight.pieces[0]) > 1 for flight in worker.flights):
        return None
    return next(iter(worker.reserved))
